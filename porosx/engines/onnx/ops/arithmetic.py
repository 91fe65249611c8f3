"""Arithmetic on tensors and on sizes. Operands arrive already promoted to one type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value
from onnx_ir.convenience import get_const_tensor

from porosx.engines.onnx.ops.values import Unsupported, cast, is_float, is_nan, op, translation
from porosx.utils.compat import sym_sqrt

aten = torch.ops.aten


def _scaled(x: Value, alpha: Any) -> Value:
    return x if not isinstance(alpha, Value) and alpha == 1 else op.Mul(x, cast(alpha, x.dtype))


@translation(aten.add.Tensor, aten.add.Scalar)
def add(x: Value, y: Value, alpha: Any = 1) -> Value:
    if x.dtype == DataType.BOOL:
        return op.Or(x, op.And(y, cast(alpha, x.dtype)))
    return op.Add(x, _scaled(y, alpha))


@translation(aten.sub.Tensor, aten.sub.Scalar)
def sub(x: Value, y: Value, alpha: Any = 1) -> Value:
    return op.Sub(x, _scaled(y, alpha))


@translation(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(x: Value, y: Value, alpha: Any = 1) -> Value:
    return sub(y, x, alpha)


def _fmod(x: Value, y: Value) -> Value:
    # ONNX Runtime's fmod takes integers through float64.
    return op.Mod(x, y, fmod=1) if is_float(x) else op.Sub(x, op.Mul(op.Div(x, y), y))


def _rounded_up(rest: Value, y: Value) -> Value:
    """Where the division that left `rest` rounded a negative quotient towards zero."""
    zero = cast(0, y.dtype)
    return op.And(op.Not(op.Equal(rest, zero)), op.Xor(op.Less(rest, zero), op.Less(y, zero)))


translation(aten.fmod)(_fmod)


@translation(aten.remainder)
def remainder(x: Value, y: Value) -> Value:
    if not is_float(x):
        return op.Mod(x, y)
    rest = _fmod(x, y)
    return op.Where(_rounded_up(rest, y), op.Add(rest, y), rest)


@translation(aten.floor_divide)
def floor_divide(x: Value, y: Value) -> Value:
    rest = _fmod(x, y)
    step = op.Cast(_rounded_up(rest, y), to=x.dtype)
    if not is_float(x):
        return op.Sub(op.Div(x, y), step)
    # Flooring x / y is one too many where the division rounds up to a whole number, as in 1 // 0.1.
    quotient = op.Round(op.Sub(op.Div(op.Sub(x, rest), y), step))
    return op.Where(op.Equal(y, cast(0, y.dtype)), op.Div(x, y), quotient)


def _trunc(x: Value) -> Value:
    return op.Mul(op.Sign(x), op.Floor(op.Abs(x)))


@translation(aten.div)
def div(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    return _trunc(op.Div(x, y)) if rounding_mode == "trunc" and is_float(x) else op.Div(x, y)


@translation(aten.pow)
def power(x: Value, exponent: Value) -> Value:
    if not is_float(x):
        raise Unsupported("ONNX engines raise integers to a power through floats")
    known = get_const_tensor(exponent)
    if known is not None and not len(known.shape) and abs(known.numpy()) == 0.5:
        root = op.Sqrt(x)  # As in PyTorch. It differs from the power at -inf.
        return root if known.numpy() > 0 else op.Reciprocal(root)
    return op.Pow(x, exponent)


@translation(aten.square)
def square(x: Value) -> Value:
    return op.Mul(x, x)


@translation(aten.bitwise_and, aten.__and__)
def bitwise_and(x: Value, y: Value) -> Value:
    return op.And(x, y) if x.dtype == DataType.BOOL else op.BitwiseAnd(x, y)


@translation(aten.bitwise_or, aten.__or__)
def bitwise_or(x: Value, y: Value) -> Value:
    return op.Or(x, y) if x.dtype == DataType.BOOL else op.BitwiseOr(x, y)


@translation(aten.bitwise_xor, aten.__xor__)
def bitwise_xor(x: Value, y: Value) -> Value:
    return op.Xor(x, y) if x.dtype == DataType.BOOL else op.BitwiseXor(x, y)


@translation(aten.gelu)
def gelu(x: Value, approximate: str) -> Value:
    """In the order of operations that runtimes recognise and fuse."""
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Pow(x, cast(3, x.dtype)), cast(0.044715, x.dtype)))
        curve = op.Tanh(op.Mul(cubic, cast(math.sqrt(2 / math.pi), x.dtype)))
    else:
        curve = op.Erf(op.Div(x, cast(math.sqrt(2), x.dtype)))
    return op.Mul(op.Mul(x, cast(0.5, x.dtype)), op.Add(curve, cast(1, x.dtype)))


def _softplus_excess(x: Value) -> Value:
    """`log1p(exp(-|x|))`, by its series where the sum would lose digits. It cannot overflow."""
    small, one = op.Exp(op.Neg(op.Abs(x))), cast(1, x.dtype)
    terms, below = (3, 0.02) if x.dtype == DataType.FLOAT else (7, 0.01)
    series = cast(1 / terms, x.dtype)
    for term in range(terms - 1, 0, -1):
        series = op.Sub(cast(1 / term, x.dtype), op.Mul(small, series))
    return op.Where(op.Less(small, cast(below, x.dtype)), op.Mul(small, series), op.Log(op.Add(small, one)))


def _softplus(x: Value) -> Value:
    zero = cast(0, x.dtype)
    return op.Add(op.Where(op.Less(x, zero), zero, x), _softplus_excess(x))


@translation(aten.log_sigmoid)
def log_sigmoid(x: Value) -> Value:
    zero = cast(0, x.dtype)
    return op.Sub(op.Where(op.Greater(x, zero), zero, x), _softplus_excess(x))


translation(aten.isnan)(is_nan)


@translation(aten.isinf)
def isinf(x: Value) -> Value:
    return op.Equal(op.Abs(x), cast(math.inf, x.dtype)) if is_float(x) else is_nan(x)


@translation(aten.isfinite)
def isfinite(x: Value) -> Value:
    return op.Less(op.Abs(x), cast(math.inf, x.dtype)) if is_float(x) else op.Equal(x, x)


@translation(aten.sign)
def sign(x: Value) -> Value:
    """0 for NaN."""
    if x.dtype == DataType.BOOL:
        return x
    return op.Where(is_nan(x), cast(0, x.dtype), op.Sign(x)) if is_float(x) else op.Sign(x)


@translation(aten.clamp.default)
def clamp(x: Value, low: Any, high: Any = None) -> Value:
    """Without a bound, ONNX clips to the largest finite number."""
    if is_float(x):
        low, high = -math.inf if low is None else low, math.inf if high is None else high
    return op.Clip(x, *(None if bound is None else cast(bound, x.dtype) for bound in (low, high)))


translation(aten.clamp_min.default)(clamp)
translation(aten.clamp_max.default)(lambda x, high: clamp(x, None, high))


@translation(aten.softplus)
def softplus(x: Value, beta: float, threshold: float) -> Value:
    scaled = _scaled(x, beta)
    scaled.type = x.type
    smooth = op.Div(_softplus(scaled), cast(beta, x.dtype))
    return op.Where(op.Greater(scaled, cast(threshold, x.dtype)), x, smooth)


@translation(aten.where.self, aten.where.Scalar, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(condition: Value, x: Value, y: Value) -> Value:
    condition = cast(condition, DataType.BOOL)
    if x.dtype == DataType.BOOL:
        return op.Or(op.And(condition, x), op.And(op.Not(condition), y))
    return op.Where(condition, x, y)


@translation(aten.masked_fill)
def masked_fill(x: Value, mask: Value, fill: Any) -> Value:
    return where(mask, cast(fill, x.dtype), x)


_ON_NUMBERS: dict[Any, Callable[..., Value]] = {
    operator.add: op.Add,
    operator.sub: op.Sub,
    operator.mul: op.Mul,
    operator.neg: op.Neg,
    operator.abs: op.Abs,
    operator.truediv: op.Div,
    operator.floordiv: floor_divide,
    operator.mod: remainder,
    operator.pow: op.Pow,
    operator.eq: op.Equal,
    operator.ne: lambda x, y: op.Not(op.Equal(x, y)),
    operator.lt: op.Less,
    operator.le: op.LessOrEqual,
    operator.gt: op.Greater,
    operator.ge: op.GreaterOrEqual,
    math.floor: op.Floor,
    math.ceil: op.Ceil,
    math.trunc: op.Identity,  # The cast of the result to an integer truncates.
    round: op.Round,
    torch.sym_int: op.Identity,
    torch.sym_float: op.Identity,
    torch.sym_max: op.Max,
    torch.sym_min: op.Min,
    torch.sym_sqrt: op.Sqrt,
    sym_sqrt: op.Sqrt,  # type: ignore[attr-defined]
    math.sqrt: op.Sqrt,
    torch.sym_not: lambda x: op.Equal(x, cast(0, x.dtype)),
    operator.and_: op.BitwiseAnd,
    operator.or_: op.BitwiseOr,
}


def on_numbers(function: Any, args: list[Any], result: DataType) -> Value:
    """Python's arithmetic on sizes, in int64 or float64 as Python does it."""
    if function is torch.sym_sum:
        first, *others = args[0] if isinstance(args[0], list) else args
        for term in others:
            first = on_numbers(operator.add, [first, term], result)
        return cast(first, result)
    if function is torch.sym_ite:
        return where(args[0], cast(args[1], result), cast(args[2], result))
    if function is round and args[1:] == [None]:
        args = args[:1]
    if function not in _ON_NUMBERS:
        raise Unsupported(f"ONNX has no form of {getattr(function, '__name__', function)} on sizes")
    floats = any(is_float(arg) if isinstance(arg, Value) else isinstance(arg, float) for arg in args)
    rounds = function in (math.floor, math.ceil, round)
    common = DataType.DOUBLE if floats or rounds or result == DataType.DOUBLE else DataType.INT64
    return op.Cast(_ON_NUMBERS[function](*(cast(arg, common) for arg in args)), to=result)
