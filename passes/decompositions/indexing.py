"""Reading and writing by index. A write that accumulates compares every index with every position."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from porosx.passes.decompositions.table import LARGE, decomposition, is_small

aten = torch.ops.aten
_PAST_THE_END = torch.iinfo(torch.int32).max


def positions(x: Tensor, dim: int) -> Tensor:
    """Each element's index along `dim`, shaped to broadcast against `x`."""
    if not x.ndim:
        return x.new_zeros((), dtype=torch.int64)
    return _along(torch.arange(x.shape[dim], device=x.device), dim, x.ndim)


def _along(vector: Tensor, dim: int, ndim: int) -> Tensor:
    return vector.reshape([vector.numel() if axis == dim % ndim else 1 for axis in range(ndim)])


def _from_front(index: Tensor, size: int) -> Tensor:
    return torch.where(index < 0, index + size, index)


def _outside(index: Tensor, size: int) -> Tensor:
    return (index < 0) | (index >= size)


def _checked(result: Tensor, bad: Tensor) -> Tensor:
    """`result`, unless anything is `bad`. Then it reads out of range, which every engine makes known."""
    at = bad.any().long().reshape(1)
    if result.is_floating_point():  # Adding zero would lose the sign of -0.0.
        return result * result.new_ones(1).index_select(0, at).reshape(())
    return result + result.new_zeros(1).index_select(0, at).reshape(())


@decomposition(
    aten.one_hot,
    declines="the number of classes is left to the data; on a GPU, where no NaN could mark a bad class",
)
def one_hot(x: Tensor, classes: int) -> Tensor:
    if x.device.type != "cpu" or not statically_known_true(classes >= 0):
        return NotImplemented
    hits = x.unsqueeze(-1) == torch.arange(classes, device=x.device)
    return _checked(hits.long(), _outside(x, classes))


