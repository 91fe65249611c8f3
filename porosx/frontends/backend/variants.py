"""The compiled forms of a Dynamo graph for one set of weights, each for a range of sizes."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import Call, Signature
from porosx.errors import CaptureError, PorosError, RefitError, summary
from porosx.frontends.backend.effects import autocast_state, observe
from porosx.frontends.backend.examples import WithWeights
from porosx.frontends.backend.graphs import Place, Role, specialise
from porosx.frontends.backend.ranges import Example, GraphSizes, RangeExamples
from porosx.frontends.compiler import compile as compile_model
from porosx.frontends.module import PorosModule
from porosx.ir.symbols import Point
from porosx.options import PorosOptions
from porosx.process import preserved_generators

# How many variants are kept, and how many are ever compiled, counting those that a wider one has replaced.
_MOST_KEPT = 8
_MOST_COMPILED = 32
_MOST_CACHED = 4096

_dumps: dict[Path, Iterator[int]] = defaultdict(itertools.count)

Runner = Callable[..., Any]


class _Variant(NamedTuple):
    run: Runner
    numbers: dict[int, str | Place]
    """For each number, the value that is built in, or the size that stands for it."""
    signatures: list[Signature]
    ends: list[Point]
    """Sizes that it serves, the extremes among them. Empty if it is for one shape."""
    compiled: PorosModule | None = None
    code: str = ""
    """Of the graph that was compiled. It has the value of each weight that is read as a number."""


class Variants:
    def __init__(
        self,
        graph: fx.GraphModule,
        roles: Sequence[Role],
        sizes: GraphSizes,
        weights: Sequence[int],
        decline: Callable[[str], Runner],
    ) -> None:
        """`weights` are the arguments to build in. `decline` says why the graph runs in PyTorch."""
        self._graph, self._sizes, self._decline = graph, sizes, decline
        numbers = [index for index, role in enumerate(roles) if role is Role.NUMBER]
        self._fixed = sorted([*weights, *numbers])
        self._free = [index for index in range(len(roles)) if index not in self._fixed]
        self._live = [index for index in self._free if roles[index] is Role.WEIGHT]
        self._inputs = [index for index, role in enumerate(roles) if role is Role.INPUT]
        nodes = ir.placeholders(graph)
        self._numbers = [index for index in numbers if nodes[index].users or index in sizes.of_weights]
        self._kept: list[_Variant] = []
        self._runners: dict[Hashable, Runner] = {}
        self._compiled = 0
        self._takes_ranges = bool(sizes.places)

    def find(self, args: Sequence[Any]) -> Runner | None:
        """None if `add` has to compile one."""
        key = (*(_text(args[i]) for i in self._numbers), *(args[i].shape for i in self._inputs))
        runners = self._runners
        if (runner := runners.get(key)) is not None:
            return runner
        self._sizes.note(args)
        tensors = tuple(args[index] for index in self._free)
        for variant in self._kept:
            same = all(_holds(form, args[index], args) for index, form in variant.numbers.items())
            if same and _fits(variant.signatures, tensors):
                if len(runners) >= _MOST_CACHED:
                    runners.clear()
                runners[key] = variant.run
                return variant.run
        if len(self._kept) >= _MOST_KEPT or self._compiled >= _MOST_COMPILED:
            return self._decline(
                f"it has been compiled for {self._compiled} other numbers or ranges of shapes"
            )
        return None

    def release(self) -> None:
        self._kept, self._runners = [], {}

    def add(self, args: Sequence[Any], options: PorosOptions, others: Sequence[Variants] = ()) -> Runner:
        """Compile for a call, and release the variants that this makes needless. One thread at a time.

        `others` are for other weights. One of theirs that fits the call is refitted instead.
        """
        if not self._free:
            return self._graph
        numbers = {index: self._form(index, args) for index in self._numbers}
        ties = {index: form for index, form in numbers.items() if isinstance(form, Place)}
        autocast = autocast_state()
        module = specialise(self._graph, {i: ties.get(i, args[i]) for i in self._fixed}, autocast)
        tensors = {index: args[index].detach() for index in self._free}
        example = tuple(tensors.values())
        point = self._sizes.note(args)
        alike = [old for old in self._kept if old.numbers == numbers and old.ends]
        with _without_autocast(list(autocast)), torch.no_grad():
            aliases = observe(module, example).aliases
            # A replayed CUDA graph returns copies, and code after a graph break may write through a view.
            options = options.replace(use_cuda_graph=False) if aliases else options
            kept = None
            try:
                donors = [old for other in others for old in other._kept if old.numbers == numbers]
                compiled, ends = _refit(donors, module, example) or self._compile(
                    module, tensors, point, alike, options
                )
                kept = compiled
                signatures = compiled._compiled.signatures
                if aliases and observe(compiled, example).aliases != aliases:
                    run = self._decline("its results share memory with each other or with its inputs")
                elif compiled.report.coverage or example[0].is_cuda:
                    run = _runner(compiled, self._free, list(autocast))
                else:
                    run = self._graph
            except CaptureError as error:
                run, signatures, ends = self._decline(summary(error)), [Signature.of([Call(example, {})])], []
        new = _Variant(run, numbers, signatures, ends, None if run is self._graph else kept, str(module.code))
        needless = {
            id(old)
            for old in alike
            if not _spans(old.ends, point)
            and all(
                _fits(signatures, self._sizes.shaped(tensors, self._sizes.seen_of(end))) for end in old.ends
            )
        }
        self._kept = [*(old for old in self._kept if id(old) not in needless), new]
        self._runners, self._compiled = {}, self._compiled + 1
        if needless:
            del alike
            gc.collect()  # A compiled module is full of cycles, and holds a copy of the weights.
        return run

    def _form(self, index: int, args: Sequence[Any]) -> str | Place:
        """Dynamo does not know that an integer from before a graph break is a size, so that is guessed."""
        value = args[index]
        if index in self._sizes.ties:
            return self._sizes.ties[index]
        if type(value) is int and any(old.numbers[index] != _text(value) for old in self._kept):
            places = [*(old.numbers[index] for old in self._kept), *reversed(self._sizes.places.values())]
            for place in places:
                if isinstance(place, Place) and _holds(place, value, args):
                    return place
        return _text(value)

    def _compile(
        self,
        module: torch.nn.Module,
        tensors: Mapping[int, torch.Tensor],
        point: Point,
        alike: Sequence[_Variant],
        options: PorosOptions,
    ) -> tuple[PorosModule, list[Point]]:
        """For a range around the call if that works, else for its shapes alone."""
        example, bound = tuple(tensors.values()), WithWeights(module, tensors, self._live)
        inputs = tuple(bound.inputs.values())
        if self._takes_ranges and all(point.values()):
            with preserved_generators():
                examples = RangeExamples(self._sizes, bound, bound.inputs)
                ends = self._sizes.ends(point, [end for old in alike for end in old.ends], examples.runs)
            if calls := [examples.at(end) for end in ends if end != point]:
                ranged = _with_own_dump(options).replace(is_dynamic=True)
                try:
                    compiled = compile_model(module, bound.examples([*calls, inputs]), ranged)
                except (PorosError, torch.OutOfMemoryError):  # If the range is not to blame, it comes again.
                    self._takes_ranges = False
                else:
                    fits = functools.partial(_fits, compiled._compiled.signatures)
                    if fits(example):
                        return compiled, [
                            end for end in (*ends, point) if fits(self._sizes.shaped(tensors, end))
                        ]
        return compile_model(module, bound.examples([inputs]), _with_own_dump(options)), []


def _refit(
    donors: Sequence[_Variant], module: torch.nn.Module, example: Example
) -> tuple[PorosModule, list[Point]] | None:
    for old in donors:
        if old.compiled is not None and old.code == module.code and _fits(old.signatures, example):
            refitted = PorosModule(*old.compiled._bundle)
            with contextlib.suppress(RefitError):
                refitted.load_state_dict(module.state_dict())
                return refitted, old.ends
    return None


def _fits(signatures: Sequence[Signature], tensors: Example) -> bool:
    return any(one.mismatch(tensors, one.structure) is None for one in signatures)


def _spans(ends: Sequence[Point], point: Point) -> bool:
    return all(min(end[s] for end in ends) <= n <= max(end[s] for end in ends) for s, n in point.items())


def _text(number: Any) -> str:
    """So that NaN equals itself."""
    return repr(number.item() if isinstance(number, torch.Tensor) else number)


def _holds(form: str | Place, number: Any, args: Sequence[Any]) -> bool:
    return bool(
        args[form.argument].shape[form.axis] == number if isinstance(form, Place) else form == _text(number)
    )


def _runner(compiled: PorosModule, free: Sequence[int], autocast: list[str]) -> Runner:
    def run(*args: Any) -> Any:
        return compiled._forward(*[args[index] for index in free])

    return _without_autocast(autocast)(run) if autocast else run


def _with_own_dump(options: PorosOptions) -> PorosOptions:
    """The first graph is dumped to `dump_dir`, and later ones to `graph_1` and so on inside it."""
    if options.dump_dir is None:
        return options
    folder = Path(options.dump_dir).absolute()
    number = next(_dumps[folder])
    return options.replace(dump_dir=folder / f"graph_{number}") if number else options


@contextlib.contextmanager
def _without_autocast(kinds: list[str]) -> Iterator[None]:
    """A specialised graph holds the caller's autocast itself."""
    with contextlib.ExitStack() as contexts:
        for kind in kinds:
            contexts.enter_context(torch.autocast(kind, enabled=False))
        yield
