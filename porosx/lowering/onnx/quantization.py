"""What a quantised ONNX model computes in."""

from __future__ import annotations

import collections
import re
from typing import Any, NamedTuple

import onnx_ir
from onnx_ir import Node
from onnx_ir.convenience import get_const_tensor

from porosx.report.records import LayerFormat

QUANTISERS = ("QuantizeLinear", "DynamicQuantize", "MatMulNBits")
"""How the names begin of the ops that may quantise their first input."""
_ROUNDING = (*QUANTISERS, "QLinear", "QGemm", "QAttention", "QEmbedLayerNormalization")
_READING = ("DequantizeLinear", "MatMulInteger", "ConvInteger", "MatMulBnb4", "GatherBlockQuantized")


class Quantization(NamedTuple):
    format: str
    """That of most quantised ops: `int8`, `int4`, `fp8` and so on."""
    rounds_activations: bool
    """If so, the least difference before a quantiser can move a value by a whole step."""


def quantization_of(model: onnx_ir.Model) -> Quantization | None:
    bodies: list[Any] = [model.graph, *model.functions.values()]
    nodes = [
        one for body in bodies for one in body.all_nodes() if one.op_type.startswith(_ROUNDING + _READING)
    ]
    if not nodes:
        return None
    formats = collections.Counter(filter(None, map(_format, nodes))).most_common(1)
    rounds = any(node.op_type.startswith(_ROUNDING) for node in nodes)
    return Quantization(formats[0][0] if formats else "int8", rounds)


def layer_formats(model: onnx_ir.Model, wide: str) -> list[LayerFormat]:
    """A record for each convolution, and for each product with a constant."""
    records = []
    for node in (one for one in model.graph.all_nodes() if re.search("Conv|Gemm|MatMul", one.op_type)):
        makers = [value.producer() if value else None for value in node.inputs[:2]]
        read = [one if one and one.op_type == "DequantizeLinear" else None for one in makers]
        if node.op_type.startswith(_ROUNDING + _READING):
            format = (_format(node) or "int8") + "_weights" * node.op_type.startswith(("MatMulN", "MatMulB"))
        elif read[-1]:
            format = (_format(read[-1]) or "int8") + "_weights" * (not read[0])
        elif "Conv" in node.op_type or ((weight := node.inputs[1]) and get_const_tensor(weight) is not None):
            format = wide
        else:
            continue
        reason = f"the model has it {'in floats' if format == wide else 'quantised'}"
        records.append(LayerFormat(node.name or node.outputs[0].name or "", format, reason))
    return records


def _format(node: Node) -> str | None:
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        return f"int{node.attributes.get_int('bits', 4)}"
    for value in node.inputs:
        dtype = value and value.dtype
        if dtype and dtype.name.startswith(("INT", "UINT", "FLOAT")) and dtype.bitwidth <= 8:
            return f"{'fp' if dtype.is_floating_point() else 'int'}{dtype.bitwidth}"
        if dtype and dtype.name.endswith("INT16"):
            return "int16"
    return None
