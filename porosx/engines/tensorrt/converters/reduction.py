"""Reductions. Half types accumulate in float32 and round once, as in PyTorch, and NaN propagates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from porosx.engines.tensorrt.converters.logic import isinf, isnan, truth
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten
Dims = int | Sequence[int] | None

_OF_NOTHING = {"SUM": 0, "PROD": 1, "AVG": math.nan, "MAX": 0, "MIN": 1}
"""Only `any`, `all` and norms may take the extreme of no elements."""


def _axes(x: Value, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [x.axis(dim) for dim in dims] if x.ndim else []


def _count(x: Value, dims: Dims) -> Size:
    return product(x.size(axis) for axis in _axes(x, dims))


def _reduce(net: Network, operation: str, x: Value, dims: Dims, keepdim: bool) -> Value:
    if x.dtype == torch.bool:
        return _reduce(net, operation, x.to(torch.int32), dims, keepdim) > 0
    axes = _axes(x, dims)
    if any(x.sizes[axis] == 0 for axis in axes):
        kept = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]
        return net.full(kept, _OF_NOTHING[operation], x.dtype)
    return net.reduce(operation, x, axes, keepdim)


def _accumulate(net: Network, operation: str, x: Value, dims: Dims, keepdim: bool) -> Value:
    dtype = net.result.dtype
    return _reduce(net, operation, x.to(dtype).widened(), dims, keepdim).to(dtype)


@converter(aten.sum.default, aten.sum.dim_IntList)
def sum_(net: Network, x: Value, *, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _accumulate(net, "SUM", x, dim, keepdim)


@converter(aten.mean.default, aten.mean.dim)
def mean(net: Network, x: Value, *, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _accumulate(net, "AVG", x, dim, keepdim)


@converter(aten.prod.default, aten.prod.dim_int)
def prod(net: Network, x: Value, *, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _accumulate(net, "PROD", x, dim, keepdim)


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(net: Network, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return truth(x) if dim == [] else _reduce(net, "MAX", truth(x), dim, keepdim)


@converter(aten.all.default, aten.all.dim, aten.all.dims)
def all_(net: Network, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return truth(x) if dim == [] else _reduce(net, "MIN", truth(x), dim, keepdim)


def _extreme(net: Network, operation: str, x: Value, dims: Dims, keepdim: bool) -> Value:
    result = _reduce(net, operation, x, dims, keepdim)
    if not x.is_floating_point:
        return result
    return net.where(_reduce(net, "MAX", isnan(net, x), dims, keepdim), math.nan, result)


@converter(aten.amax, aten.max.default)
def amax(net: Network, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(net, "MAX", x, dim, keepdim)


@converter(aten.amin, aten.min.default)
def amin(net: Network, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(net, "MIN", x, dim, keepdim)


def _extreme_at(net: Network, operation: str, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The extreme and its first position. TensorRT's top-k promises nothing of ties or NaN."""
    if not x.ndim:
        return x, net.constant(0)
    best = _extreme(net, operation, x, dim, True)
    hit = x.eq(best) | isnan(net, x) if x.is_floating_point else x.eq(best)
    positions = net.unsqueeze(net.arange(x.size(dim)).to(torch.int32), *range(1, x.ndim - x.axis(dim)))
    first = net.reduce("MIN", net.where(hit, positions, torch.iinfo(torch.int32).max), [dim], keepdim)
    return best if keepdim else net.squeeze(best, dim), first.to(torch.int64)


@converter(aten.max.dim)
def max_along(net: Network, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _extreme_at(net, "MAX", x, dim, keepdim)


@converter(aten.min.dim)
def min_along(net: Network, x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    return _extreme_at(net, "MIN", x, dim, keepdim)


def _position(net: Network, operation: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is not None:
        return _extreme_at(net, operation, x, dim, keepdim)[1]
    position = _extreme_at(net, operation, net.reshape(x, [-1]), 0, False)[1]
    return net.with_rank(position, x.ndim if keepdim else 0)


@converter(aten.argmax)
def argmax(net: Network, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _position(net, "MAX", x, dim, keepdim)


@converter(aten.argmin)
def argmin(net: Network, x: Value, dim: int | None, keepdim: bool) -> Value:
    return _position(net, "MIN", x, dim, keepdim)


def _variance(net: Network, x: Value, dim: Dims, keepdim: bool, unbiased: bool, correction: Any) -> Value:
    """In two passes, since the mean of squares less the square of the mean cancels."""
    centred = x.widened() - _reduce(net, "AVG", x.widened(), dim, True)
    freedom = net.maximum(_count(x, dim) - (int(unbiased) if correction is None else correction), 0)
    return _reduce(net, "SUM", centred * centred, dim, keepdim) / freedom


@converter(aten.var.default, aten.var.dim, aten.var.correction)
def var(
    net: Network,
    x: Value,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Value:
    return _variance(net, x, dim, keepdim, unbiased, correction).to(x.dtype)


@converter(aten.std.default, aten.std.dim, aten.std.correction)
def std(
    net: Network,
    x: Value,
    *,
    dim: Dims = None,
    keepdim: bool = False,
    unbiased: bool = True,
    correction: float | None = None,
) -> Value:
    return net.sqrt(_variance(net, x, dim, keepdim, unbiased, correction)).to(x.dtype)


@converter(aten.linalg_vector_norm)
def vector_norm(net: Network, x: Value, order: float, dim: Dims, keepdim: bool, dtype: Any) -> Value:
    size = abs(x.to(net.result.dtype).widened())
    if math.isinf(order):
        norm = _extreme(net, "MAX" if order > 0 else "MIN", size, dim, keepdim)
    elif order == 0:
        norm = _reduce(net, "SUM", truth(size).to(size.dtype), dim, keepdim)
    else:
        total = _reduce(net, "SUM", size**order, dim, keepdim)
        norm = net.sqrt(total) if order == 2 else total ** (1 / order)
    return norm.to(net.result.dtype)


@converter(aten.logsumexp.default, aten.special_logsumexp)
def logsumexp(net: Network, x: Value, dim: Dims, keepdim: bool) -> Value:
    x = x.floating().widened()
    peak = _reduce(net, "MAX", x, dim, True)
    peak = net.where(isinf(net, peak), 0.0, peak)
    result = net.log(_reduce(net, "SUM", net.exp(x - peak), dim, True)) + peak
    return (result if keepdim else net.squeeze(result, *_axes(x, dim))).to(net.result.dtype)


@converter(aten.cumsum.default)
def cumsum(net: Network, x: Value, dim: int, dtype: Any) -> Value:
    x = x.to(net.result.dtype)
    if not x.ndim:
        return x
    terms = x.to(torch.int32) if x.dtype == torch.bool else x.widened()
    axis = net.constant(x.axis(dim), torch.int32)
    return net.add("cumulative", terms, axis, net.trt.CumulativeOperation.SUM, False, False).to(x.dtype)
