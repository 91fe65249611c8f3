"""Mathematical functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from porosx.engines.tensorrt.network import Network, polynomial, rounded_quotient
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Value

aten = torch.ops.aten

Formula = Callable[[Network, Value], Value]

# The coefficients of log(erfc(x) * exp(x * x) / t) in t = 1 / (1 + x / 2), from Numerical Recipes.
_ERFC = (
    -1.26551223,
    1.00002368,
    0.37409196,
    0.09678418,
    -0.18628806,
    0.27886807,
    -1.13520398,
    1.48851587,
    -0.82215223,
    0.17087277,
)


def _in_float32(formula: Formula) -> Formula:
    """As PyTorch's kernels: integers and half types are computed in float32, and rounded once."""
    return lambda net, x: formula(net, x.to(torch.float32)).to(net.result.dtype)


def _layer(operation: str) -> Formula:
    return lambda net, x: net.unary(operation, x)


def _rounding(operation: str) -> Formula:
    return lambda net, x: net.unary(operation, x) if x.is_floating_point else x


def _erfc(net: Network, x: Value) -> Value:
    """Not `1 - erf(x)`, which is 0 from x = 4 on."""
    t = 1 / (1 + abs(x) / 2)
    tail = t * net.exp(polynomial(t, _ERFC) - x * x)
    return net.where(x < 0, 2 - tail, tail)


def _sinc(net: Network, x: Value) -> Value:
    angle = x * math.pi
    return net.where(x.eq(0), 1.0, net.unary("SIN", angle) / angle)


_FLOATING: dict[tuple[Any, ...], Formula] = {
    (aten.exp,): Network.exp,
    (aten.exp2, aten.special_exp2): lambda net, x: 2.0**x,
    (aten.expm1, aten.special_expm1): Network.expm1,
    (aten.log,): Network.log,
    (aten.log2,): lambda net, x: _exact_at_powers(net, x, 2),
    (aten.log10,): lambda net, x: _exact_at_powers(net, x, 10),
    (aten.log1p, aten.special_log1p): Network.log1p,
    (aten.sqrt,): Network.sqrt,
    (aten.rsqrt,): Network.rsqrt,
    (aten.reciprocal,): _layer("RECIP"),
    (aten.sin,): _layer("SIN"),
    (aten.cos,): _layer("COS"),
    (aten.tan,): _layer("TAN"),
    (aten.sinh,): _layer("SINH"),
    (aten.cosh,): _layer("COSH"),
    (aten.asin, aten.arcsin): _layer("ASIN"),
    (aten.acos, aten.arccos): _layer("ACOS"),
    (aten.atan, aten.arctan): _layer("ATAN"),
    (aten.asinh, aten.arcsinh): _layer("ASINH"),
    (aten.acosh, aten.arccosh): _layer("ACOSH"),
    (aten.atanh, aten.arctanh): _layer("ATANH"),
    (aten.erf, aten.special_erf): _layer("ERF"),
    (aten.erfc, aten.special_erfc): _erfc,
    (aten.sinc, aten.special_sinc): _sinc,
    (aten.deg2rad,): lambda net, x: x * (math.pi / 180),
    (aten.rad2deg,): lambda net, x: x * (180 / math.pi),
}
_SAME_TYPE: dict[tuple[Any, ...], Formula] = {
    (aten.abs, aten.absolute): lambda net, x: x if x.dtype == torch.bool else abs(x),
    (aten.neg, aten.negative): lambda net, x: -x,
    (aten.positive,): lambda net, x: x,
    (aten.square,): lambda net, x: x.to(net.result.dtype) ** 2,
    (aten.floor,): _rounding("FLOOR"),
    (aten.ceil,): _rounding("CEIL"),
    (aten.trunc, aten.fix): Network.trunc,
    (aten.frac,): lambda net, x: x - net.trunc(x),
}

for _ops, _formula in _FLOATING.items():
    converter(*_ops)(_in_float32(_formula))
for _ops, _formula in _SAME_TYPE.items():
    converter(*_ops)(_formula)


def _exact_at_powers(net: Network, x: Value, base: int) -> Value:
    """A logarithm that is whole at the powers of its base, since models take its floor."""
    estimate = net.log(x) / math.log(base)
    whole = net.unary("ROUND", estimate)
    powers = net.constant([float(base) ** n for n in range(-37, 38)])
    index = net.where(abs(whole) < 38, whole + 37, 0.0).to(torch.int32)
    return net.where(net.gather(powers, 0, index).eq(x), whole, estimate)


@converter(aten.round, aten.special_round)
def round_half_to_even(net: Network, x: Value, decimals: int = 0) -> Value:
    if not x.is_floating_point:
        return x
    if decimals == 0:
        return net.unary("ROUND", x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return net.unary("ROUND", x * scale) / scale
    quotient = rounded_quotient(net, x.widened(), net.constant(scale))
    return net.unary("ROUND", quotient.to(x.dtype)) * scale


@converter(aten.sign, aten.sgn)
def sign(net: Network, x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@converter(aten.logit, aten.special_logit)
def logit(net: Network, x: Value, eps: float | None) -> Value:
    p = x.to(torch.float32)
    if eps is not None and eps >= 0:
        p = net.where(p < eps, eps, net.where(p > 1 - eps, 1 - eps, p))
    return net.log(p / (1 - p)).to(net.result.dtype)


@converter(aten.nan_to_num)
def nan_to_num(
    net: Network, x: Value, nan: float | None, posinf: float | None, neginf: float | None
) -> Value:
    if not x.is_floating_point:
        return x
    info = torch.finfo(x.dtype)
    result = net.where(x.eq(math.inf), info.max if posinf is None else posinf, x)
    result = net.where(x.eq(-math.inf), info.min if neginf is None else neginf, result)
    return net.where(net.unary("ISNAN", x), nan or 0.0, result)
