"""Build one segment, load it, and check it on the values that PyTorch gives it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import fx

from porosx import ir
from porosx.engines import Engine, Executable, Session
from porosx.engines.base import Loaded
from porosx.errors import summary
from porosx.ir.aliasing import is_unknown, written
from porosx.lowering.cache import EngineCache, Entry, key_of, plan_digest
from porosx.partition import Partitioner, Piece, SizeOf, extract
from porosx.process import own_clock
from porosx.report.records import Check
from porosx.verify import Verifier, reference
from porosx.verify.measure import FLOORS, MARGIN

Samples = Sequence[Sequence[torch.Tensor]]
_NEAR = 8


def may_be_rounding(check: Check) -> bool:
    """Whether a mismatch is near enough to its bound for a more exact engine to be worth building."""
    return bool(check.error and check.bound and check.error < _NEAR * check.bound)


@dataclass
class Built:
    engine: Engine
    plan: bytes
    executable: Executable
    check: Check
    seconds: float = 0.0
    cached: bool = False
    key: str = ""
    care: str = ""
    """`Engine.care` of the engine that built the plan, which may have been in another process."""
    standby: Built | None = None
    """For the shapes that this engine has not prepared."""
    constants: Sequence[torch.Tensor] = ()
    """The segment's constants from the passes, if its graph has since been given copies on the host."""


class Buildable(Protocol):
    """What an engine is built from: part of a graph, or an ONNX model."""

    reference_name: ClassVar[str] = "PyTorch"

    def key(self, engine: Engine) -> str: ...

    def build(self, engine: Engine) -> bytes | Loaded: ...

    def weights(self) -> Sequence[torch.Tensor]:
        return ()

    def kernel_cache(self) -> bytes | None:
        """Kernels that a new plan is likely to need."""
        return None

    def check(self, engine: Engine, session: Session, cached: bool) -> Check:
        """`cached` says that the plan came from the cache, and so is known to run."""
        ...

    def more_exact(self, engine: Engine) -> Iterable[Engine]:
        return ()

    def suggests_truncation(self, engine: Engine, check: Check) -> bool:
        """Whether a float32 engine loses over twice what rounding to TF32 does, as cutting bits off would."""
        return False


@dataclass
class GraphSegment(Buildable):
    graph: fx.GraphModule
    samples: Callable[[], Samples]
    verifier: Verifier | None

    def key(self, engine: Engine) -> str:
        return key_of(self.graph, engine)

    def build(self, engine: Engine) -> bytes | Loaded:
        return engine.build(self.graph)

    def weights(self) -> Sequence[torch.Tensor]:
        return ir.constants(self.graph)

    def check(self, engine: Engine, session: Session, cached: bool) -> Check:
        if self.verifier:
            return self.verifier.segment(self.graph, session, self.samples())
        if not cached and (found := self.samples()):
            session(found[-1])
        return Check()

    def more_exact(self, engine: Engine) -> Iterable[Engine]:
        return engine.more_exact(self.graph)

    def suggests_truncation(self, engine: Engine, check: Check) -> bool:
        large = (check.error or 0.0) > max(FLOORS["tf32"], 2 * (check.bound or 0.0) / MARGIN)
        dtypes = {tensor.dtype for node in ir.calls(self.graph) for tensor in ir.tensors(node)}
        return (
            large
            and not engine.care
            and engine.options.tolerance is None
            and dtypes.isdisjoint(reference.LOW)
        )


@dataclass
class Builder:
    """One engine, set up to build the pieces of a graph."""

    engine: Engine
    verifier: Verifier | None
    cache: EngineCache | None
    examples_key: str | None = None
    """A digest of the whole graph and its examples. Without one, a cached plan is always checked again."""

    def build(self, piece: Piece, samples: Callable[[], Samples], *, keep: bool = True) -> Built | str:
        """Only a piece to `keep` enters the cache."""
        segment = GraphSegment(piece.graph, samples, self.verifier)
        examples_key = self.examples_key if self.verifier else None
        cache = self.cache if keep else None
        return build_segment(segment, self.engine, cache, examples_key, piece.nodes[0].name)


def build_segment(
    segment: Buildable,
    engine: Engine,
    cache: EngineCache | None,
    examples_key: str | None = None,
    place: str = "",
) -> Built | str:
    """The loaded and checked engine, or why there is none.

    A cached plan is checked again unless it was last checked on these examples, at this `place` in a graph.
    """
    start = own_clock()
    key = segment.key(engine) if cache else ""
    entry, known = cache.get(key) if cache else None, None
    if cache and entry and examples_key:
        known = cache.verdict(key + place, examples_key + plan_digest(entry.plan))
    built = _attempt(segment, engine, entry, known) if entry else None
    if not isinstance(built, Built):
        built, entry, known = _attempt(segment, engine, None), None, None
    if isinstance(built, str):
        return built
    if cache and (entry is None or (not known and built.check.verdict != "unchecked")):
        kernels = built.executable.kernel_cache()
        if entry is None or len(kernels or b"") > len(entry.kernels or b""):
            cache.put(key, Entry(built.plan, kernels, Check(detail=built.care)))
        if examples_key:
            cache.put_verdict(key + place, examples_key + plan_digest(built.plan), built.check)
    built.key, built.seconds = key, own_clock() - start
    return built


