"""The range of sizes to compile a Dynamo graph for: its symbols, their limits, and room to grow."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import fx

from porosx import ir
from porosx.calls.inputs import generate
from porosx.calls.inputs.domain_check import DomainCheck, Trust
from porosx.frontends.backend.graphs import Place, Role
from porosx.ir.symbols import Point, evaluate

# Compiling runs the top of a range, and an engine reserves memory for it. So a range leaves room for the
# graph's largest tensor to grow by this factor, or to this many elements, and likewise for each size.
_GROWTH = 8
_SMALL_TENSOR = 1 << 22
_SMALL_SIZE = 512
# A declared maximum that needs more elements than this is only a limit.
_HUGE_TENSOR = 1 << 30

Example = tuple[torch.Tensor, ...]


class GraphSizes:
    """To be made while Dynamo compiles: it drops what it knows of the sizes afterwards."""

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], roles: Sequence[Role]) -> None:
        fakes = [node.meta.get("example_value") for node in ir.placeholders(graph)]
        self._shapes = {i: _shape(fake) for i, fake in enumerate(fakes) if isinstance(fake, torch.Tensor)}
        numbers = {i: fake.node.expr for i, fake in enumerate(fakes) if isinstance(fake, torch.SymInt)}
        weights = (shape for index, shape in self._shapes.items() if roles[index] is Role.WEIGHT)
        fixed = {symbol for shape in weights for size in shape for symbol in size.free_symbols}
        sizes: dict[sympy.Expr, Place] = {}
        self._declared: Point = {}
        for index, shape in self._shapes.items():
            marks = {mark.dim: mark.max for mark in getattr(examples[index], "_dynamo_dynamic_range", ())}
            for axis, size in enumerate(shape):
                if roles[index] is Role.INPUT and size.free_symbols and size.free_symbols.isdisjoint(fixed):
                    sizes.setdefault(size, Place(index, axis))
                    if marks.get(axis) is not None:
                        self._declared[size] = marks[axis]
        self.places = {size: place for size, place in sizes.items() if size.is_Symbol}
        """Where each symbol that may have a range is a size of an input."""
        self.ties = {index: sizes[number] for index, number in numbers.items() if number in sizes}
        """The integer arguments that are a size of an input."""
        self.of_weights = {index for index, number in numbers.items() if number.free_symbols & fixed}
        """Those that are a size of a weight."""
        self._limits: dict[sympy.Symbol, tuple[int, float]] = {}
        self._guards: list[sympy.Basic] = []
        for symbol, (index, axis) in self.places.items():
            env = fakes[index].shape[axis].node.shape_env  # type: ignore[union-attr]
            span = env.var_to_range[symbol]
            high = int(span.upper) if span.upper.is_Integer else math.inf
            self._limits[symbol] = max(int(span.lower), 1) if span.lower.is_Integer else 1, high
        if self.places:
            self._guards = self._known([env.replace(guard.expr) for guard in env.guards])
        self._volumes = [
            *self._known([one for node in graph.graph.nodes for one in _volumes(node)]),
            *self.places,
        ]
        self._least: Point = {}
        self._most: Point = {}

    def _known(self, formulas: Sequence[sympy.Basic]) -> list[sympy.Basic]:
        return [one for one in set(formulas) if one.free_symbols and one.free_symbols <= self.places.keys()]

    def note(self, args: Sequence[Any]) -> Point:
        """The sizes of a call. Those that have varied get the room to grow."""
        point = {symbol: args[index].shape[axis] for symbol, (index, axis) in self.places.items()}
        self._least = {s: min(size, self._least.get(s, size)) for s, size in point.items()}
        self._most = {s: max(size, self._most.get(s, size)) for s, size in point.items()}
        return point

    def seen_of(self, point: Point) -> Point:
        """The nearest point whose sizes are between those that calls have had."""
        return {symbol: min(max(n, self._least[symbol]), self._most[symbol]) for symbol, n in point.items()}

    def ends(self, point: Point, old: Sequence[Point], runs: Callable[[Point], bool]) -> tuple[Point, Point]:
        """The bottom and the top of a range around `point`, to replace one that reached the `old` points."""
        bottom = {symbol: min(self._limits[symbol][0], size) for symbol, size in point.items()}
        return self._furthest(point, bottom, runs), self._furthest(point, self._top(point, old), runs)

    def _top(self, point: Point, old: Sequence[Point]) -> Point:
        reached = {symbol: max((one[symbol] for one in old), default=0) for symbol in point}
        declared = self._declared if self._volume(point | self._declared) <= _HUGE_TENSOR else {}
        growing = [s for s, size in point.items() if size > reached[s] and s not in declared]
        top = {}
        for symbol, size in point.items():
            if symbol in growing:
                top[symbol] = 1 << size.bit_length()
            elif self._least[symbol] == self._most[symbol]:  # Its room is better spent on another.
                top[symbol] = min(1 << (size - 1).bit_length(), reached[symbol])
            else:
                top[symbol] = reached[symbol]
            top[symbol] = max(size, int(min(declared.get(symbol, top[symbol]), self._limits[symbol][1])))
        top = self._trimmed(top, [s for s in point if s not in growing and s not in declared])
        budget = max(_GROWTH * self._volume(point), _SMALL_TENSOR)
        while growing:
            symbol = min(growing, key=top.__getitem__)
            doubled = int(min(2 * top[symbol], self._limits[symbol][1]))
            is_near = top[symbol] < doubled <= max(_GROWTH * point[symbol], _SMALL_SIZE)
            if is_near and self._volume(top | {symbol: doubled}) <= budget:
                top[symbol] = doubled
            else:
                growing.remove(symbol)
        return top

    def _trimmed(self, top: Point, symbols: Sequence[sympy.Symbol]) -> Point:
        """Room that no call has used was cheap while the other sizes were small. It may be so no longer."""
        budget = max(_GROWTH * self._volume(self._most), _SMALL_TENSOR)
        while self._volume(top) > budget and (spare := [s for s in symbols if top[s] // 2 >= self._most[s]]):
            symbol = max(spare, key=lambda one: top[one] / self._most[one])
            top = top | {symbol: top[symbol] // 2}
        return top

    def _volume(self, point: Point) -> float:
        return max(float(evaluate(volume, point)) for volume in self._volumes)

    def _furthest(self, point: Point, target: Point, runs: Callable[[Point], bool]) -> Point:
        """As near to `target` as Dynamo's guards allow, and the model: a table's length is no guard."""
        if self._allowed(target).all() and runs(target):
            return target
        for symbol, end in target.items():
            step = 1 if end > point[symbol] else -1
            sizes = np.arange(point[symbol], end, step) + step
            allowed = np.broadcast_to(self._allowed({**point, symbol: sizes}), sizes.shape)
            steps = [point | {symbol: int(size)} for size in sizes[allowed]]
            if steps and runs(steps[-1]):
                point = steps[-1]
            elif count := bisect.bisect_left(steps[:-1], True, key=lambda one: not runs(one)):
                point = steps[count - 1]
        return point

    def _allowed(self, points: Mapping[sympy.Symbol, Any]) -> np.ndarray:
        holds = (evaluate(guard, points) for guard in self._guards)
        return np.asarray(functools.reduce(np.logical_and, holds, True))

    def shaped(self, tensors: Mapping[int, torch.Tensor], point: Point) -> Example:
        """Tensors without values, in the shapes that these arguments have at `point`."""

        def shape(index: int) -> list[int]:
            sizes = zip(self._shapes[index], tensors[index].shape, strict=True)
            return [
                int(evaluate(size, point)) if size.free_symbols <= point.keys() else n for size, n in sizes
            ]

        return tuple(tensor.new_empty(()).expand(shape(index)) for index, tensor in tensors.items())


def _volumes(node: fx.Node) -> Iterator[sympy.Expr]:
    """How many elements a node's result has, and the scores that attention may make on the way."""
    if isinstance(fake := node.meta.get("example_value"), torch.Tensor) and (shape := _shape(fake)):
        yield sympy.Mul(*shape)
        if node.target is torch.nn.functional.scaled_dot_product_attention and len(node.all_input_nodes) > 1:
            yield sympy.Mul(*shape[:-1], *_shape(node.all_input_nodes[1].meta["example_value"])[-2:-1])


