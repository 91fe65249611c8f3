"""The nodes that compute numbers, such as sizes, rather than tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.shaping import product
from porosx.engines.tensorrt.value import Operand, Value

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
    torch._sym_sqrt: Network.sqrt,  # type: ignore[attr-defined]
}
"""How each target is computed from its arguments, at least one of which is a `Value`."""


def static_number(fake: Any) -> bool | int | float | None:
    """The value of a fake number, if it is the same in every call."""
    if isinstance(fake, bool | int | float):
        return fake
    expression = fake.node.expr
    if expression.free_symbols:
        return None
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(fake)]
    return kind(expression)
