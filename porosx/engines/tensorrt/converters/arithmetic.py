"""Arithmetic on two or more operands."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.network import Network, rounded_quotient
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten


def _times(net: Network, x: Operand, alpha: Operand) -> Operand:
    if alpha == 1:
        return x
    return (net.cast(x, net.result.dtype) if isinstance(x, Value) else x) * alpha


@converter(aten.add)
def add(net: Network, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return net.elementwise("SUM", a, _times(net, b, alpha)).to(net.result.dtype)


@converter(aten.sub, aten.subtract)
def sub(net: Network, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return net.elementwise("SUB", a, _times(net, b, alpha)).to(net.result.dtype)


@converter(aten.rsub)
def rsub(net: Network, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return sub(net, b, a, alpha)


@converter(aten.mul, aten.multiply)
def mul(net: Network, a: Operand, b: Operand) -> Value:
    return net.elementwise("PROD", a, b)


@converter(aten.div, aten.divide, aten.true_divide)
def div(net: Network, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return net.divide(a, b)
    if rounding_mode == "trunc" and net.result.is_floating_point():
        # An approximate 6 / 3 may be just below 2, so the quotient is refined before it is cut.
        x, y = (operand.widened() for operand in net.promote(a, b))
        return net.trunc(rounded_quotient(net, x, y).to(net.result.dtype))
    return net.divmod(a, b, floor=rounding_mode == "floor")[0]


@converter(aten.floor_divide)
def floor_divide(net: Network, a: Operand, b: Operand) -> Value:
    return net.divmod(a, b)[0]


@converter(aten.remainder)
def remainder(net: Network, a: Operand, b: Operand) -> Value:
    return net.divmod(a, b)[1]


@converter(aten.fmod)
def fmod(net: Network, a: Operand, b: Operand) -> Value:
    return net.divmod(a, b, floor=False)[1]


def has_inexact_integer_power(node: fx.Node) -> str | None:
    exponent = ir.value(node.args[1])
    if ir.tensors(node)[0].is_floating_point() or (isinstance(exponent, int) and exponent >= 0):
        return None
    return "TensorRT raises integers exactly only to a fixed power that is not negative"


@converter(aten.pow, unless=has_inexact_integer_power)
def power(net: Network, base: Operand, exponent: Operand) -> Value:
    dtype = net.result.dtype
    if not isinstance(base, Value) or not dtype.is_floating_point or exponent in (0, 1, 2):
        return net.power(base, exponent).to(dtype)
    x = base.to(dtype).widened()
    if exponent in (0.5, -0.5):
        return (net.sqrt(x) if exponent == 0.5 else net.rsqrt(x)).to(dtype)
    if exponent in (-1, -2):
        return net.unary("RECIP", x**-exponent).to(dtype)
    return (x ** (exponent.to(dtype).widened() if isinstance(exponent, Value) else exponent)).to(dtype)


def _keeping_nan(net: Network, result: Value, *operands: Operand | None) -> Value:
    """TensorRT's maximum and minimum prefer a number to NaN, and PyTorch's prefer NaN."""
    for x in operands:
        if isinstance(x, Value) and x.is_floating_point:
            result = net.where(net.unary("ISNAN", x), math.nan, result)
    return result


@converter(aten.maximum)
def maximum(net: Network, a: Value, b: Value) -> Value:
    return _keeping_nan(net, net.maximum(a, b), a, b)


@converter(aten.minimum)
def minimum(net: Network, a: Value, b: Value) -> Value:
    return _keeping_nan(net, net.minimum(a, b), a, b)


def _ignoring_nan(net: Network, operation: str, a: Value, b: Value) -> Value:
    a, b = net.promote(a, b)
    result = net.elementwise(operation, a, b)
    if not result.is_floating_point:
        return result
    return net.where(net.unary("ISNAN", a), b, net.where(net.unary("ISNAN", b), a, result))


@converter(aten.fmax)
def fmax(net: Network, a: Value, b: Value) -> Value:
    return _ignoring_nan(net, "MAX", a, b)


@converter(aten.fmin)
def fmin(net: Network, a: Value, b: Value) -> Value:
    return _ignoring_nan(net, "MIN", a, b)


@converter(aten.clamp, aten.clip)
def clamp(net: Network, x: Value, low: Operand | None, high: Operand | None) -> Value:
    result = x.to(net.result.dtype)
    if any(isinstance(bound, float) and math.isnan(bound) for bound in (low, high)):
        return net.full(x.shape, math.nan, result.dtype)
    if low is not None:
        result = net.maximum(result, net.cast(low, result.dtype))
    if high is not None:
        result = net.minimum(result, net.cast(high, result.dtype))
    return _keeping_nan(net, result, x, low, high)


@converter(aten.clamp_min)
def clamp_min(net: Network, x: Value, low: Operand) -> Value:
    return clamp(net, x, low, None)


@converter(aten.clamp_max)
def clamp_max(net: Network, x: Value, high: Operand) -> Value:
    return clamp(net, x, None, high)


def _wide(net: Network, *operands: Operand) -> list[Value]:
    """The operands in the type that PyTorch computes this op in: the result's, but never a half type."""
    dtype = torch.float32 if net.result.is_floating_point() else net.result.dtype
    return [net.cast(x, dtype) for x in operands]


