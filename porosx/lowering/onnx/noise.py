"""ONNX models that draw random numbers, whose results no two runs share."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import DataType, Node, Value
from onnx_ir.convenience import get_const_tensor, replace_nodes_and_values
from onnx_ir.passes import common
from onnx_ir.tape import Tape

_CONTINUOUS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_PERIOD = 4093  # A prime, so that the rows of a tensor differ.
_OPSET_WITH_RANGE = 11


def random_nodes(model: onnx_ir.Model) -> list[Node]:
    """Those in branches, loops and functions too."""
    bodies: list[Any] = [model.graph, *model.functions.values()]
    return [node for body in bodies for node in body.all_nodes() if _is_random(node)]


def _is_random(node: Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and node.inputs[2] is not None:
        training = get_const_tensor(node.inputs[2])
        return training is None or bool(training.numpy())
    return node.op_type in (*_CONTINUOUS, "Bernoulli", "Multinomial")


def fix_noise(model: onnx_ir.Model) -> bool:
    """Read each draw from a table instead, which every engine does alike. False if that cannot be done."""
    common.InlinePass()(model)
    nodes = random_nodes(model)
    if model.opset_imports[""] < _OPSET_WITH_RANGE or any(one.op_type not in _CONTINUOUS for one in nodes):
        return False
    generator = np.random.default_rng(0)
    for node in nodes:
        tape = Tape()
        result = _from_table(tape, node, generator)
        assert node.graph is not None
        replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, [result])
    common.NameFixPass()(model)
    return True


def _from_table(tape: Tape, node: Node, generator: np.random.Generator) -> Value:
    def constant(value: Any, dtype: type = np.int64) -> Value:
        return tape.op("Constant", [], {"value": onnx_ir.tensor(np.array(value, dtype))})

    given = {name: attribute.value for name, attribute in node.attributes.items()}
    if "Normal" in node.op_type:
        table = generator.normal(given.get("mean", 0), abs(given.get("scale", 1)), _PERIOD)
    else:
        table = generator.uniform(given.get("low", 0), given.get("high", 1), _PERIOD)
    like = node.inputs[0] if node.inputs else None
    shape = constant(given["shape"]) if like is None else tape.op("Shape", [like])
    count = tape.op("ReduceProd", [shape], {"keepdims": 0})
    positions = tape.op("Mod", [tape.op("Range", [constant(0), count, constant(1)]), constant(_PERIOD)])
    drawn = tape.op("Reshape", [tape.op("Gather", [constant(table, np.float32), positions]), shape])
    dtype = given.get("dtype") or (like and like.dtype) or DataType.FLOAT
    return tape.op("Cast", [drawn], {"to": int(dtype)})
