"""A stride-2 convolution of a few channels → a stride-1 convolution of 2×2 blocks, as 16 channels.

Tensor cores take channels 16 at a time, and so idle on an image's 3. Valid where height and width are static.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import fx

from porosx import ir
from porosx.passes.editing import aten, compute_dtype, replace, sizes, static
from porosx.passes.layers import Layer
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

CHANNELS = 4
MIN_WORK = 512
"""Filters times kernel area. Below it the extra copy costs more than it saves, as for 32 filters of 3×3."""


def space_to_depth(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        layer = Layer.of(node, memory)
        if layer is not None and _is_heavy_stem(layer) and _uses_tensor_cores(node, context):
            with graph.graph.inserting_before(node):
                replace(node, _rewrite(graph, layer))


def _uses_tensor_cores(node: fx.Node, context: PassContext) -> bool:
    dtype = compute_dtype(node, context)
    tf32 = dtype == torch.float32 and context.options.use_nvidia_tf32
    return (tf32 or dtype == torch.float16) and context.supports(node) is None


def _is_heavy_stem(layer: Layer) -> bool:
    if not layer.is_dense_convolution or layer.per_axis("stride") != [2, 2] or min(layer.kernel) < 3:
        return False
    if any(static(size) is None for size in layer.input.meta["val"].shape[2:]):
        return False
    return layer.weight.shape[1] <= CHANNELS and layer.channels * math.prod(layer.kernel) >= MIN_WORK


def _rewrite(graph: fx.GraphModule, layer: Layer) -> fx.Node:
    _, channels, height, width = layer.input.meta["val"].shape
    top, left = layer.per_axis("padding")
    # The blocks that the kernel, grown to an even size, passes over.
    rows, columns = (
        int(size) + (kernel - 1) // 2
        for size, kernel in zip(layer.node.meta["val"].shape[2:], layer.kernel, strict=True)
    )
    spare = CHANNELS - int(channels)
    padding = [left, 2 * columns - int(width) - left, top, 2 * rows - int(height) - top, 0, spare]
    batch = sizes(graph, layer.input)[0]
    blocks = layer.input
    for op, argument in (
        (aten.constant_pad_nd.default, padding),
        (aten.reshape.default, [batch, CHANNELS, rows, 2, columns, 2]),
        (aten.permute.default, [0, 1, 3, 5, 2, 4]),
        (aten.reshape.default, [batch, 4 * CHANNELS, rows, columns]),
    ):
        blocks = ir.add_call(graph, op, blocks, argument, like=layer.node)
    weight = F.pad(layer.weight, [0, layer.kernel[1] % 2, 0, layer.kernel[0] % 2, 0, spare])
    weight = torch.pixel_unshuffle(weight.contiguous(), 2)
    return layer.add_copy(weight, layer.bias, input=blocks, stride=[1, 1], padding=[0, 0])
