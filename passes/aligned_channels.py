"""The input and weights of an 8-bit convolution, with as many channels as its fast kernel takes.

It is a part of `quantize`. Only zeros are added, which every rounding keeps, so the sums stay the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.passes.editing import aten, static
from porosx.passes.quantizable import Quantizable

Operands = tuple[fx.Node, Tensor, tuple[Any, ...]]
"""A convolution's input, weight and window."""
_WIDE_KERNEL = 5


def aligned(graph: fx.GraphModule, layer: Quantizable, weight: Tensor, multiple: int) -> Operands:
    """A convolution in groups, or one whose windows do not overlap, gains nothing and stays as it is."""
    (stride, _, dilation, groups), kernel = layer.window, weight.shape[2:]
    if groups > 1 or all(size <= step for size, step in zip(kernel, stride, strict=True)):
        return layer.input, weight, layer.window
    fixed = all(static(size) is not None for size in layer.input.meta["val"].shape[2:])
    if fixed and (stride, dilation, 4 % multiple) == ([2, 2], [1, 1], 0) and min(kernel) >= _WIDE_KERNEL:
        return _in_blocks(graph, layer, weight)
    padding = [0, 0] * len(kernel) + [0, -weight.shape[1] % multiple]
    x = ir.add_call(graph, aten.constant_pad_nd.default, layer.input, padding, like=layer.node)
    return x, torch.constant_pad_nd(weight, padding), layer.window


def _in_blocks(graph: fx.GraphModule, layer: Quantizable, weight: Tensor) -> Operands:
    """Each 2×2 pixels as channels. Two plain transposes are several times as fast as one of six axes."""
    x, (top, left), (channels, *kernel) = layer.input, layer.window[1], weight.shape[1:]
    height, width = map(int, x.meta["val"].shape[2:])
    results = zip(layer.node.meta["val"].shape[2:], kernel, strict=True)
    rows, columns = (int(size) + (taps - 1) // 2 for size, taps in results)
    for op, argument in (
        (aten.constant_pad_nd.default, [left, 2 * columns - width - left, top, 2 * rows - height - top]),
        (aten.reshape.default, [-1, rows, 2, 2 * columns]),
        (aten.permute.default, [0, 2, 1, 3]),
        (aten.reshape.default, [-1, rows * columns, 2]),
        (aten.permute.default, [0, 2, 1]),
        (aten.reshape.default, [-1, 4 * channels, rows, columns]),
    ):
        x = ir.add_call(graph, op, x, argument, like=layer.node)
    weight = torch.constant_pad_nd(weight, [0, kernel[1] % 2, 0, kernel[0] % 2])
    return x, torch.pixel_unshuffle(weight, 2), ([1, 1], [0, 0], [1, 1], 1)
