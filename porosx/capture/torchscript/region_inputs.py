"""Profiles the inputs of each region, and derives the region's signatures from them."""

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
from porosx.capture.torchscript.concrete_evaluator import ConcreteEvaluator
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Block, Node, Value
from porosx.capture.torchscript.range_inference import InferredSize, RangeInference, sizes_in

_MOST_TRACES = 8
_MOST_CALLS = 4
_MOST_ROWS = 4096
"""Engines reserve memory for the top of a range, and the bound on a size from data is often far too high."""

Shapes = tuple[int, ...]


@dataclass
class _InputGroup:
    """The calls of a region that differ only in sizes. The sizes of a call are all in one flat tuple."""

    structure: Structure
    specs: list[TensorSpec]
    sizes: dict[Shapes, None] = field(default_factory=dict)
    inferred: dict[tuple[InferredSize, ...], None] = field(default_factory=dict)
    calls: dict[Shapes, list[Call]] = field(default_factory=dict)

    def signature(self, sizes: Sequence[int | str], symbols: dict[str, Range]) -> Signature:
        rest = iter(sizes)
        specs = (
            TensorSpec(s.name, s.dtype, s.device, tuple(next(rest) for _ in s.shape)) for s in self.specs
        )
        return Signature(self.structure, tuple(specs), symbols)


class RegionInputs:
    """The calls that one region has had. The first of each group is taken as the optimum."""

    def __init__(self, inputs: Sequence[Value], last: Node) -> None:
        self.inputs, self.last = inputs, last
        self._groups: dict[Any, _InputGroup] = {}

    def add(self, call: Call, predicted: tuple[InferredSize, ...] | None) -> None:
        tensors, structure = call.flatten()
        if not all(is_dense(tensor) for tensor in tensors):
            return
        key = structure, tuple((tensor.dtype, tensor.device, tensor.ndim) for tensor in tensors)
        if key not in self._groups and len(self._groups) < _MOST_TRACES:
            names = [value.debugName().partition(".")[0] for value in self.inputs]
            names = [f"input {index}" if name.isdigit() else name for index, name in enumerate(names)]
            self._groups[key] = _InputGroup(structure, list(Signature.of([call], names).tensors))
        if group := self._groups.get(key):
            sizes = tuple(size for tensor in tensors for size in tensor.shape)
            group.sizes[sizes] = None
            if predicted is not None and len(predicted) == len(sizes):
                group.inferred[predicted] = None
            if sizes in group.calls or len(group.calls) < _MOST_TRACES:
                same = group.calls.setdefault(sizes, [])
                same += [call] if len(same) < 2 else []

    def has_had(self, call: Call) -> bool:
        """Whether a call is one that the model made, and not one that `examples` made up."""
        return any(
            call is one for group in self._groups.values() for same in group.calls.values() for one in same
        )

    def examples(self, shapes_vary: bool) -> list[Examples]:
        """What to trace the region for. `shapes_vary` says that the model's own inputs have ranges."""
        found = []
        for group in self._groups.values():
            inferred = {tuple(one.identity for one in predicted) for predicted in group.inferred}
            fixed = all(isinstance(size, int) for sizes in inferred for size in sizes)
            expected = group.sizes.keys() <= inferred or len(group.sizes) == 1
            if fixed and expected and len(group.sizes) <= _MOST_TRACES:
                found += [Examples(group.signature(sizes, {}), calls) for sizes, calls in group.calls.items()]
            else:
                found.append(_dynamic_examples(group, shapes_vary))
        return found


def _dynamic_examples(group: _InputGroup, shapes_vary: bool) -> Examples:
    seen = list(zip(*group.sizes, strict=True))
    inferred = list(zip(*group.inferred, strict=True)) or [()] * len(seen)
    columns = list(zip(seen, inferred, strict=True))
    ends = [_bounds(*column, shapes_vary) for column in columns]

    def fits(sizes: Shapes) -> bool:
        return all(low <= size <= high for size, (low, high) in zip(sizes, ends, strict=True))

    def is_general(sizes: Shapes) -> bool:
        return all(size > 1 or high <= 1 for size, (_, high) in zip(sizes, ends, strict=True))

    inside = [sizes for sizes in group.calls if fits(sizes)]
    usable = {sizes: group.calls[sizes][0] for sizes in inside[:_MOST_CALLS]}
    typical = [tuple(one.span.opt for one in predicted) for predicted in group.inferred]
    if not any(map(is_general, usable)):  # The data gave only empty tensors, or single rows.
        clamped = tuple(
            min(max(size, low, 2), high)
            for size, (low, high) in zip(next(iter(group.sizes)), ends, strict=True)
        )
        sizes = next((sizes for sizes in typical if fits(sizes) and is_general(sizes)), clamped)
        usable[sizes] = resized(next(iter(usable.values()), next(iter(group.calls.values()))[0]), sizes)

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
    return Examples(group.signature(shape, symbols), list(reversed(usable.values())))


def _bounds(seen: Sequence[int], inferred: Sequence[InferredSize], shapes_vary: bool) -> tuple[int, int]:
    low = min([*seen, *(one.span.min for one in inferred)])
    high = max([*seen, *(one.span.max for one in inferred)])
    if low == high:
        return low, high
    if any(one.from_data for one in inferred):
        high = min(high, max(_MOST_ROWS, 2 * max(seen)))
    surprising = not all(any(one.span.min <= size <= one.span.max for one in inferred) for size in seen)
    if surprising and (not shapes_vary or any(one.from_data for one in inferred)):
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


class ProfilingInterpreter(Interpreter):
    """Runs on real values, notes those that reach the first node of a region, and frees dead ones."""

    def __init__(self, evaluator: ConcreteEvaluator, regions: Mapping[Node, RegionInputs]) -> None:
        super().__init__(evaluator, {})
        self._regions = regions
        self.kept = {value for observed in regions.values() for value in observed.inputs}
        self.reached: set[Node] = set()
        self._entered: dict[Node, Callable[[], None]] = {}
        self._dead: dict[Node, list[Value]] = {}
        self._find_dead(evaluator.program.graph.block())

    def step(self, node: Node) -> None:
        self.visit(node)
        self.execute(node)
        self.reached.add(node)
        self.release(node)

    def execute(self, node: Node) -> None:
        super().step(node)

    def visit(
        self, node: Node, fakes: Mapping[Value, Any] | None = None, ranges: RangeInference | None = None
    ) -> None:
        if (observed := self._regions.get(node)) is None:
            return
        dimensions = None
        if fakes is not None and ranges is not None:
            tensors, _ = flatten([fakes[value] for value in observed.inputs], (torch.Tensor,))
            dimensions = tuple(ranges.describe(size) for tensor in tensors for size in tensor.shape)
        # It counts only once the region has run to its end: a speculated branch may fail on these values.
        call = Call(tuple(self.read(observed.inputs)), {}).clone()
        self._entered[observed.last] = functools.partial(observed.add, call, dimensions)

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


class SizeProfiler(ProfilingInterpreter):
    """Notes the extremes of the sizes in each value."""

    def __init__(self, evaluator: ConcreteEvaluator) -> None:
        super().__init__(evaluator, {})
        self.extremes: dict[Value, list[tuple[int, int]]] = {}

    def execute(self, node: Node) -> None:
        super().execute(node)
        for value in node.outputs():
            sizes = sizes_in(self.values.get(value))
            ends = self.extremes.setdefault(value, [(size, size) for size in sizes])
            if len(ends) == len(sizes):
                ends[:] = [(min(low, n), max(high, n)) for (low, high), n in zip(ends, sizes, strict=True)]
