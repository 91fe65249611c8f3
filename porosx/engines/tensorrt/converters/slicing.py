"""Ops that take parts of a tensor along one dimension."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    size_bounds,
)
from porosx.engines.tensorrt.registry import Predicate, converter
from porosx.engines.tensorrt.sizes import static_number
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten

_END = 2**31 - 1
"""No size reaches this, so an index beyond it means the end."""


def _wrapped(net: Network, index: Size, size: Size) -> Size:
    """An index that may count from the end, counted from the front."""
    if isinstance(index, int):
        return size + index if index < 0 else index
    return net.where(index < 0, index + size, index)


def _bound(net: Network, index: Size, size: Size) -> Size:
    """One end of a slice, as Python reads it."""
    if isinstance(index, Value):
        return size if index is size else net.clamp(_wrapped(net, index, size), 0, size)
    if index == 0 or abs(index) >= _END:
        return size if index > 0 else 0
    return net.maximum(size + index, 0) if index < 0 else net.minimum(index, size)


def _length(fake: torch.Tensor, dim: int, computed: Size) -> Size:
    known = static_number(fake.shape[dim])
    return computed if known is None else int(known)


def _between(
    net: Network, x: Value, dim: int, start: Size, end: Size, step: Size, fake: torch.Tensor
) -> Value:
    size = x.size(dim)
    first, last = _bound(net, start, size), _bound(net, end, size)
    span = last if first == 0 else net.maximum(last - first, 0)
    length = _length(fake, dim, span if step == 1 else (span + (step - 1)) // step)
    # A start beyond the end reads nothing, so a fixed start can stay fixed.
    fixed = isinstance(start, int) and 0 <= start < _END and isinstance(size, Value)
    return net.narrow(x, dim, start if fixed else first, length, step)


@converter(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_tensor(net: Network, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    return _between(
        net, x, dim, 0 if start is None else start, _END if end is None else end, step, net.result
    )


@converter(aten.select.int, aten.select_copy.int)
def select(net: Network, x: Value, dim: int, index: Size) -> Value:
    return net.select(x, dim, _wrapped(net, index, x.size(dim)))


@converter(aten.narrow.default, aten.narrow_copy.default)
def narrow(net: Network, x: Value, dim: int, start: Size, length: Size) -> Value:
    return net.narrow(x, dim, _wrapped(net, start, x.size(dim)), length)


@converter(aten.split_with_sizes, aten.split_with_sizes_copy, aten.unsafe_split_with_sizes, aten.split.sizes)
def split_with_sizes(net: Network, x: Value, lengths: Sequence[Size], dim: int) -> list[Value]:
    lengths = [_length(fake, dim, length) for fake, length in zip(net.result, lengths, strict=True)]
    starts = [0, *itertools.accumulate(lengths[:-1])]
    return [net.narrow(x, dim, start, length) for start, length in zip(starts, lengths, strict=True)]


def varying_count(count: Callable[..., int]) -> Predicate:
    """Declines where the number of pieces, `count(size, *other arguments)`, differs between calls."""

    def predicate(node: fx.Node) -> str | None:
        x, *others, dim = ir.arguments(node).values()
        bounds = size_bounds(x, dim)
        if bounds is None or any(isinstance(other, fx.Node) for other in others):
            return None
        if any(count(size, *others) != len(node.meta["val"]) for size in bounds):
            return "the number of pieces depends on a dynamic size"
        return None

    return predicate


def _split_count(size: int, length: int) -> int:
    return math.ceil(size / length) if size else 1


def _chunk_count(size: int, chunks: int) -> int:
    return _split_count(size, math.ceil(size / chunks)) if size else chunks


@converter(
    aten.split.Tensor, aten.split_copy.Tensor, aten.unsafe_split.Tensor, unless=varying_count(_split_count)
)
def split(net: Network, x: Value, length: Size, dim: int) -> list[Value]:
    full = len(net.result) - 1
    return split_with_sizes(net, x, [length] * full + [x.size(dim) - length * full], dim)


@converter(aten.chunk, aten.unsafe_chunk, unless=varying_count(_chunk_count))
def chunk(net: Network, x: Value, chunks: int, dim: int) -> list[Value]:
    return split(net, x, (x.size(dim) + (chunks - 1)) // chunks, dim)


@converter(aten.unbind.int, aten.unbind_copy.int, unless=varying_count(lambda size: size))
def unbind(net: Network, x: Value, dim: int) -> list[Value]:
    return [net.select(x, dim, index) for index in range(len(net.result))]


@converter(aten.tensor_split.sections)
def split_evenly(net: Network, x: Value, sections: int, dim: int) -> list[Value]:
    lengths = [(x.size(dim) + (sections - 1 - index)) // sections for index in range(sections)]
    return split_with_sizes(net, x, lengths, dim)


@converter(aten.tensor_split.indices)
def split_at(net: Network, x: Value, indices: list[Size], dim: int) -> list[Value]:
    spans = zip([0, *indices], [*indices, _END], net.result, strict=True)
    return [_between(net, x, dim, start, end, 1, fake) for start, end, fake in spans]


def _split_along(net: Network, x: Value, where: int | list[Size], dim: int) -> list[Value]:
    return split_evenly(net, x, where, dim) if isinstance(where, int) else split_at(net, x, where, dim)


@converter(aten.vsplit.int, aten.vsplit.array)
def vsplit(net: Network, x: Value, where: Any) -> list[Value]:
    return _split_along(net, x, where, 0)


@converter(aten.hsplit.int, aten.hsplit.array)
def hsplit(net: Network, x: Value, where: Any) -> list[Value]:
    return _split_along(net, x, where, min(1, x.ndim - 1))


@converter(aten.dsplit.int, aten.dsplit.array)
def dsplit(net: Network, x: Value, where: Any) -> list[Value]:
    return _split_along(net, x, where, 2)
