"""Collects the values that reach each region, and derives the region's signatures from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from porosx.calls.signature import Call, Examples, Range, Signature, TensorSpec
from porosx.calls.structure import Structure, flatten
from porosx.capture.state import is_dense
from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Block, Node, Value
from porosx.capture.torchscript.shadows import Dimension, Shadows
from porosx.capture.torchscript.worlds import World

_MOST_TRACES = 8
_MOST_CALLS = 4
_MOST_ROWS = 4096
"""Engines reserve memory for the top of a range, and the bound on a size from data is often far too high."""

Shapes = tuple[int, ...]


@dataclass
class _Kind:
    """The calls of a region that differ only in sizes. The sizes of a call are all in one flat tuple."""

    structure: Structure
    specs: list[TensorSpec]
    sizes: dict[Shapes, None] = field(default_factory=dict)
    shadows: dict[tuple[Dimension, ...], None] = field(default_factory=dict)
    calls: dict[Shapes, list[Call]] = field(default_factory=dict)

    def signature(self, sizes: Sequence[int | str], symbols: dict[str, Range]) -> Signature:
        rest = iter(sizes)
        specs = (
            TensorSpec(s.name, s.dtype, s.device, tuple(next(rest) for _ in s.shape)) for s in self.specs
        )
        return Signature(self.structure, tuple(specs), symbols)


class Sightings:
    """The calls that one region has had. The first of each kind is taken as the optimum."""

    def __init__(self, inputs: Sequence[Value], last: Node) -> None:
        self.inputs, self.last = inputs, last
        self._kinds: dict[Any, _Kind] = {}

    def add(self, call: Call, shadow: tuple[Dimension, ...] | None) -> None:
        tensors, structure = call.flatten()
        if not all(is_dense(tensor) for tensor in tensors):
            return
        key = structure, tuple((tensor.dtype, tensor.device, tensor.ndim) for tensor in tensors)
        if key not in self._kinds and len(self._kinds) < _MOST_TRACES:
            names = [value.debugName().partition(".")[0] for value in self.inputs]
            names = [f"input {index}" if name.isdigit() else name for index, name in enumerate(names)]
            self._kinds[key] = _Kind(structure, list(Signature.of([call], names).tensors))
        if kind := self._kinds.get(key):
            sizes = tuple(size for tensor in tensors for size in tensor.shape)
            kind.sizes[sizes] = None
            if shadow is not None and len(shadow) == len(sizes):
                kind.shadows[shadow] = None
            if sizes in kind.calls or len(kind.calls) < _MOST_TRACES:
                same = kind.calls.setdefault(sizes, [])
                same += [call] if len(same) < 2 else []

    def examples(self, shapes_vary: bool) -> list[Examples]:
        """What to trace the region for. `shapes_vary` says that the model's own inputs have ranges."""
        found = []
        for kind in self._kinds.values():
            foreseen = {tuple(one.identity for one in shadow) for shadow in kind.shadows}
            fixed = all(isinstance(size, int) for sizes in foreseen for size in sizes)
            expected = kind.sizes.keys() <= foreseen or len(kind.sizes) == 1
            if fixed and expected and len(kind.sizes) <= _MOST_TRACES:
                found += [Examples(kind.signature(sizes, {}), calls) for sizes, calls in kind.calls.items()]
            else:
                found.append(_dynamic_examples(kind, shapes_vary))
        return found


def _dynamic_examples(kind: _Kind, shapes_vary: bool) -> Examples:
    seen = list(zip(*kind.sizes, strict=True))
    foreseen = list(zip(*kind.shadows, strict=True)) or [()] * len(seen)
    columns = list(zip(seen, foreseen, strict=True))
    ends = [_ends(*column, shapes_vary) for column in columns]

    def fits(sizes: Shapes) -> bool:
        return all(low <= size <= high for size, (low, high) in zip(sizes, ends, strict=True))

    def is_general(sizes: Shapes) -> bool:
        return all(size > 1 or high <= 1 for size, (_, high) in zip(sizes, ends, strict=True))

    inside = [sizes for sizes in kind.calls if fits(sizes)]
    usable = {sizes: kind.calls[sizes][0] for sizes in inside[:_MOST_CALLS]}
    typical = [tuple(one.span.opt for one in shadow) for shadow in kind.shadows]
    if not any(map(is_general, usable)):  # The data gave only empty tensors, or single rows.
        clamped = tuple(
            min(max(size, low, 2), high)
            for size, (low, high) in zip(next(iter(kind.sizes)), ends, strict=True)
        )
        sizes = next((sizes for sizes in typical if fits(sizes) and is_general(sizes)), clamped)
        usable[sizes] = resized(next(iter(usable.values()), next(iter(kind.calls.values()))[0]), sizes)

    names: dict[Any, str] = {}
    symbols: dict[str, Range] = {}
    shape: list[int | str] = []
    for (sizes, dimensions), (low, high), optimum in zip(columns, ends, next(iter(usable)), strict=True):
        if low == high:
            shape.append(low)
            continue
        name = names.setdefault((sizes, tuple(one.identity for one in dimensions)), f"d{len(names)}")
        symbols[name] = Range(low, optimum, high)
        shape.append(name)
    return Examples(kind.signature(shape, symbols), list(reversed(usable.values())))


