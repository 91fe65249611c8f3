"""Ops that join, repeat or reorder elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.spatial import per_axis
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten


@converter(aten.cat.default, aten.concat.default, aten.concatenate.default)
def cat(net: Network, tensors: Sequence[Value], dim: int) -> Value:
    # PyTorch skips a tensor of shape [0] whatever the others' rank.
    kept = [x for x in tensors if x.sizes != [0] and x.sizes[dim] != 0] or tensors[:1]
    return net.concat([x.to(net.result.dtype) for x in kept], dim)


@converter(aten.stack)
def stack(net: Network, tensors: list[Value], dim: int) -> Value:
    return cat(net, [net.unsqueeze(x, dim) for x in tensors], dim)


@converter(aten.hstack)
def hstack(net: Network, tensors: list[Value]) -> Value:
    return cat(net, [net.with_rank(x, 1) for x in tensors], int(tensors[0].ndim > 1))


@converter(aten.vstack, aten.row_stack)
def vstack(net: Network, tensors: list[Value]) -> Value:
    return cat(net, [net.with_rank(x, 2) for x in tensors], 0)


@converter(aten.dstack)
def dstack(net: Network, tensors: list[Value]) -> Value:
    return cat(net, [x if x.ndim > 2 else net.unsqueeze(net.with_rank(x, 2), 2) for x in tensors], 2)


@converter(aten.column_stack)
def column_stack(net: Network, tensors: list[Value]) -> Value:
    return cat(net, [x if x.ndim > 1 else net.unsqueeze(net.with_rank(x, 1), 1) for x in tensors], 1)


@converter(aten.repeat, aten.tile)
def repeat(net: Network, x: Value, repeats: list[Size]) -> Value:
    x = net.with_rank(x, len(repeats))
    counts = [1] * (x.ndim - len(repeats)) + repeats
    shape = [product(pair) for pair in zip(x.shape, counts, strict=True)]
    if all(1 in pair for pair in zip(x.sizes, counts, strict=True)):
        return net.expand(x, shape)
    return net.slice(x, [0] * x.ndim, shape, mode="WRAP")


@converter(aten.flip)
def flip(net: Network, x: Value, dims: list[int]) -> Value:
    axes = {x.axis(dim) for dim in dims}
    if not axes or not x.ndim or 0 in x.sizes:
        return x
    start = [size - 1 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    return net.slice(x, start, x.shape, [-1 if axis in axes else 1 for axis in range(x.ndim)])


@converter(aten.flipud)
def flipud(net: Network, x: Value) -> Value:
    return flip(net, x, [0])


@converter(aten.fliplr)
def fliplr(net: Network, x: Value) -> Value:
    return flip(net, x, [1])


@converter(aten.roll)
def roll(net: Network, x: Value, shifts: list[Size], dims: list[int]) -> Value:
    if dims == []:
        return net.reshape(roll(net, net.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        size = x.size(dim)
        cut = -shift % net.maximum(size, 1)
        if isinstance(cut, Value):
            x = net.like(x, net.gather(x, dim, (net.arange(size) + cut) % size))
        elif cut:
            x = net.like(
                x, net.concat([net.narrow(x, dim, cut, size - cut), net.narrow(x, dim, 0, cut)], dim)
            )
    return x