def _attempt(
    segment: Buildable, first: Engine, entry: Entry | None, known: Check | None = None
) -> Built | str:
    passable: Built | None = None
    built: Built | str | None = None
    for engine in [first, *segment.more_exact(first)]:
        # Most of the last attempt's kernels serve again.
        kernels = built.executable.kernel_cache() if isinstance(built, Built) else None
        built = _attempt_with(segment, engine, entry, known, kernels)
        if isinstance(built, str):
            return passable or built
        check = built.check
        if check.verdict != "mismatch":
            check.detail = check.detail or built.care
            if entry or passable or not segment.suggests_truncation(engine, check):
                return min(passable or built, built, key=lambda one: one.check.error or 0.0)
            passable = built
        elif entry or passable or not may_be_rounding(check):
            break
    return passable or f"its {first.name} engine does not match {segment.reference_name}: {check.detail}"


def _attempt_with(
    segment: Buildable, engine: Engine, entry: Entry | None, known: Check | None, kernels: bytes | None
) -> Built | str:
    stage = "build"
    try:
        made = entry.plan if entry else segment.build(engine)
        stage = "load"
        if not isinstance(made, tuple):
            kernels = entry.kernels if entry else kernels or segment.kernel_cache()
            made = made, engine.load_with(made, segment.weights(), kernels)
        plan, executable = made
        session = _on_poisoned_memory(executable, engine.device)
        stage = "run"
        check = known or segment.check(engine, session, entry is not None)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # An engine is foreign code, and so is a user's converter.
        return f"{engine.name} failed to {stage} it: {summary(error)}"
    care = entry.check.detail if entry else engine.care
    return Built(engine, plan, executable, check, cached=entry is not None, care=care)


def _on_poisoned_memory(executable: Executable, device: torch.device) -> Session:
    """A session whose activation memory is NaN before each call, so that reading it unwritten shows."""
    if not executable.scratch_bytes:
        return executable.session()
    scratch = torch.empty(executable.scratch_bytes, dtype=torch.uint8, device=device)
    session = executable.session(scratch)

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        scratch.fill_(0xFF)
        return session(inputs)

    return run


def prepare(
    partitioner: Partitioner, runs: Sequence[Sequence[fx.Node]], samples: Samples, device: torch.device
) -> list[tuple[Piece, Callable[[], Samples]]]:
    """Each run of ops as a piece, and its inputs, which an engine cached as verified never asks for."""
    pieces = [extract(partitioner, nodes, device) for nodes in runs]

    @functools.cache
    def values() -> list[Samples]:
        return _boundary_values(partitioner.graph, pieces, samples, device)

    def values_of(number: int) -> Samples:
        return values()[number]

    return [(piece, functools.partial(values_of, number)) for number, piece in enumerate(pieces)]


def _boundary_values(
    graph: fx.GraphModule, pieces: Sequence[Piece], samples: Samples, device: torch.device
) -> list[Samples]:
    """For each piece, the inputs that it gets when PyTorch runs the whole graph on each sample."""
    readers: dict[fx.Node, list[tuple[int, fx.Node]]] = {}
    for number, piece in enumerate(pieces):
        pending = {source for source in piece.inputs if isinstance(source, fx.Node)}
        for node in piece.nodes:  # A value may be written later, so it is taken when it is first read.
            readers[node] = [(number, used) for used in node.all_input_nodes if used in pending]
            pending.difference_update(node.all_input_nodes)
    needs_run = not _reads_only_inputs(graph, pieces, readers)
    runs = []
    for sample in samples:
        with ir.preserving([graph], device) if needs_run else contextlib.nullcontext():
            runs.append(_run_and_record(graph, pieces, readers, sample, needs_run))
    return [[run[number] for run in runs] for number in range(len(pieces))]


def _reads_only_inputs(
    graph: fx.GraphModule, pieces: Sequence[Piece], readers: dict[fx.Node, list[tuple[int, fx.Node]]]
) -> bool:
    """Whether the pieces take nothing but the graph's inputs, before any op could have written to them."""
    sources = (one.tensor if isinstance(one, SizeOf) else one for piece in pieces for one in piece.inputs)
    rest = itertools.dropwhile(lambda node: not (written(node) or is_unknown(node)), ir.calls(graph))
    return all(source.op == "placeholder" for source in sources) and not any(map(readers.get, rest))


def _run_and_record(
    graph: fx.GraphModule,
    pieces: Sequence[Piece],
    readers: dict[fx.Node, list[tuple[int, fx.Node]]],
    sample: Sequence[torch.Tensor],
    needs_run: bool,
) -> list[list[torch.Tensor]]:
    taken: dict[tuple[int, fx.Node], torch.Tensor] = {}
    given = dict(zip(ir.placeholders(graph), sample, strict=True))
    shapes = {node: tensor.shape for node, tensor in given.items()}

    def take(number: int, used: fx.Node, value: torch.Tensor) -> None:
        dtype = used.meta["val"].dtype
        taken[number, used] = value.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def watch(node: fx.Node, args: Any, kwargs: Any) -> None:
        if readers.get(node):
            symbolic: list[Any] = []
            real: list[Any] = []
            fx.node.map_aggregate((node.args, node.kwargs), symbolic.append)
            fx.node.map_aggregate((args, kwargs), real.append)
            values = {n: value for n, value in zip(symbolic, real, strict=True) if isinstance(n, fx.Node)}
            for number, used in readers[node]:
                take(number, used, values[used])

    def note_shape(node: fx.Node, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            shapes[node] = result.shape

    if needs_run:
        reference.run_exact(graph, [tensor.clone() for tensor in sample], watch, note_shape)
    else:
        for number, used in itertools.chain(*readers.values()):
            take(number, used, given[used])
    return [
        [
            torch.zeros(
                shapes[source.tensor][source.axis], device=node.meta["val"].device, dtype=torch.float32
            )
            if isinstance(source, SizeOf)
            else taken[number, source]
            for source, node in zip(piece.inputs, ir.placeholders(piece.graph), strict=True)
        ]
        for number, piece in enumerate(pieces)
    ]
