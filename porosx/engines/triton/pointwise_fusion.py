"""Pointwise fusion: group the ops that one pointwise kernel can take, and flatten them to instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.pointwise import Instruction
from porosx.engines.triton.kernels.reductions import MAX_ROW_LENGTH
from porosx.engines.triton.patterns import HALVES, activation, fake, is_cast, is_float
from porosx.passes.editing import source

_MAX_OPS, _MAX_TENSORS = 32, 8


class _Expr(NamedTuple):
    """Each argument is a node, a number or another expression."""

    name: str
    a: Any
    b: Any = None


def _scaled(value: Any, factor: Any) -> Any:
    return value if factor == 1 else _Expr("mul", value, factor)


def _clamp(x: fx.Node, low: Any = None, high: Any = None) -> Any:
    raised = x if low is None else _Expr("maximum", x, low)
    return raised if high is None else _Expr("minimum", raised, high)


def _power(x: Any, exponent: Any) -> _Expr | None:
    square = _Expr("mul", x, x)
    known = {
        2: square,
        3: _Expr("mul", square, x),
        0.5: _Expr("sqrt", x),
        -0.5: _Expr("rsqrt", x),
        -1: _Expr("div", 1, x),
    }
    return known.get(exponent)


def _sum(x: fx.Node, axes: Any = None, keep: bool = False, dtype: Any = None) -> _Expr | None:
    shape = fake(x).shape
    last = shape and keep and [axis % len(shape) for axis in axes or ()] == [len(shape) - 1]
    return _Expr("sum", x) if last and shape[-1] <= MAX_ROW_LENGTH else None


def _mean(x: fx.Node, *others: Any) -> _Expr | None:
    return (total := _sum(x, *others)) and _Expr("div", total, fake(x).shape[-1])


_PRIMITIVES = ("mul", "maximum", "minimum", "leaky_relu", "abs", "exp", "sqrt", "rsqrt", "erf")
# Each takes the op's arguments in the order of its schema.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_Expr, name) for name in _PRIMITIVES},
    "add": lambda a, b, alpha: _Expr("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha: _Expr("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha: _Expr("sub", b, _scaled(a, alpha)),
    "div": lambda a, b, rounding=None: None if rounding else _Expr("div", a, b),
    "addcmul": lambda x, a, b, factor: _Expr("add", x, _scaled(_Expr("mul", a, b), factor)),
    "neg": lambda x: _Expr("mul", x, -1),
    "reciprocal": lambda x: _power(x, -1),
    "square": lambda x: _power(x, 2),
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _clamp,
    "sum": _sum,
    "mean": _mean,
}


def _expr_of(node: fx.Node) -> _Expr | None:
    if not isinstance(node.target, ir.OpOverload) or not all(map(is_float, (node, *node.all_input_nodes))):
        return None
    if is_cast(node):
        dtype = fake(node).dtype
        return _Expr(str(dtype).removeprefix("torch.") if dtype in HALVES else "", source(node))
    if name := activation(node):
        # The fast approximations of these are good only to the last digit of a 16-bit type.
        rough = name in ("silu", "gelu", "gelu_tanh") and fake(node).dtype == torch.float32
        return None if rough else _Expr(name, source(node))
    rule = _RULES.get(ir.op_name(node).removeprefix("aten::"))
    op = rule and rule(*ir.arguments(node).values())
    return op if isinstance(op, _Expr) else None


def _is_sum(node: fx.Node) -> bool:
    return ir.op_name(node) in ("aten::sum", "aten::mean")


def group_ending_at(last: fx.Node) -> list[fx.Node]:
    """The fusion group of `last`: the ops that only it needs and that fit in its kernel, in order."""
    if _expr_of(last) is None or _is_sum(last):
        return []
    group, tensors = [last], set(last.all_input_nodes)
    while len(group) < _MAX_OPS:
        ready = (one for one in tensors if all(user in group for user in one.users) and _expr_of(one))
        fitting = (one for one in ready if not _is_sum(one) or fake(source(one)).shape == fake(last).shape)
        few = (one for one in fitting if len(tensors.union(one.all_input_nodes)) <= _MAX_TENSORS + 1)
        if (node := max(few, default=None)) is None:
            break
        group.append(node)
        tensors = tensors.union(node.all_input_nodes) - {node}
    return sorted(group)


def to_instructions(group: list[fx.Node]) -> tuple[list[fx.Node], tuple[Instruction, ...], tuple[float, ...]]:
    """The tensors that a group reads, its instructions, and its scalar constants."""
    tensors = list(dict.fromkeys(one for node in group for one in node.all_input_nodes if one not in group))
    numbers: list[float] = []
    instructions: list[tuple[str, Any, Any]] = []
    places: dict[fx.Node, tuple[int, int]] = {node: (0, index) for index, node in enumerate(tensors)}

    def place(value: Any) -> tuple[int, int]:
        """Whether it is a tensor, a number or an instruction, and its index."""
        if isinstance(value, fx.Node):
            return places[value]
        if isinstance(value, _Expr):
            first = place(value.a)
            instructions.append((value.name, first, first if value.b is None else place(value.b)))
            return 2, len(instructions) - 1
        numbers.append(float(value))
        return 1, len(numbers) - 1

    for node in group:
        places[node] = place(_expr_of(node))
    starts = (0, len(tensors), len(tensors) + len(numbers))
    flat = tuple((name, starts[a[0]] + a[1], starts[b[0]] + b[1]) for name, a, b in instructions)
    return tensors, flat, tuple(numbers)