def _shape(fake: torch.Tensor) -> list[sympy.Expr]:
    sizes = () if fake.is_nested else fake.shape
    return [size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size) for size in sizes]


class RangeExamples:
    """Calls like a real one at other sizes. None reaches a kernel that its values could crash."""

    def __init__(
        self, sizes: GraphSizes, module: Callable[..., Any], tensors: Mapping[int, torch.Tensor]
    ) -> None:
        """`tensors` are the arguments of `module`, by their positions in Dynamo's graph."""
        self._sizes, self._module, self._tensors = sizes, module, tensors
        self._check = DomainCheck()
        self._zeroed: dict[frozenset[Any], bool | None] = {}
        self._passes(tuple(tensors.values()), Trust.ALL)

    def runs(self, point: Point) -> bool:
        key = frozenset(point.items())
        if key not in self._zeroed:
            # Indices into a long sequence are not valid for a short one, but zeros are.
            plans = [False] if all(t.is_floating_point() for t in self._tensors.values()) else [False, True]
            self._zeroed[key] = None
            with contextlib.suppress(torch.OutOfMemoryError):
                passing = (plan for plan in plans if self._passes(self._made(point, plan), Trust.FLOATS))
                self._zeroed[key] = next(passing, None)
        return self._zeroed[key] is not None

    def at(self, point: Point) -> Example:
        """For a point that `runs`."""
        return self._made(point, bool(self._zeroed[frozenset(point.items())]))

    def _made(self, point: Point, zeroed: bool) -> Example:
        pairs = zip(self._tensors.values(), self._sizes.shaped(self._tensors, point), strict=True)
        made = (generate.resized(tensor, other.shape) for tensor, other in pairs)
        return tuple(t.zero_() if zeroed and not t.is_floating_point() else t for t in made)

    def _passes(self, example: Example, trust: Trust) -> bool:
        return self._check.passes(lambda: self._module(*map(torch.clone, example)), trust)
