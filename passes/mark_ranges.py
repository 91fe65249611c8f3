"""Give every tensor with symbolic sizes the range of its shape, from the ranges of the inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import sympy
import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import Range, ShapeRange
from porosx.passes.editing import names, new_symbols
from porosx.passes.manager import PassContext
from porosx.utils.compat import ValueRanges, bound_sympy

MAX_ENUMERATED = 4096
"""A size that is not monotone in a symbol is tried at each of its values, if they are this few."""
UNBOUNDED = 1 << 31

# These find at most one result for each element of their arguments.
_SELECTIONS = names("""nonzero nonzero_numpy argwhere where masked_select index unique_consecutive unique_dim
    _unique _unique2""") | {"torchvision::nms"}

Symbols = dict[sympy.Symbol, Range]


def mark_ranges(graph: fx.GraphModule, context: PassContext) -> None:
    symbols = input_symbols(graph)
    span = functools.cache(lambda expression: span_of(expression, symbols))
    for node in graph.graph.nodes:
        if node.op == "call_function":
            for symbol in new_symbols(node) - symbols.keys():
                if (found := _data_dependent(graph, node, symbol)) is not None:
                    symbols[symbol] = found
        tensor = node.meta.get("val")
        if node.op == "call_function" and isinstance(tensor, torch.Tensor) and not ir.is_static(tensor):
            node.meta["range"] = _shape_range(tensor, span)
    graph.meta["symbols"] = symbols


def _shape_range(tensor: torch.Tensor, span: Callable[[sympy.Expr], Range | None]) -> ShapeRange | None:
    spans = [Range(n, n, n) if isinstance(n, int) else span(n.node.expr) for n in tensor.shape]
    bounded = [one for one in spans if one is not None]
    return ShapeRange(*zip(*bounded, strict=True)) if len(bounded) == len(spans) else None


def input_symbols(graph: fx.GraphModule) -> Symbols:
    symbols: Symbols = {}
    for node in ir.placeholders(graph):
        if node.meta.get("range") is None:
            continue
        for size, *ends in zip(node.meta["val"].shape, *node.meta["range"], strict=True):
            if isinstance(size, int) or len(size.node.expr.free_symbols) != 1:
                continue
            # A size that must be a multiple of 32 is traced as `32 * symbol`.
            (symbol,) = size.node.expr.free_symbols
            offset, step = size.node.expr.subs(symbol, 0), size.node.expr.coeff(symbol)
            if not step.is_positive or size.node.expr != step * symbol + offset:
                continue
            low, best, high = ((end - offset) / step for end in ends)
            known = symbols.get(symbol, Range(0, math.floor(best), math.floor(high)))
            low, high = max(math.ceil(low), known.min), min(math.floor(high), known.max)
            symbols[symbol] = Range(low, min(max(known.opt, low), high), high)
    return symbols


def _data_dependent(graph: fx.GraphModule, node: fx.Node, symbol: sympy.Symbol) -> Range | None:
    environment = ir.fake_mode(graph).shape_env
    bounds = environment.var_to_range.get(symbol) if environment else None
    if bounds is None or not symbol.is_integer:
        return None
    low, high = float(bounds.lower), float(bounds.upper)
    if ir.op_name(node) in _SELECTIONS:
        shapes = [
            ir.shape_range(used)
            for used in node.all_input_nodes
            if isinstance(used.meta["val"], torch.Tensor)
        ]
        if all(shapes):
            high = min(high, max(math.prod(shape.max) for shape in shapes if shape))
    if low <= -UNBOUNDED or high >= UNBOUNDED:
        return None
    return Range(int(low), int(low + high + 1) // 2, int(high))


def span_of(size: sympy.Expr, symbols: Symbols) -> Range | None:
    """The least, tuned and greatest value of a size. The ends are never too tight."""
    if not size.free_symbols <= symbols.keys():
        return None
    bounds = _bounds(size, symbols)
    low, high = max(float(bounds.lower), 0), float(bounds.upper)
    if high == math.inf:
        return None
    best = _value(size, {symbol: symbols[symbol].opt for symbol in size.free_symbols})
    return Range(int(low), int(low if best is None else min(max(best, low), high)), int(high))


def _value(size: sympy.Expr, point: dict[sympy.Symbol, int]) -> int | None:
    try:
        result = size.xreplace({symbol: sympy.Integer(number) for symbol, number in point.items()})
    except (ZeroDivisionError, AssertionError):  # torch's Mod asserts that its arguments are not negative
        return None
    return int(result) if result.is_Integer else None


def _bounds(size: sympy.Expr, symbols: Symbols) -> ValueRanges:
    """Interval arithmetic, tightened where a symbol that occurs twice makes it loose."""
    free = list(size.free_symbols)
    ranges = {symbol: ValueRanges(symbols[symbol].min, symbols[symbol].max) for symbol in free}
    bounds = bound_sympy(size, ranges)
    corners = {_value(size, {symbol: symbols[symbol][end] for symbol in free}) for end in (0, 2)}
    if not size.is_integer or corners == {bounds.lower, bounds.upper}:
        return bounds
    if len(free) == 1:
        numbers = range(symbols[free[0]].min, symbols[free[0]].max + 1)
        values = [_value(size, {free[0]: n}) for n in numbers] if len(numbers) <= MAX_ENUMERATED else []
        found = [value for value in values if value is not None]
        return ValueRanges(min(found), max(found)) if found else bounds
    # Sizes are kept expanded: (h - 2) * (w - 2) arrives as h*w - 2*h - 2*w + 4.
    factored = sympy.factor(size)
    parts = {
        part: sympy.Dummy(integer=True) for part in factored.args if part.free_symbols and part.is_integer
    }
    ranges |= {name: _bounds(part, symbols) for part, name in parts.items()}
    return bounds & bound_sympy(factored.xreplace(parts), ranges)
