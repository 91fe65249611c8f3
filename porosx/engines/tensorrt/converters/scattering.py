"""Writing elements by index or by slice, into a copy. These are what mutation removal emits."""

from __future__ import annotations

import torch
from torch import fx

from porosx.engines.tensorrt.converters.indexing import bounded, indexes_by_mask, marked, merge_indices
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import fakes
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Operand, Size, Value

aten = torch.ops.aten


def accumulates(node: fx.Node) -> str | None:
    return "TensorRT's scatter cannot accumulate" if fakes(node)["accumulate"] else None


def _all_marked(net: Network, updates: Value, valid: Value | None) -> Value:
    """One bad index marks every update, since its own could be overwritten where it is clamped to."""
    if valid is None:
        return updates
    return marked(net, updates, net.reduce("MIN", valid.to(torch.int32), range(valid.ndim)) > 0)


@converter(aten.scatter.src, aten.scatter.value)
def scatter(net: Network, x: Value, dim: int, index: Value, source: Operand) -> Value:
    if 0 in index.sizes:
        return x
    target = net.with_rank(x, 1)
    index, valid = bounded(net, net.with_rank(index, 1), target.size(dim))
    updates = net.cast(source, x.dtype)
    if updates.ndim:
        for axis, size in enumerate(index.shape):
            updates = net.narrow(updates, axis, 0, size)
    updates = net.expand(_all_marked(net, updates, valid), index.shape)
    result = net.add("scatter", target, index, updates, net.trt.ScatterMode.ELEMENT, axis=target.axis(dim))
    return result if x.ndim else net.reshape(result, [])


@converter(aten.index_put.default, aten._unsafe_index_put.default, unless=[indexes_by_mask, accumulates])
def index_put(net: Network, x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    found = merge_indices(net, x, indices)
    if 0 in found.index.sizes:
        return x
    before, after = found.merged.shape[: found.axis], found.merged.shape[found.axis + 1 :]
    selected = [*before, *found.index.shape, *after]
    count = product(found.index.shape)
    values = net.squeeze(values, *range(values.ndim - len(selected)))
    values = _all_marked(net, values.to(x.dtype), found.valid)
    updates = net.reshape(net.expand(values, selected), [*before, count, *after])
    rows = net.add(
        "scatter",
        net.movedim(found.merged, found.axis, 0),
        net.reshape(found.index, [count, 1]),
        net.movedim(updates, found.axis, 0),
        net.trt.ScatterMode.ND,
    )
    permuted = net.reshape(net.movedim(rows, 0, found.axis), found.shape)
    return net.permute(permuted, [found.order.index(axis) for axis in range(x.ndim)])


@converter(aten.select_scatter)
def select_scatter(net: Network, x: Value, source: Value, dim: int, index: Size) -> Value:
    return slice_scatter(net, x, net.unsqueeze(source, dim), dim, index, None, 1)


@converter(aten.slice_scatter)
def slice_scatter(
    net: Network, x: Value, source: Value, dim: int, start: Size | None, end: Size | None, step: int
) -> Value:
    """`source` has the slice's shape, so its length says where the slice ends."""
    size, length = x.size(dim), source.size(dim)
    if length == 0:
        return x
    start, source = 0 if start is None else start, source.to(x.dtype)
    if isinstance(start, Value):
        start = net.where(start < 0, net.maximum(start + size, 0), start)
    elif start < 0:
        start = net.maximum(start + size, 0)
    if step == 1 and isinstance(start, int) and isinstance(size, int) and isinstance(length, int):
        head = [net.narrow(x, dim, 0, start)] if start else []
        rest = size - start - length
        tail = [net.narrow(x, dim, start + length, rest)] if rest else []
        return net.concat([*head, source, *tail], dim)
    positions = net.arange(size)
    offset, between = net.divmod(positions - start, step)
    inside = between.eq(0) & (offset > -1) & (offset < length)
    return net.gather(net.concat([x, source], dim), dim, net.where(inside, offset + size, positions))
