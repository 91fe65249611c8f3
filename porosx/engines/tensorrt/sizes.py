"""Shape arithmetic: conversion of the nodes that compute numbers, such as sizes, rather than tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch import fx

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Operand, Size, Value
from porosx.errors import EngineError
from porosx.utils.compat import sym_sqrt

aten = torch.ops.aten


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda net, *args: function(*args)


def _rounding(operation: str) -> Callable[[Network, Value], Value]:
    return lambda net, x: (net.unary(operation, x) if x.is_floating_point else x).to(torch.int64)


def _equal(net: Network, a: Operand, b: Operand) -> Value:
    return net.elementwise("EQUAL", a, b)


_OPERATORS = "add sub mul truediv floordiv mod pow neg abs lt le gt ge and_ or_ xor"

RULES: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): _plain(getattr(operator, name)) for name in _OPERATORS.split()},
    aten.sym_size.int: lambda net, x, dim: x.size(dim),
    aten.size.int: lambda net, x, dim: x.size(dim),
    aten.sym_numel.default: lambda net, x: product(x.shape),
    operator.pos: lambda net, x: x,
    operator.eq: _equal,
    operator.ne: lambda net, a, b: ~_equal(net, a, b),
    operator.not_: lambda net, x: ~x.to(torch.bool),
    operator.lshift: lambda net, x, bits: x * 2**bits,
    operator.rshift: lambda net, x, bits: x // 2**bits,
    torch.sym_not: lambda net, x: ~x,
    torch.sym_ite: Network.where,
    torch.sym_max: Network.maximum,
    torch.sym_min: Network.minimum,
    max: Network.maximum,
    min: Network.minimum,
    torch.sym_sum: lambda net, terms: functools.reduce(operator.add, terms),
    torch.sym_float: lambda net, x: x.floating(),
    torch.sym_int: lambda net, x: x.to(torch.int64),
    math.trunc: lambda net, x: x.to(torch.int64),
    math.floor: _rounding("FLOOR"),
    math.ceil: _rounding("CEIL"),
    round: _rounding("ROUND"),
    math.pow: lambda net, a, b: net.cast(a, torch.float32) ** b,
    math.sqrt: Network.sqrt,
    torch.sym_sqrt: Network.sqrt,
    sym_sqrt: Network.sqrt,  # type: ignore[attr-defined]
}
"""How each target is computed from its arguments, at least one of which is a `Value`."""


def compute(net: Network, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """The number that a node produces: a `Value`, or a Python number if it is the same in every call."""
    if (static := static_number(node.meta["val"])) is not None:
        return static
    if node.target not in RULES:
        raise EngineError("it cannot be computed from sizes inside an engine")
    if node.target in (math.floor, math.ceil, math.trunc, torch.sym_int) and (
        found := _factors(node.args[0])
    ):
        return scaled(net, values[found[0]], found[1], up=node.target is math.ceil)
    return RULES[node.target](net, *fx.node.map_arg(node.args, values.__getitem__))


def _factors(node: Any) -> tuple[fx.Node, float] | None:
    """The size and the scale, if `node` multiplies a size by a positive Python float."""
    if node.target is not operator.mul:
        return None
    size, scale = reversed(node.args) if isinstance(node.args[0], float) else node.args
    if not isinstance(scale, float) or not 0 < scale < math.inf:
        return None
    size = size.args[0] if size.target is torch.sym_float else size
    fake = size.meta["val"]
    return (size, scale) if isinstance(fake, torch.SymInt) and fake.node.expr.is_nonnegative else None


def scaled(net: Network, size: Size, scale: float, up: bool = False) -> Size:
    """`floor(size * scale)`, or `ceil` if `up`, as float64 gives it. Engines have only float32."""
    if isinstance(size, int):
        return math.ceil(size * scale) if up else math.floor(size * scale)
    ratio = Fraction(scale).limit_denominator(2**14 if net.long_to_int else 2**20)
    whole, rest = net.divmod(size * ratio.numerator, ratio.denominator)
    result = whole + (rest > 0).to(torch.int64) if up and ratio.denominator > 1 else whole
    # Where size * ratio is whole, the float64 product may just miss it: 100 * 0.29 is 28.999999999999996.
    # It does so once the scale's own error has grown to half of the gap between floats, which is
    # in the upper part of each span between two powers of two.
    error = (Fraction(scale) - ratio) / (ratio or 1) * (1 if up else -1)
    if error <= Fraction(1, 2**54):
        return result
    powers = [2**bits for bits in range(-1, 24)]
    lows = net.constant([max(math.floor(power / (error * 2**53)), int(power) - up) for power in powers])
    ends = net.constant([int(2 * power) - up + 1 for power in powers])
    misses = net.reduce("SUM", ((whole > lows) & (whole < ends) & rest.eq(0)).to(torch.int64), [0])
    misses.is_number = True
    return result + misses if up else result - misses


def static_number(fake: Any) -> bool | int | float | None:
    """The value of a fake number, if it is the same in every call."""
    if isinstance(fake, bool | int | float):
        return fake
    expression = fake.node.expr
    if expression.free_symbols:
        return None
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(fake)]
    return kind(expression)
