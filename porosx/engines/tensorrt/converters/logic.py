"""Comparisons, logic, tests of floating-point values, and selection."""

from __future__ import annotations

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten


@converter(aten.eq)
def eq(net: Network, x: Value, other: Operand) -> Value:
    return x.eq(other)


@converter(aten.ne, aten.not_equal)
def ne(net: Network, x: Value, other: Operand) -> Value:
    return x.ne(other)


@converter(aten.lt, aten.less)
def lt(net: Network, x: Value, other: Operand) -> Value:
    return x < other


@converter(aten.le, aten.less_equal)
def le(net: Network, x: Value, other: Operand) -> Value:
    return x <= other


@converter(aten.gt, aten.greater)
def gt(net: Network, x: Value, other: Operand) -> Value:
    return x > other


@converter(aten.ge, aten.greater_equal)
def ge(net: Network, x: Value, other: Operand) -> Value:
    return x >= other


def truth(x: Value) -> Value:
    """Where `x` is not zero, which NaN is not."""
    return x if x.dtype == torch.bool else x.ne(0)


@converter(aten.logical_not)
def logical_not(net: Network, x: Value) -> Value:
    return ~truth(x)


@converter(aten.logical_and)
def logical_and(net: Network, x: Value, other: Value) -> Value:
    return truth(x) & truth(other)


@converter(aten.logical_or)
def logical_or(net: Network, x: Value, other: Value) -> Value:
    return truth(x) | truth(other)


@converter(aten.logical_xor)
def logical_xor(net: Network, x: Value, other: Value) -> Value:
    return truth(x) ^ truth(other)


@converter(aten.isnan)
def isnan(net: Network, x: Value) -> Value:
    return net.unary("ISNAN", x.widened()) if x.is_floating_point else net.full(x.shape, False, torch.bool)


@converter(aten.isinf)
def isinf(net: Network, x: Value) -> Value:
    return net.unary("ISINF", x.widened()) if x.is_floating_point else net.full(x.shape, False, torch.bool)


@converter(aten.isfinite)
def isfinite(net: Network, x: Value) -> Value:
    return ~(isnan(net, x) | isinf(net, x))


@converter(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
def where(net: Network, condition: Value, x: Operand, other: Operand) -> Value:
    return net.where(condition, net.cast(x, net.result.dtype), net.cast(other, net.result.dtype))


@converter(aten.masked_fill)
def masked_fill(net: Network, x: Value, mask: Value, value: Operand) -> Value:
    return net.where(mask, net.cast(value, x.dtype), x)


@converter(aten.tril)
def tril(net: Network, x: Value, diagonal: Operand) -> Value:
    return masked_fill(net, x, _diagonals(net, x) > diagonal, 0)


@converter(aten.triu)
def triu(net: Network, x: Value, diagonal: Operand) -> Value:
    return masked_fill(net, x, _diagonals(net, x) < diagonal, 0)


def _diagonals(net: Network, x: Value) -> Value:
    """Which diagonal each element of a matrix is on."""
    return net.arange(x.size(-1)) - net.unsqueeze(net.arange(x.size(-2)), 1)
