"""Reading elements by index. An engine cannot raise, so an index out of range reads as NaN."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import fakes
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten


def indexes_by_mask(node: fx.Node) -> str | None:
    if any(index is not None and index.dtype == torch.bool for index in fakes(node)["indices"]):
        return "how many elements a boolean mask selects depends on the data"
    return None


def bounded(net: Network, index: Value, size: Size, from_end: bool = False) -> tuple[Value, Value | None]:
    """The index clamped to `size`, and where it was valid: None if that is known to be everywhere."""
    if index.constant is not None and isinstance(size, int):
        known = index.constant.long()
        if ((known >= -size * from_end) & (known < size)).all():
            return net.constant(known % max(size, 1)), None
    at = index.to(torch.int64)
    if from_end:
        at = net.where(at < 0, at + size, at)
    inside = net.clamp(at, 0, size - 1)
    return net.like(index, inside), net.like(index, inside.eq(at))


def marked(net: Network, x: Value, valid: Value | None) -> Value:
    """`x`, and elsewhere than `valid` NaN or the least integer."""
    if valid is None or x.dtype == torch.bool:
        return x
    mark = math.nan if x.is_floating_point else torch.iinfo(x.dtype).min
    return net.where(valid, x, net.cast(mark, x.dtype))


def _take(net: Network, x: Value, dim: int, index: Value, valid: Value | None) -> Value:
    if valid is not None:
        valid = net.unsqueeze(valid, *range(valid.ndim, valid.ndim + x.ndim - 1 - x.axis(dim)))
    return marked(net, net.gather(x, dim, index), valid)


@converter(aten.embedding)
def embedding(net: Network, weight: Value, indices: Value, *training_options: Any) -> Value:
    return _take(net, weight, 0, *bounded(net, indices, weight.size(0)))


@converter(aten.index_select.default)
def index_select(net: Network, x: Value, dim: int, index: Value) -> Value:
    return _take(net, x, dim, *bounded(net, net.with_rank(index, 1), x.size(dim))) if x.ndim else x


def gather_elements(net: Network, x: Value, dim: int, index: Value) -> Value:
    """For an index that is in range."""
    # PyTorch lets the index be shorter than `x` along the other dimensions too.
    for axis in range(x.ndim):
        if axis != x.axis(dim):
            x = net.narrow(x, axis, 0, index.size(axis))
    return net.add("gather_v2", x, index, net.trt.GatherMode.ELEMENT, axis=x.axis(dim))


@converter(aten.gather.default)
def gather(net: Network, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x = net.with_rank(x, 1)
    at, valid = bounded(net, net.with_rank(index, 1), x.size(dim))
    result = marked(net, gather_elements(net, x, dim, at), valid)
    return result if index.ndim else net.reshape(result, [])


@dataclass(frozen=True)
class Indexed:
    """Advanced indexing as one index into one dimension, which merges all the indexed dimensions."""

    order: list[int]
    """The permutation that brings the indexed dimensions together."""
    shape: list[Size]
    """Of the permuted tensor."""
    merged: Value
    axis: int
    """The merged dimension. It is where PyTorch puts the index's dimensions in the result."""
    index: Value
    valid: Value | None
    """Where every index was in range, as `bounded` gives it."""


def merge_indices(net: Network, x: Value, indices: Sequence[Value | None]) -> Indexed:
    found = {axis: bounded(net, at, x.size(axis), True) for axis, at in enumerate(indices) if at is not None}
    given = {axis: at for axis, (at, _) in found.items()}
    checks = [valid for _, valid in found.values() if valid is not None]
    axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    order = [*others[:first], *axes, *others[first:]]
    shape = [x.size(axis) for axis in order]
    end = first + len(axes)
    merged = net.reshape(net.permute(x, order), [*shape[:first], product(shape[first:end]), *shape[end:]])
    index = functools.reduce(lambda flat, axis: flat * x.size(axis) + given[axis], axes[1:], given[axes[0]])
    valid = functools.reduce(operator.and_, checks) if checks else None
    return Indexed(order, shape, merged, first, index, valid)


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, unless=indexes_by_mask)
def index(net: Network, x: Value, indices: list[Value | None]) -> Value:
    found = merge_indices(net, x, indices)
    return _take(net, found.merged, found.axis, found.index, found.valid)
