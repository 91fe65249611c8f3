"""A stride-2 convolution of a few channels → a stride-1 convolution of 2×2 blocks, as 16 channels.

Tensor cores take channels 16 at a time, and so idle on an image's 3. Valid where height and width are static.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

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
        if layer is None or not is_heavy_stem(layer) or not _uses_tensor_cores(node, context):
            continue
        sides, out = (list(map(static, one.meta["val"].shape[2:])) for one in (layer.input, node))
        if None not in sides:
            with graph.graph.inserting_before(node):
                replace(node, on_blocks(layer, sizes(graph, layer.input)[0], sides, out))


def _uses_tensor_cores(node: fx.Node, context: PassContext) -> bool:
    dtype = compute_dtype(node, context)
    tf32 = dtype == torch.float32 and context.options.use_nvidia_tf32
    return (tf32 or dtype == torch.float16) and context.supports(node) is None


def is_heavy_stem(layer: Layer) -> bool:
    if not layer.is_dense_convolution or layer.per_axis("stride") != [2, 2] or min(layer.kernel) < 3:
        return False
    return layer.weight.shape[1] <= CHANNELS and layer.channels * math.prod(layer.kernel) >= MIN_WORK


def on_blocks(layer: Layer, batch: Any, sides: Sequence[Any], out: Sequence[Any]) -> fx.Node:
    """The layer's new form, at the graph's insertion point. `out` has the sides of its result."""
    graph, (height, width) = layer.graph, sides
    top, left = layer.per_axis("padding")
    # The blocks that the kernel, grown to an even size, passes over.
    rows, columns = (size + (kernel - 1) // 2 for size, kernel in zip(out, layer.kernel, strict=True))
    spare = CHANNELS - layer.weight.shape[1]
    padding = [left, 2 * columns - width - left, top, 2 * rows - height - top, 0, spare]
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
