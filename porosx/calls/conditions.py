"""Conditions on sizes, such as `d1 % 32 == 0`: Python expressions that are evaluated without `eval`."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "int": int,
    "float": float,
    "round": round,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "math.sqrt": math.sqrt,
}


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Whether `condition` is true of `sizes`. Raises ValueError for anything outside the language."""
    try:
        return bool(_evaluate(_parse(condition), sizes))
    except ZeroDivisionError:
        return False


@functools.lru_cache(maxsize=1024)
def _parse(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _evaluate(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.Name(id=name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand, sizes))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(a, sizes), _evaluate(b, sizes))
        case ast.BoolOp(op=op, values=values):
            return (all if isinstance(op, ast.And) else any)(_evaluate(value, sizes) for value in values)
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _evaluate(body if _evaluate(test, sizes) else orelse, sizes)
        case ast.Call(func=function, args=args, keywords=[]) if ast.unparse(function) in FUNCTIONS:
            return FUNCTIONS[ast.unparse(function)](*(_evaluate(arg, sizes) for arg in args))
    raise ValueError(f"{ast.unparse(node)!r} is not part of a size condition")