@converter(aten.addcmul)
def addcmul(net: Network, x: Value, a: Value, b: Value, value: Operand) -> Value:
    x, a, b = _wide(net, x, a, b)
    return (x + a * b * value).to(net.result.dtype)


@converter(aten.addcdiv)
def addcdiv(net: Network, x: Value, a: Value, b: Value, value: Operand) -> Value:
    x, a, b = _wide(net, x, a, b)
    return (x + a / b * value).to(net.result.dtype)


@converter(aten.lerp)
def lerp(net: Network, start: Value, end: Value, weight: Operand) -> Value:
    start, end, share = _wide(net, start, end, weight)
    span = end - start
    return net.where(abs(share) < 0.5, start + share * span, end - span * (1 - share)).to(net.result.dtype)


def _is_negative(x: Value) -> Value:
    """True for -0.0 too."""
    return (x < 0) | (1 / x < 0)


@converter(aten.copysign)
def copysign(net: Network, magnitude: Value, sign: Operand) -> Value:
    x, y = _wide(net, magnitude, sign)
    return net.where(_is_negative(y), -abs(x), abs(x)).to(net.result.dtype)


@converter(aten.atan2, aten.arctan2)
def atan2(net: Network, y: Value, x: Value) -> Value:
    y, x = _wide(net, y, x)
    rise, run = abs(y), abs(x)
    slope = net.where(rise.eq(run), (rise > 0).to(torch.float32), rise / run)  # For 0 / 0 and inf / inf.
    angle = net.unary("ATAN", slope)
    angle = net.where(_is_negative(x), math.pi - angle, angle)
    return net.where(_is_negative(y), -angle, angle).to(net.result.dtype)


@converter(aten.hypot)
def hypot(net: Network, a: Value, b: Value) -> Value:
    a, b = map(abs, _wide(net, a, b))
    large, small = net.where(a > b, a, b), net.where(a > b, b, a)
    ratio = net.where(a.eq(b), 1.0, small / large)
    length = net.where(a.eq(math.inf) | b.eq(math.inf), math.inf, large * net.sqrt(1 + ratio * ratio))
    return length.to(net.result.dtype)


def _log_add_exp(net: Network, a: Value, b: Value, log_base: float) -> Value:
    a, b = _wide(net, a, b)
    gap = net.where(a.eq(b), 0.0, abs(a - b))  # Equal infinities are 0 apart.
    return (net.maximum(a, b) + net.log1p(net.exp(gap * -log_base)) / log_base).to(net.result.dtype)


@converter(aten.logaddexp)
def logaddexp(net: Network, a: Value, b: Value) -> Value:
    return _log_add_exp(net, a, b, 1)


@converter(aten.logaddexp2)
def logaddexp2(net: Network, a: Value, b: Value) -> Value:
    return _log_add_exp(net, a, b, math.log(2))


def _x_times(net: Network, a: Operand, function: Callable[[Value], Value], b: Operand) -> Value:
    x, y = _wide(net, a, b)
    return net.where(x.eq(0) & ~net.unary("ISNAN", y), 0.0, x * function(y)).to(net.result.dtype)


@converter(aten.xlogy, aten.special_xlogy)
def xlogy(net: Network, x: Operand, y: Operand) -> Value:
    return _x_times(net, x, net.log, y)


@converter(aten.special_xlog1py)
def xlog1py(net: Network, x: Operand, y: Operand) -> Value:
    return _x_times(net, x, net.log1p, y)