@decomposition(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten()[index.flatten()].reshape(index.shape)


@decomposition(aten.put, declines="it accumulates into large tensors")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@decomposition(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    target = torch.atleast_1d(x)
    index = index.flatten().masked_fill(index.flatten() < 0, _PAST_THE_END)
    indices: list[Any] = [None] * (dim % target.ndim) + [index]
    return aten.index_put(target, indices, source).reshape(x.shape)


@decomposition(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    if not x.ndim:
        return index_fill(x.unsqueeze(0), 0, index, value).squeeze(0)
    index = _from_front(index.flatten().long(), x.shape[dim])
    chosen = x.new_zeros(x.shape[dim], dtype=torch.int32).scatter(0, index, 1)
    return _checked(x.masked_fill(_along(chosen > 0, dim, x.ndim), value), _outside(index, x.shape[dim]))


@decomposition(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    order = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, order).reshape(x.shape), x)


@decomposition(
    aten.index_put.default,
    aten._unsafe_index_put.default,
    declines="it accumulates into large tensors, or a mask comes with other indices",
)
def index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if all(index.dtype != torch.bool for _, index in given):
        return _index_accumulate(x, indices, values) if accumulate else NotImplemented
    if len(given) > 1:
        return NotImplemented
    axis, mask = given[0]
    trailing = x.ndim - axis - mask.ndim
    chosen = mask.reshape(*mask.shape, *[1] * trailing)
    if not values.ndim:  # A number, which may be on the host and so cannot be reshaped in an engine.
        return torch.where(chosen, x + values, x) if accumulate else x.masked_fill(chosen, values)
    # The selection has one dimension for the whole mask, and `values` broadcasts against that.
    values = values.reshape([1] * (axis + 1 + trailing - values.ndim) + list(values.shape))
    if values.ndim > axis + 1 + trailing or not statically_known_true(values.shape[axis] >= 1):
        return NotImplemented
    if statically_known_true(values.shape[axis] == 1):
        values = values.unflatten(axis, [1] * mask.ndim)
    else:
        order = (mask.flatten().cumsum(0) - 1).clamp(0, values.shape[axis] - 1)
        values = _checked(values, mask.sum() != values.shape[axis])
        values = values.index_select(axis, order).unflatten(axis, mask.shape)
    values = values.to(x.dtype)
    return torch.where(chosen, x + values if accumulate else values, x)


def _index_accumulate(x: Tensor, indices: list[Any], values: Tensor) -> Tensor:
    flat = aten.index(torch.arange(x.numel(), device=x.device).reshape(x.shape), indices)
    return (
        x.flatten()
        .scatter_add(0, flat.flatten(), (x.new_zeros(flat.shape) + values).flatten())
        .reshape(x.shape)
    )


def _combine(x: Tensor, dim: int, hits: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    """`hits` has a dimension for the source's positions after the one for those of `x`, at `dim`."""
    dtype = x.dtype
    if dtype.is_floating_point:
        x, source = (part.to(torch.promote_types(dtype, torch.float32)) for part in (x, source))
    elif dtype == torch.bool:
        x, source = x.int(), source.int()
    limits: Any = (
        (-math.inf, math.inf)
        if x.is_floating_point()
        else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    )
    rules: dict[str, tuple[Any, Any, Any]] = {
        "sum": (0, torch.sum, torch.add),
        "mean": (0, torch.sum, torch.add),
        "prod": (1, torch.prod, torch.mul),
        "amax": (limits[0], torch.amax, torch.maximum),
        "amin": (limits[1], torch.amin, torch.minimum),
    }
    neutral, across, join = rules[reduce]
    total = across(source.unsqueeze(dim).masked_fill(~hits, neutral), dim + 1)
    total = join(x, total) if include_self else total
    count = hits.sum(dim + 1)
    if reduce == "mean":
        rounding = None if x.is_floating_point() else "floor"
        total = total.div((count + int(include_self)).clamp(min=1), rounding_mode=rounding)
    return (total if include_self else torch.where(count > 0, total, x)).to(dtype)


@decomposition(aten.scatter_reduce.two, declines=LARGE)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if statically_known_true(index.numel() == 0):
        return x
    target, index, source = (torch.atleast_1d(part) for part in (x, index, source))
    dim %= target.ndim
    if not is_small(index.numel(), target.shape[dim]):
        return NotImplemented
    bad = _outside(index, target.shape[dim])
    # The index may be shorter than either tensor, along any dimension.
    for axis, size in enumerate(index.shape):
        if not statically_known_true(size == source.shape[axis]):  # A slice would have to know which is less.
            source = source.index_select(axis, torch.arange(size, device=x.device))
    for axis, size in enumerate(target.shape):
        if axis != dim and not statically_known_true(size == index.shape[axis]):
            padding = [0, 0] * (target.ndim - 1 - axis) + [0, size - index.shape[axis]]
            index, source = aten.constant_pad_nd(index, padding, -1), aten.constant_pad_nd(source, padding, 0)
    hits = index.unsqueeze(dim) == positions(target, dim).unsqueeze(dim + 1)
    return _checked(_combine(target, dim, hits, source, reduce, include_self).reshape(x.shape), bad)


@decomposition(aten.scatter_add.default, declines=LARGE)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter_reduce(x, dim, index, source, "sum")


@decomposition(aten.scatter.reduce, aten.scatter.value_reduce, declines=LARGE)
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return scatter_reduce(x, dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@decomposition(aten.index_reduce, declines=LARGE)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    result = _reduce_at(x, dim, index, source, reduce, include_self)
    size = x.shape[dim] if x.ndim else 1
    return result if result is NotImplemented else _checked(result, _outside(index, size))


def _reduce_at(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Tensor:
    """An index out of range is left out."""
    target, source = torch.atleast_1d(x), torch.atleast_1d(source)
    dim %= target.ndim
    if not is_small(source.numel(), target.shape[dim]):
        return NotImplemented
    hits = _along(index, dim, target.ndim).unsqueeze(dim) == positions(target, dim).unsqueeze(dim + 1)
    return _combine(target, dim, hits, source, reduce, include_self).reshape(x.shape)


@decomposition(aten.index_add.default, declines=LARGE)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return index_reduce(x, dim, index, source if alpha == 1 else (source * alpha).to(x.dtype), "sum")


@decomposition(aten.embedding_bag, declines=LARGE)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    sample_weights: Tensor | None,
    include_last_offset: bool,
    padding: int | None = None,
) -> list[Tensor]:
    """The other three results serve only the backward pass."""
    rows = weight.index_select(0, indices)
    rows = rows if sample_weights is None else rows * sample_weights.unsqueeze(1)
    bags = torch.bucketize(positions(indices, 0), offsets.long(), right=True) - 1
    if padding is not None:
        bags = bags.masked_fill(indices == padding % weight.shape[0], -1)
    empty = weight.new_zeros(offsets.shape[0] - include_last_offset, weight.shape[1])
    result = _reduce_at(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    bad = _outside(offsets, indices.shape[0] + 1) | ((positions(offsets, 0) == 0) & (offsets != 0))
    return result if result is NotImplemented else [_checked(result, bad)]
