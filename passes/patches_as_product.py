"""A convolution whose windows tile its input → a linear layer over the patches. Valid for static extents."""

from __future__ import annotations

from torch import fx

from porosx import ir
from porosx.passes.editing import aten, is_lowered_in_fp16, replace, sizes, static
from porosx.passes.layers import Layer
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

MAX_CHANNELS = 4
"""With more, the convolution itself keeps the tensor cores busy."""


def patches_as_product(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        layer = Layer.of(node, memory)
        if (
            layer is not None
            and layer.is_dense_convolution
            and _embeds_patches(layer)
            and is_lowered_in_fp16(node, context)
        ):
            with graph.graph.inserting_before(node):
                replace(node, _rewrite(graph, layer))


def _embeds_patches(layer: Layer) -> bool:
    if (
        layer.per_axis("stride") != layer.kernel
        or layer.per_axis("padding") != [0, 0]
        or min(layer.kernel) < 2
    ):
        return False
    extent = [static(size) for size in layer.input.meta["val"].shape[2:]]
    tiles = all(
        size is not None and size % step == 0 for size, step in zip(extent, layer.kernel, strict=True)
    )
    return tiles and layer.weight.shape[1] <= MAX_CHANNELS


def _rewrite(graph: fx.GraphModule, layer: Layer) -> fx.Node:
    batch, channels, height, width = sizes(graph, layer.input)
    tall, wide = layer.kernel
    rows, columns = height // tall, width // wide
    weight = ir.add_constant(graph, layer.weight.flatten(1))
    result = layer.input
    for op, *arguments in (
        (aten.reshape.default, [batch, channels, rows, tall, columns, wide]),
        (aten.permute.default, [0, 2, 4, 1, 3, 5]),
        (aten.reshape.default, [batch, rows, columns, channels * tall * wide]),
        (aten.linear.default, weight, layer.given["bias"]),
        (aten.permute.default, [0, 3, 1, 2]),
    ):
        result = ir.add_call(graph, op, result, *arguments, like=layer.node)
    return result
