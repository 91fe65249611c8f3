"""Fold a constant factor or offset into the convolution or linear layer before it.

Valid where the op is the layer's only user, and the constant is one number or one for each channel.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import drop_constants, names, replace
from porosx.passes.layers import Layer
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

_ARITHMETIC = names("mul div add sub rsub")


def fold_scales(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if ir.op_name(node) not in _ARITHMETIC or len(node.args) < 2 or not memory.is_free(node):
            continue
        side = 1 if ir.is_constant(node.args[0]) else 0
        layer, other = Layer.of(node.args[side], memory), node.args[1 - side]
        if layer is None or len(layer.node.users) != 1:
            continue
        if node.meta["val"].dtype != layer.weight.dtype or (vector := _per_channel(other, layer)) is None:
            continue
        affine = _scale_and_shift(node, vector, layer_is_first=side == 0)
        if affine is not None and layer.absorb(*affine, context):
            replace(node, layer.node)
            drop_constants(graph, [other] if isinstance(other, fx.Node) else [])


def _per_channel(operand: Any, layer: Layer) -> torch.Tensor | None:
    """An operand as a float64 vector over the layer's channels, if it is constant along all other axes."""
    if isinstance(operand, int | float):
        return torch.full([layer.channels], float(operand), dtype=torch.float64, device=layer.weight.device)
    if not ir.is_constant(operand):
        return None
    tensor = ir.attribute(operand)
    along = tensor.shape[layer.axis] if tensor.ndim >= -layer.axis else 1
    if (
        tensor.ndim > layer.node.meta["val"].ndim
        or tensor.numel() != along
        or along not in (1, layer.channels)
    ):
        return None
    return tensor.to(layer.weight.device, torch.float64).reshape(-1).expand(layer.channels)


def _scale_and_shift(
    node: fx.Node, vector: torch.Tensor, layer_is_first: bool
) -> tuple[torch.Tensor, torch.Tensor] | None:
    name, given, ones = ir.op_name(node), ir.arguments(node), torch.ones_like(vector)
    if name == "aten::mul":
        return vector, 0 * ones
    if name == "aten::div":
        return (1 / vector, 0 * ones) if layer_is_first and given.get("rounding_mode") is None else None
    if not isinstance(alpha := given["alpha"], int | float):
        return None
    first, second = {"aten::add": (1, alpha), "aten::sub": (1, -alpha), "aten::rsub": (-alpha, 1)}[name]
    return (first * ones, second * vector) if layer_is_first else (second * ones, first * vector)
