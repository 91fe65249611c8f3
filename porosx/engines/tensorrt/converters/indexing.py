"""Reading elements by index."""

from __future__ import annotations

import functools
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


@converter(aten.embedding)
def embedding(net: Network, weight: Value, indices: Value, *training_options: Any) -> Value:
    return net.gather(weight, 0, indices)


@converter(aten.index_select.default)
def index_select(net: Network, x: Value, dim: int, index: Value) -> Value:
    return net.gather(x, dim, net.with_rank(index, 1)) if x.ndim else x


@converter(aten.gather.default)
def gather(net: Network, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    x, at = net.with_rank(x, 1), net.with_rank(index, 1)
    # PyTorch lets the index be shorter than `x` along the other dimensions too.
    for axis in range(x.ndim):
        if axis != x.axis(dim):
            x = net.narrow(x, axis, 0, at.size(axis))
    result = net.add("gather_v2", x, at, net.trt.GatherMode.ELEMENT, axis=x.axis(dim))
    return result if index.ndim else net.reshape(result, [])


def from_front(net: Network, index: Value, size: Size) -> Value:
    """Indices that count from the end, counted from the front."""
    if index.constant is not None and isinstance(size, int):
        return net.constant(index.constant.long() % max(size, 1))
    index = index.to(torch.int64)
    return net.where(index < 0, index + size, index)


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


def merge_indices(net: Network, x: Value, indices: Sequence[Value | None]) -> Indexed:
    given = {axis: from_front(net, at, x.size(axis)) for axis, at in enumerate(indices) if at is not None}
    axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
    first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
    order = [*others[:first], *axes, *others[first:]]
    shape = [x.size(axis) for axis in order]
    end = first + len(axes)
    merged = net.reshape(net.permute(x, order), [*shape[:first], product(shape[first:end]), *shape[end:]])
    index = functools.reduce(lambda flat, axis: flat * x.size(axis) + given[axis], axes[1:], given[axes[0]])
    return Indexed(order, shape, merged, first, index)


@converter(aten.index.Tensor, aten._unsafe_index.Tensor, unless=indexes_by_mask)
def index(net: Network, x: Value, indices: list[Value | None]) -> Value:
    found = merge_indices(net, x, indices)
    return net.gather(found.merged, found.axis, found.index)
