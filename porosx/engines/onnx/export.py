"""Export a segment as an ONNX model, the plan of every engine that runs ONNX.

Its inputs are `input_0`, `input_1`, ... and its outputs `output_0`, ..., in the segment's order and with its
types. A dynamic size stays dynamic, under the name of its symbol. The weights are further inputs.
"""

from __future__ import annotations

import importlib.metadata
from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.onnx.broadcasts import raise_scalar_ranks
from porosx.engines.onnx.plans import serialise
from porosx.engines.onnx.scatters import expose_scatters
from porosx.errors import EngineError, summary
from porosx.process import reentrant_lock
from porosx.utils.compat import tree_leaves

_translating = reentrant_lock()  # onnxscript keeps its recorder in a global.


def version() -> str:
    return f"onnxscript {importlib.metadata.version('onnxscript')}"


def export(segment: fx.GraphModule, runtime: str, **metadata: str) -> bytes:
    """With the repairs that the engine named `runtime` needs. Raises `EngineError`."""
    from porosx.engines.onnx.ops.translator import Translator

    translator = Translator(runtime)
    steps = {
        "placeholder": translator.add_input,
        "get_attr": translator.add_weight,
        "call_function": translator.add_call,
    }
    with _translating, translator.recording():
        for node in segment.graph.nodes:
            try:
                if node.op in steps:
                    steps[node.op](node)
            except Exception as error:
                raise EngineError(f"{ir.op_name(node)} has no ONNX form: {_cause(error)}") from error
        for node in ir.outputs(segment):
            translator.add_output(translator.values[node], node.meta["val"])
    translator.simplify()
    if runtime == "onnxruntime":
        raise_scalar_ranks(translator.model)
    translator.model.metadata_props.update(metadata)
    expose_scatters(translator.model)
    return serialise(translator.model)


def export_op(node: fx.Node, runtime: str) -> bytes:
    """One op as a model whose results have no declared shape, for a runtime to work out and so to check.

    Raises `EngineError`, with the reason as its message.
    """
    from porosx.engines.onnx.ops.translator import Translator, fixed_number
    from porosx.engines.onnx.ops.values import Unsupported

    translator = Translator(runtime)
    try:
        with _translating, translator.recording():
            for used in node.all_input_nodes:
                if ir.is_scalar(used) and fixed_number(used.meta["val"]) is not None:
                    translator.add_call(used)
                else:
                    translator.add_input(used)
            translator.add_call(node)
            results = tree_leaves(translator.values[node])
            for index, (result, fake) in enumerate(zip(results, ir.tensors(node), strict=True)):
                if index in used_results(node):
                    translator.add_output(result, fake)
    except Unsupported as error:
        raise EngineError(str(error)) from None
    except Exception as error:
        raise EngineError(f"ONNX has no form of it with these arguments: {_cause(error)}") from error
    for step in translator.model.graph:
        for value in step.outputs:
            value.shape = None
    return serialise(translator.model)


def used_results(node: fx.Node) -> list[int]:
    """The indices of an op's tensors that something reads; all of them if nothing does."""
    picked = {user.args[1] for user in node.users if ir.is_getitem(user)}
    return [index for index in range(len(ir.tensors(node))) if index in picked or not picked]


def op_key(node: fx.Node) -> Hashable:
    """Equal for ops that `export_op` turns into the same model."""

    def describe(used: fx.Node) -> Any:
        fake = used.meta["val"]
        return (fake.dtype, fake.shape) if isinstance(fake, torch.Tensor) else (type(fake), fake)

    return node.target, repr(fx.node.map_arg((node.args, node.kwargs), describe)), tuple(used_results(node))


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return summary(error, limit=200)