def _ends(seen: Sequence[int], foreseen: Sequence[Dimension], shapes_vary: bool) -> tuple[int, int]:
    low = min([*seen, *(one.span.min for one in foreseen)])
    high = max([*seen, *(one.span.max for one in foreseen)])
    if low == high:
        return low, high
    if any(one.from_data for one in foreseen):
        high = min(high, max(_MOST_ROWS, 2 * max(seen)))
    surprising = not all(any(one.span.min <= size <= one.span.max for one in foreseen) for size in seen)
    if surprising and (not shapes_vary or any(one.from_data for one in foreseen)):
        low, high = 1, 2 * high
    return max(low, 1), high  # An empty tensor costs PyTorch nothing, and many engines refuse it.


def resized(call: Call, sizes: Sequence[int]) -> Call:
    """A call with other sizes. It repeats the values that there are, so that indices stay plausible."""
    tensors, structure = call.flatten()
    rest = iter(sizes)
    results = []
    for tensor in tensors:
        shape = [next(rest) for _ in tensor.shape]
        if tensor.numel():
            tiled = tensor.repeat(
                [math.ceil(new / old) for new, old in zip(shape, tensor.shape, strict=True)]
            )
            results.append(tiled[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format))
        else:
            results.append(
                tensor.new_empty(shape).uniform_() if tensor.is_floating_point() else tensor.new_zeros(shape)
            )
    return Call.unflatten(results, structure)


class Watcher(Interpreter):
    """Runs on real values, notes those that reach the first node of a region, and frees dead ones."""

    def __init__(self, world: World, regions: Mapping[Node, Sightings]) -> None:
        super().__init__(world, {})
        self._regions = regions
        self.kept = {value for sightings in regions.values() for value in sightings.inputs}
        self.reached: set[Node] = set()
        self._entered: dict[Node, Callable[[], None]] = {}
        self._dead: dict[Node, list[Value]] = {}
        self._find_dead(world.program.graph.block())

    def step(self, node: Node) -> None:
        self.visit(node)
        self.execute(node)
        self.reached.add(node)
        self.release(node)

    def execute(self, node: Node) -> None:
        super().step(node)

    def visit(
        self, node: Node, fakes: Mapping[Value, Any] | None = None, shadows: Shadows | None = None
    ) -> None:
        if (sightings := self._regions.get(node)) is None:
            return
        dimensions = None
        if fakes is not None and shadows is not None:
            tensors, _ = flatten([fakes[value] for value in sightings.inputs], (torch.Tensor,))
            dimensions = tuple(shadows.describe(size) for tensor in tensors for size in tensor.shape)
        # It counts only once the region has run to its end, since a forced branch may fail on these values.
        call = Call(tuple(self.read(sightings.inputs)), {}).clone()
        self._entered[sightings.last] = functools.partial(sightings.add, call, dimensions)

    def release(self, node: Node) -> None:
        if node in self._entered:
            self._entered.pop(node)()
        for value in self._dead.get(node, ()):
            self.values.pop(value, None)

    def _find_dead(self, block: Block) -> None:
        last: dict[Value, Node] = {}
        for node in block.nodes():
            last.update({value: node for value in nodes.reads(node) if value in last})
            last.update(dict.fromkeys(node.outputs(), node))
            for inner in node.blocks():
                self._find_dead(inner)
        for value in last.keys() - self.kept - set(block.outputs()):
            self._dead.setdefault(last[value], []).append(value)
