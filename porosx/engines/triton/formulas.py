"""Find the runs of ops that the formula kernel can take, and write each as its terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.formula import Term
from porosx.engines.triton.kernels.reductions import MAX_NORMALISED
from porosx.engines.triton.patterns import HALVES, activation, fake, is_cast, is_float
from porosx.passes.editing import source

_MAX_OPS, _MAX_TENSORS = 32, 8


class _Op(NamedTuple):
    """Each argument is a node, a number or another op."""

    name: str
    a: Any
    b: Any = None


def _scaled(value: Any, factor: Any) -> Any:
    return value if factor == 1 else _Op("mul", value, factor)


def _clamp(x: fx.Node, low: Any = None, high: Any = None) -> Any:
    raised = x if low is None else _Op("maximum", x, low)
    return raised if high is None else _Op("minimum", raised, high)


def _power(x: Any, exponent: Any) -> _Op | None:
    square = _Op("mul", x, x)
    known = {
        2: square,
        3: _Op("mul", square, x),
        0.5: _Op("sqrt", x),
        -0.5: _Op("rsqrt", x),
        -1: _Op("div", 1, x),
    }
    return known.get(exponent)


def _sum(x: fx.Node, axes: Any = None, keep: bool = False, dtype: Any = None) -> _Op | None:
    shape = fake(x).shape
    last = shape and keep and [axis % len(shape) for axis in axes or ()] == [len(shape) - 1]
    return _Op("sum", x) if last and shape[-1] <= MAX_NORMALISED else None


def _mean(x: fx.Node, *others: Any) -> _Op | None:
    return (total := _sum(x, *others)) and _Op("div", total, fake(x).shape[-1])


_AS_THEY_ARE = ("mul", "maximum", "minimum", "leaky_relu", "abs", "exp", "sqrt", "rsqrt", "erf")
# Each takes the op's arguments in the order of its schema.
_RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_Op, name) for name in _AS_THEY_ARE},
    "add": lambda a, b, alpha: _Op("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha: _Op("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha: _Op("sub", b, _scaled(a, alpha)),
    "div": lambda a, b, rounding=None: None if rounding else _Op("div", a, b),
    "addcmul": lambda x, a, b, factor: _Op("add", x, _scaled(_Op("mul", a, b), factor)),
    "neg": lambda x: _Op("mul", x, -1),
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


def _op_of(node: fx.Node) -> _Op | None:
    if not isinstance(node.target, ir.OpOverload) or not all(map(is_float, (node, *node.all_input_nodes))):
        return None
    if is_cast(node):
        dtype = fake(node).dtype
        return _Op(str(dtype).removeprefix("torch.") if dtype in HALVES else "", source(node))
    if name := activation(node):
        # The quicker forms of these are good only to the last digit of a 16-bit type.
        rough = name in ("silu", "gelu", "gelu_tanh") and fake(node).dtype == torch.float32
        return None if rough else _Op(name, source(node))
    rule = _RULES.get(ir.op_name(node).removeprefix("aten::"))
    op = rule and rule(*ir.arguments(node).values())
    return op if isinstance(op, _Op) else None


def _is_sum(node: fx.Node) -> bool:
    return ir.op_name(node) in ("aten::sum", "aten::mean")


def run_ending_at(last: fx.Node) -> list[fx.Node]:
    """The ops that only `last` needs and that one kernel can compute with it, in order."""
    if _op_of(last) is None or _is_sum(last):
        return []
    run, tensors = [last], set(last.all_input_nodes)
    while len(run) < _MAX_OPS:
        ready = (one for one in tensors if all(user in run for user in one.users) and _op_of(one))
        fitting = (one for one in ready if not _is_sum(one) or fake(source(one)).shape == fake(last).shape)
        few = (one for one in fitting if len(tensors.union(one.all_input_nodes)) <= _MAX_TENSORS + 1)
        if (node := max(few, default=None)) is None:
            break
        run.append(node)
        tensors = tensors.union(node.all_input_nodes) - {node}
    return sorted(run)


def write(run: list[fx.Node]) -> tuple[list[fx.Node], tuple[Term, ...], tuple[float, ...]]:
    """The tensors that a run reads, its terms, and its numbers."""
    tensors = list(dict.fromkeys(used for node in run for used in node.all_input_nodes if used not in run))
    numbers: list[float] = []
    terms: list[tuple[str, Any, Any]] = []
    places: dict[fx.Node, tuple[int, int]] = {node: (0, index) for index, node in enumerate(tensors)}

    def place(value: Any) -> tuple[int, int]:
        """Whether it is a tensor, a number or a term, and which."""
        if isinstance(value, fx.Node):
            return places[value]
        if isinstance(value, _Op):
            first = place(value.a)
            terms.append((value.name, first, first if value.b is None else place(value.b)))
            return 2, len(terms) - 1
        numbers.append(float(value))
        return 1, len(numbers) - 1

    for node in run:
        places[node] = place(_op_of(node))
    starts = (0, len(tensors), len(tensors) + len(numbers))
    flat = tuple((name, starts[a[0]] + a[1], starts[b[0]] + b[1]) for name, a, b in terms)
    return tensors, flat, tuple(numbers)
