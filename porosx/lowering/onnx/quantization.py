"""What a quantised ONNX model computes in."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

import onnx_ir
from onnx_ir import Node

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
