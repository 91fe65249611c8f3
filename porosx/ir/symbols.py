"""Symbolic shapes, and the pruning of the guards that tracing records on them.

PyTorch records a guard whenever code looks at a symbolic size. Most are incidental (which CPU kernel
to use, whether a tensor counts as contiguous), and keeping them would shrink the user's range for nothing.
So each guard is put to the test: it matters if the graph's shapes come out wrong at sizes that break it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from porosx.calls import conditions
from porosx.calls.signature import Range, Signature
from porosx.errors import CaptureError
from porosx.ir.size_arithmetic import MemoisingEnv
from porosx.utils.compat import PythonPrinter, ValueRanges

Point = dict[sympy.Symbol, int]
Points = dict[sympy.Symbol, np.ndarray]
_GRID_LIMIT = 1 << 16


def _chain(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _chain(np.add),
    "Mul": _chain(np.multiply),
    "Max": _chain(np.maximum),
    "Min": _chain(np.minimum),
    "And": _chain(np.logical_and),
    "Or": _chain(np.logical_or),
    "Not": np.logical_not,
    "Abs": np.abs,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "LessThan": np.less_equal,
    "StrictLessThan": np.less,
    "GreaterThan": np.greater_equal,
    "StrictGreaterThan": np.greater,
    "TruncToInt": np.trunc,
    "ToFloat": np.positive,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), np.power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), np.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), np.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), np.divide),
    **dict.fromkeys(("FloorToInt", "floor"), np.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), np.ceil),
}


def evaluate(expr: sympy.Basic, points: Mapping[sympy.Symbol, Any]) -> Any:
    """The value of `expr` at many points at once."""
    if expr.is_Symbol:
        return np.asarray(points[expr], dtype=np.float64)
    if not expr.free_symbols:
        return float(expr) if expr.is_number else bool(expr)
    if function := _FUNCTIONS.get(type(expr).__name__):
        with np.errstate(all="ignore"):
            return function(*(evaluate(arg, points) for arg in expr.args))
    symbols = list(expr.free_symbols)

    def at(*sizes: int) -> Any:
        return evaluate(expr.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))), {})

    return np.vectorize(at)(*(points[symbol] for symbol in symbols))


class SymbolicSizes:
    """The symbols of one trace, with the range that each must serve."""

    def __init__(self, environment: type[ShapeEnv] = MemoisingEnv) -> None:
        self.env = environment(duck_shape=False, specialize_zero_one=False)
        self.ranges: dict[sympy.Symbol, Range] = {}
        self.hints: Point = {}
        self._named: dict[str, sympy.Symbol] = {}
        self._required: list[sympy.Basic] = []
        self._suspected: list[sympy.Basic] = []

    def new(self, name: str, span: Range, hint: int) -> torch.SymInt:
        """A symbol that behaves as `hint` wherever code insists on a value."""
        from torch._dynamo.source import ConstantSource  # Slow to import.

        source = ConstantSource(name)
        symbol = self.env.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True
        )
        # With no slack, an incidental `size != 1` would leave one size of 1..2, and fix the symbol to it.
        self.env.var_to_range[symbol] = ValueRanges(span.min - (span.min > 1), span.max + 1)
        self.ranges[symbol], self.hints[symbol], self._named[name] = span, hint, symbol
        return self.env.create_symintnode(symbol, hint=hint, source=source)  # type: ignore[return-value]

    def decide(self, condition: bool | torch.SymBool) -> bool | None:
        """The value that `condition` has over the whole range, or None if it has both."""
        if isinstance(condition, bool):
            return condition
        expr = condition.node.expr
        if not expr.free_symbols <= self.ranges.keys():
            return None
        points, complete = self._points(expr.free_symbols)
        values = np.asarray(evaluate(expr, points), dtype=bool)
        if values.any() != values.all():
            return None
        if not complete:
            self._required.append(expr if values.all() else sympy.Not(expr))
        return bool(values.all())

    def require(self, condition: bool | torch.SymBool) -> None:
        """Make the trace valid only where `condition` holds, as it does for the traced sizes."""
        if self.decide(condition) is not True:
            if not condition:  # Looking at it is what ties two symbols together.
                raise CaptureError(f"the model requires {condition}, which the example's sizes break")
            self._required.append(condition.node.expr)  # type: ignore[union-attr]

    def suspect(self, condition: bool | torch.SymBool) -> None:
        """Put to the test something that PyTorch assumes without recording a guard."""
        if not isinstance(condition, bool):
            self._suspected.append(condition.node.expr)

    def span(self, size: int | torch.SymInt) -> Range:
        """The least, traced and greatest value of a size."""
        if isinstance(size, int):
            return Range(size, size, size)
        expr = size.node.expr
        values = np.nan_to_num(evaluate(expr, self._points(expr.free_symbols)[0]), posinf=0, neginf=0)
        return Range(int(np.min(values)), int(evaluate(expr, self.hints)), int(np.max(values)))

    def specialize(self, signature: Signature, is_right_at: Callable[[Point], bool]) -> Signature:
        """`signature`, narrowed to the sizes that the traced graph is right for."""
        dimensions, equations = self._merge_symbols()
        free = {self._named[name]: name for name in dimensions.values() if isinstance(name, str)}
        required = self._undecided(self._required)
        assumed = [*(guard.expr for guard in self.env.guards), *self._suspected]
        guards = [guard for guard in self._undecided(assumed) if guard not in required]
        kept = [*required, *self._necessary_guards(guards, required, list(free), is_right_at)]
        self._forget_guards()
        kept = [guard for guard in kept if not self._becomes_range(guard)]
        names = {symbol: sympy.Symbol(name, integer=True) for symbol, name in free.items()}
        written = [as_formula(guard.xreplace(names)) for guard in kept]
        written += [f"{name} == {as_formula(expr.xreplace(names))}" for name, expr in equations.items()]
        tensors = tuple(
            dataclasses.replace(spec, shape=tuple(dimensions.get(d, d) for d in spec.shape))  # type: ignore[arg-type]
            for spec in signature.tensors
        )
        symbols = {name: self.ranges[symbol] for symbol, name in free.items()}
        inherited = [_renamed(condition, dimensions) for condition in signature.conditions]
        found = Signature(signature.structure, tensors, symbols, tuple(dict.fromkeys(inherited + written)))
        return found.replace(untyped_numbers=signature.untyped_numbers)

    def _merge_symbols(self) -> tuple[dict[str, int | str], dict[str, sympy.Basic]]:
        """What each named dimension has become, and those that are now a formula of the others."""
        names = {symbol: name for name, symbol in self._named.items()}
        dimensions: dict[str, int | str] = {}
        equations = {}
        for name, symbol in self._named.items():
            expr = self.env.replace(symbol)
            if expr.is_number:
                dimensions[name] = int(expr)
            elif expr in names:
                dimensions[name] = names[expr]
                self._narrow(expr, self.ranges[symbol].min, self.ranges[symbol].max)
            else:
                dimensions[name], equations[name] = name, expr
        return dimensions, equations

    def _narrow(self, symbol: sympy.Symbol, low: int, high: int) -> None:
        old = self.ranges[symbol]
        low, high = max(low, old.min), min(high, old.max)
        self.ranges[symbol] = Range(low, old.opt if low <= old.opt <= high else self.hints[symbol], high)

    def _undecided(self, guards: Iterable[sympy.Basic]) -> list[sympy.Basic]:
        replaced = dict.fromkeys(self.env.replace(guard) for guard in guards)
        return [
            guard for guard in replaced if guard.free_symbols and guard.free_symbols <= self.ranges.keys()
        ]

    def _necessary_guards(
        self,
        guards: list[sympy.Basic],
        required: list[sympy.Basic],
        symbols: list[sympy.Symbol],
        is_right_at: Callable[[Point], bool],
    ) -> list[sympy.Basic]:
        if not guards:
            return []
        points, _ = self._points(symbols)
        holds = {guard: np.asarray(evaluate(guard, points), dtype=bool) for guard in [*guards, *required]}
        inside = np.ones(len(points[symbols[0]]), dtype=bool)
        for guard in required:
            inside &= holds[guard]
        volume = np.log1p([points[symbol] for symbol in symbols]).sum(axis=0)
        right = functools.cache(lambda index: is_right_at({s: int(points[s][index]) for s in symbols}))
        kept: list[sympy.Basic] = []
        pending = list(guards)
        while True:
            # The extremes of where each guard fails. Points are shared, so there are few to try.
            failing = [np.flatnonzero(inside & ~holds[guard]) for guard in pending]
            ends = [at[pick(volume[at])] for at in failing if at.size for pick in (np.argmin, np.argmax)]
            wrong = next((index for index in ends if not right(index)), None)
            if wrong is None:
                return kept
            # Several guards may fail at the wrong point. Blame the narrowest that is wrong on its own.
            suspects = sorted(
                (g for g in pending if not holds[g][wrong]), key=lambda g: -holds[g][inside].sum()
            )
            others = sum((~holds[guard]).astype(int) for guard in pending)
            alone = {g: np.argmin(np.where(inside & ~holds[g], others, np.inf)) for g in suspects}
            culprit = next((guard for guard in suspects if not right(alone[guard])), suspects[0])
            kept.append(culprit)
            pending.remove(culprit)
            inside &= holds[culprit]

    def _becomes_range(self, guard: sympy.Basic) -> bool:
        """Fold a guard that only cuts off the ends of one symbol's range into that range."""
        points, complete = self._points(guard.free_symbols)
        if len(points) != 1 or not complete:
            return False
        ((symbol, sizes),) = points.items()
        allowed = sizes[np.asarray(evaluate(guard, points), dtype=bool)]
        self._narrow(symbol, int(allowed[0]), int(allowed[-1]))
        return len(allowed) == allowed[-1] - allowed[0] + 1

    def _forget_guards(self) -> None:
        """Keep later stages from simplifying sizes with assumptions that were dropped."""
        for symbol, span in self.ranges.items():
            if symbol not in self.env.replacements:
                self.env.var_to_range[symbol] = ValueRanges(span.min, span.max)
        self.env.guards.clear()
        self.env.axioms.clear()
        self.env.divisible.clear()
        self.env._update_version_counter()

    def _points(self, symbols: Iterable[sympy.Symbol]) -> tuple[Points, bool]:
        return sample_points({symbol: self.ranges[symbol] for symbol in symbols}, self.hints)


