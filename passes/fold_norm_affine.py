"""Fold a layer norm's scale and shift into the linear layers after it. Valid where it has no other user."""

from __future__ import annotations

from torch import fx

from porosx import ir
from porosx.passes.editing import aten, set_arguments
from porosx.passes.layers import Layer
from porosx.passes.memory import Memory
from porosx.pipeline import PassContext


def fold_norm_affine(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if node.target is not aten.layer_norm.default or not memory.is_free(node):
            continue
        given = ir.arguments(node)
        if len(given["normalized_shape"]) != 1 or not all(
            ir.is_constant(given[n]) for n in ("weight", "bias")
        ):
            continue
        layers = [layer for user in node.users if (layer := Layer.of(user, memory)) and layer.is_linear]
        if len(layers) != len(node.users):
            continue
        scale, shift = ir.attribute(given["weight"]), ir.attribute(given["bias"])
        for layer in layers:
            bias = (layer.weight * shift).sum(1)
            layer.set(layer.weight * scale, bias if layer.bias is None else bias + layer.bias)
        set_arguments(node, weight=None, bias=None)
