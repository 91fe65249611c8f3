"""Conditions on sizes, such as `d1 % 32 == 0`: Python expressions of arithmetic and nothing else."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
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
_SYNTAX = (ast.Name, ast.Load, ast.UnaryOp, ast.BinOp, ast.Compare, ast.BoolOp, ast.And, ast.Or, ast.IfExp)
_GLOBALS = {name: one for name, one in FUNCTIONS.items() if "." not in name} | {
    "math": math,
    "__builtins__": {},
}


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Whether `condition` is true of `sizes`. Raises ValueError for anything outside the language."""
    try:
        return bool(_evaluate(_parse(condition), sizes))
    except ZeroDivisionError:
        return False


def names(formula: str) -> set[str]:
    """The sizes that a formula uses."""
    return {node.id for node in ast.walk(_parse(formula)) if isinstance(node, ast.Name)} - _GLOBALS.keys()


def compiled(formulas: Sequence[str], sizes: Sequence[str]) -> Callable[..., tuple[Any, ...]]:
    """The formulas as one fast function of the sizes. Raises ValueError for anything outside the language."""
    for node in (node for formula in formulas for node in ast.walk(_parse(formula))):
        if isinstance(node, ast.Attribute | ast.Call):
            known = ast.unparse(node.func if isinstance(node, ast.Call) else node) in FUNCTIONS
        else:
            is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
            known = is_number or type(node) in (*_OPERATORS, *_SYNTAX)
        if not known:
            raise ValueError(f"{ast.unparse(node)!r} is not part of a formula of sizes")
    if not all(map(str.isidentifier, sizes)) or not set().union(*map(names, formulas)) <= set(sizes):
        raise ValueError(f"the formulas are not those of {list(sizes)}")
    body = "".join(f"({ast.unparse(_parse(formula))}), " for formula in formulas)
    return eval(f"lambda {', '.join(sizes)}: ({body})", dict(_GLOBALS))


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
