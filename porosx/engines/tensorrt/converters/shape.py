"""Ops that give the same elements another shape or order of dimensions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    size_bounds,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.sizes import static_number
from porosx.engines.tensorrt.spatial import per_axis
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten


@converter(aten.reshape, aten.view.default, aten.view_copy.default, aten._unsafe_view, aten._reshape_copy)
def reshape(net: Network, x: Value, shape: Sequence[Size]) -> Value:
    known = map(static_number, net.result.shape)
    return net.reshape(
        x, [given if size is None else int(size) for size, given in zip(known, shape, strict=True)]
    )


@converter(aten.reshape_as, aten.view_as)
def reshape_as(net: Network, x: Value, other: Value) -> Value:
    return reshape(net, x, other.shape)


@converter(aten.flatten.using_ints, aten.ravel)
def flatten(net: Network, x: Value, start: int = 0, end: int = -1) -> Value:
    return net.flatten(x, start, end)


@converter(aten.unflatten.int)
def unflatten(net: Network, x: Value, dim: int, sizes: list[Size]) -> Value:
    axis = x.axis(dim)
    # Worked out here, since a -1 is ambiguous to TensorRT when the batch is empty.
    parts = [x.size(axis) // product(n for n in sizes if n != -1) if size == -1 else size for size in sizes]
    return reshape(net, x, [*x.shape[:axis], *parts, *x.shape[axis + 1 :]])


@converter(aten.permute, aten.permute_copy)
def permute(net: Network, x: Value, dims: list[int]) -> Value:
    return net.permute(x, dims)


@converter(aten.transpose.int, aten.transpose_copy.int, aten.swapaxes, aten.swapdims)
def transpose(net: Network, x: Value, first: int, second: int) -> Value:
    return net.transpose(x, first, second)


@converter(aten.t, aten.t_copy, aten.numpy_T, aten.matrix_H)
def reverse_dimensions(net: Network, x: Value) -> Value:
    return net.permute(x, range(x.ndim)[::-1])


@converter(aten.mT, aten.mH, aten.adjoint)
def transpose_matrices(net: Network, x: Value) -> Value:
    return net.transpose(x, -2, -1)


@converter(aten.movedim, aten.moveaxis)
def movedim(net: Network, x: Value, source: int | list[int], destination: int | list[int]) -> Value:
    pairs = zip(per_axis(destination, 1), per_axis(source, 1), strict=True)
    moved = {x.axis(to): x.axis(start) for to, start in pairs}
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return net.permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def _squeezed_axes(ndim: int, dims: int | list[int] | None) -> Sequence[int]:
    return range(ndim) if dims is None or not ndim else per_axis(dims, 1)


def has_varying_rank(node: fx.Node) -> str | None:
    x, *dims = ir.arguments(node).values()
    for dim in _squeezed_axes(x.meta["val"].ndim, dims[0] if dims else None):
        bounds = size_bounds(x, dim)
        if bounds is not None and bounds[0] <= 1 <= bounds[1] and bounds != (1, 1):
            return "it squeezes a dynamic dimension that may be 1, so the number of dimensions varies"
    return None


@converter(aten.squeeze, aten.squeeze_copy, unless=has_varying_rank)
def squeeze(net: Network, x: Value, dims: int | list[int] | None = None) -> Value:
    return net.squeeze(x, *(dim for dim in _squeezed_axes(x.ndim, dims) if x.sizes[dim] == 1))


@converter(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(net: Network, x: Value, dim: int) -> Value:
    return net.unsqueeze(x, dim)


@converter(aten.expand, aten.expand_copy, aten.broadcast_to)
def expand(net: Network, x: Value, shape: list[Size], implicit: bool = False) -> Value:
    return net.expand(x, shape)


@converter(aten.expand_as)
def expand_as(net: Network, x: Value, other: Value) -> Value:
    return net.expand(x, other.shape)


@converter(aten.broadcast_tensors)
def broadcast_tensors(net: Network, tensors: list[Value]) -> list[Value]:
    return net.broadcast(*tensors)


def _rearranged(
    net: Network, x: Value, split: Sequence[Size], order: Sequence[int], joined: Sequence[Size]
) -> Value:
    """The last three dimensions split up, reordered and joined again."""
    batch = x.shape[:-3]
    blocks = net.permute(net.reshape(x, [product(batch), *split]), [0, *(axis + 1 for axis in order)])
    return net.reshape(blocks, [*batch, *joined])


@converter(aten.pixel_shuffle)
def pixel_shuffle(net: Network, x: Value, factor: int) -> Value:
    channels, height, width = x.size(-3) // factor**2, x.size(-2), x.size(-1)
    split = [channels, factor, factor, height, width]
    return _rearranged(net, x, split, [0, 3, 1, 4, 2], [channels, height * factor, width * factor])


@converter(aten.pixel_unshuffle)
def pixel_unshuffle(net: Network, x: Value, factor: int) -> Value:
    channels, height, width = x.size(-3), x.size(-2) // factor, x.size(-1) // factor
    split = [channels, height, factor, width, factor]
    return _rearranged(net, x, split, [0, 2, 4, 1, 3], [channels * factor**2, height, width])


@converter(aten.channel_shuffle, aten.native_channel_shuffle)
def channel_shuffle(net: Network, x: Value, groups: int) -> Value:
    grouped = net.reshape(x, [x.size(0), groups, x.size(1) // groups, *x.shape[2:]])
    return net.reshape(net.transpose(grouped, 1, 2), x.shape)