def sample_points(ranges: Mapping[sympy.Symbol, Range], hints: Point | None = None) -> tuple[Points, bool]:
    """Every combination of sizes and True, or where those are too many, a fixed sample and False."""
    ordered = sorted(ranges, key=str)
    spans = [ranges[symbol] for symbol in ordered]
    if math.prod(span.max - span.min + 1 for span in spans) <= _GRID_LIMIT:
        grid = np.meshgrid(*(np.arange(span.min, span.max + 1) for span in spans), indexing="ij")
        return {symbol: axis.ravel() for symbol, axis in zip(ordered, grid, strict=True)}, True
    random = np.random.default_rng(0)
    marks = [
        (span.min, hints[symbol] if hints else span.opt, span.max)
        for symbol, span in zip(ordered, spans, strict=True)
    ]
    corners = np.array(list(itertools.islice(itertools.product(*marks), 4096))).T
    points = {}
    for symbol, span, mark, corner in zip(ordered, spans, marks, corners, strict=True):
        anywhere = random.integers(span.min, span.max + 1, 8192)
        mixed = np.where(random.random(8192) < 0.5, anywhere, random.choice(mark, 8192))
        points[symbol] = np.concatenate([corner, [span.max], mixed])
    return points, False


def _renamed(condition: str, dimensions: Mapping[str, int | str]) -> str:
    """`condition` with its symbols renamed or fixed."""
    return re.sub(r"\w+", lambda word: str(dimensions.get(word[0], word[0])), condition)


def _without_minus(relation: sympy.Rel) -> sympy.Basic:
    """`d0 - d1 <= 0` as `d0 <= d1`."""
    terms = sympy.Add.make_args(relation.lhs - relation.rhs)
    if not all(term.is_integer for term in terms):  # Floats would round differently.
        return relation
    left = sympy.Add(*(term for term in terms if not term.could_extract_minus_sign()))
    right = sympy.Add(*(-term for term in terms if term.could_extract_minus_sign()))
    return relation.func(left, right, evaluate=False)


def as_formula(expr: sympy.Basic) -> str:
    text = PythonPrinter().doprint(expr.replace(lambda part: part.is_Relational, _without_minus))
    text = re.sub(r"torch\.(?:sym_|_sym_(?=sqrt))", "", text).replace("math.sqrt", "sqrt")
    text = text.replace("sqrt", "math.sqrt")
    try:
        conditions.holds(text, {str(symbol): 2 for symbol in expr.free_symbols})
    except (ValueError, SyntaxError) as error:
        raise CaptureError(
            f"the model holds only for sizes where {text}, which cannot be checked; compile for fixed shapes"
        ) from error
    return text
