"""From one captured graph to a program that is known to match it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines import Engine, make_engine
from porosx.errors import PassError, PorosError
from porosx.ir.captured import Trace
from porosx.ir.quantization import REFERENCES
from porosx.ir.tape import ReplayError, Tape
from porosx.lowering import refit, replay
from porosx.lowering.autotune import Autotuner
from porosx.lowering.bisection import Bisector
from porosx.lowering.build import Builder, Built, Samples, may_be_rounding
from porosx.lowering.cache import EngineCache, key_for, key_of, plan_digest
from porosx.lowering.describe import describe
from porosx.lowering.standby import add_standbys
from porosx.options import PorosOptions
from porosx.partition import Fallback, Group, Partitioner, Piece, assemble, mark_unsupported
from porosx.passes import default_passes
from porosx.passes.lower_precision import lower_precision
from porosx.passes.manager import Pass, PassContext, run_passes
from porosx.passes.mark_ranges import mark_ranges
from porosx.passes.user_pass import UserPass
from porosx.report.records import TORCH, Check, PassRecord, Segment
from porosx.runtime.analysis import stride_dependent_inputs
from porosx.runtime.program import Part, Program, with_constants_on
from porosx.runtime.views import split_views
from porosx.verify import Verifier
from porosx.verify.reference import is_discontinuous

_MAX_SAMPLES = 6


@dataclass
class Lowered:
    segments: list[Segment]
    passes: list[PassRecord]
    program: Program | None = None
    failures: list[str] = field(default_factory=list)
    check: Check = field(default_factory=Check)
    graph: fx.GraphModule | None = None
    """After the passes, if it is quantised or is to be. Any other would only hold weights."""
    cached: bool = False
    """Whether the engines, and the program's verdict on all of these very examples, came from the cache."""


@dataclass
class Lowerer:
    """Passes, partition, build and check, for each graph of one model."""

    options: PorosOptions
    device: torch.device
    engine: Engine | str
    """The engine, or why there is none."""
    verifier: Verifier
    cache: EngineCache | None
    stage: Callable[[str], None]
    notes: list[str] = field(default_factory=list)
    """Which engine was chosen and why, and how it runs."""
    optimised: bool = False
    """Whether the graphs have been through the passes already."""
    previous: Sequence[Program] = ()
    """The same model with other weights, whose partitions and plans are kept where they fit."""
    brief: bool = False
    """Whether only what is built anew is checked here, since the caller checks the whole model."""

    def __post_init__(self) -> None:
        first = make_engine(self.options.engine, self.options, self.device)
        if not isinstance(self.engine, str) and self.engine.name != first.name:
            reason = first.unavailable() or first.kernels(str(self.options.quantize))
            self.notes.append(f"the engine is {self.engine.name}, since {reason}")

    def plan(self, trace: Trace, label: str, first_index: int, dump_dir: Path | None) -> Lowered:
        """The partition, with nothing built."""
        context = self._context(trace)
        partitioner, records = self._optimise(trace, default_passes(context), context, dump_dir)
        segments = describe(partitioner, partitioner.partition(), context.engine, label, first_index)
        return Lowered(segments, records, graph=self._kept(partitioner))

    def lower(self, trace: Trace, label: str, first_index: int, dump_dir: Path | None) -> Lowered:
        trace.views = trace.views or (None if self.optimised else split_views(trace.graph))
        context = self._context(trace)
        passes: Sequence[Pass] = [mark_ranges] if self.optimised else default_passes(context)
        engine = self.engine
        failures: list[str] = []
        examples_key = self._examples_key(trace, context.samples)
        while True:
            tape = Tape(replay.inputs_of(trace, context.samples)) if self._is_taped(trace, passes) else None
            with tape or contextlib.nullcontext():
                partitioner, records = self._optimise(trace, passes, context, dump_dir)
            finish = functools.partial(self._finish, trace, partitioner, label, first_index)
            groups, engines, faults = self._build(partitioner, engine, context.samples, examples_key)
            segments, program = finish(groups, engines)
            if tape and not (failures or faults):
                own = (built.constants or ir.constants(piece.graph) for piece, built in engines)
                tape.finish([*ir.constants(program.graph), *itertools.chain(*own)])
                program.recording = replay.Recording.of(tape, trace, passes, segments, records)
            claim = self._claim(examples_key, program, [built for _, built in engines])
            if claim and self.cache and (known := self.cache.verdict(*claim)):
                covered = len(context.samples) == len(trace.examples)
                cached = covered and all(built.cached for _, built in engines)
                return Lowered(
                    segments, records, program, failures + faults, known, self._kept(partitioner), cached
                )
            check = self._check(trace, program, context.samples)
            if check.verdict != "mismatch":
                if claim and self.cache:
                    self.cache.put_verdict(*claim, check)
                break
            culprit = self._faulty_pass(trace, passes, context)
            if isinstance(culprit, UserPass):
                raise PassError(f"pass {culprit.__name__!r} changes the model's result: {check.detail}")
            if (
                culprit in (None, lower_precision)
                and is_discontinuous(trace.graph)
                and check.error != torch.inf
            ):
                detail = f"rounding flips a comparison or a ranking, so that {check.detail}"
                check = dataclasses.replace(check, verdict="inconclusive", detail=detail)
                break
            if culprit is not None:
                failures.append(f"pass {culprit.__name__!r} was left out, since with it {check.detail}")
                passes = [one for one in passes if one is not culprit]
                continue
            if isinstance(engine, Engine) and may_be_rounding(check):
                careful = next(engine.more_exact(partitioner.graph), None)
                if careful is not None:
                    engine = careful
                    continue
            reason = f"its engines each match PyTorch, but together {check.detail}"
            faults.append(f"a graph stays in PyTorch, since {reason}")
            refused = dict.fromkeys(ir.calls(partitioner.graph), Fallback(reason, "raise tolerance"))
            segments, program = finish(partitioner.partition(refused), [])
            check = self._check(trace, program, context.samples)
            break
        return Lowered(segments, records, program, failures + faults, check, self._kept(partitioner))

    def _is_taped(self, trace: Trace, passes: Sequence[Pass]) -> bool:
        """Whether a refit could replay what the passes do. Otherwise a tape would only cost time."""
        serves = isinstance(self.engine, Engine) and self.engine.standalone_plans
        is_whole = self.verifier.captured.shell is None and not (self.optimised or self.options.quantize)
        return serves and is_whole and replay.is_replayable(trace, passes)

    def replay(self, trace: Trace, old: Program, pending: contextlib.ExitStack) -> Lowered:
        """`lower`, from the recording of `old`, and with nothing checked. Raises `ReplayError`."""
        context, recording = self._context(trace), old.recording
        if isinstance(self.engine, str) or default_passes(context) != recording.passes:
            raise ReplayError("the engine or the passes have changed")
        program, segments = replay.replay(trace, context.samples, old, self.engine, self.notes, pending)
        return Lowered(
            segments, [dataclasses.replace(one, seconds=0.0) for one in recording.records], program
        )

    def _kept(self, partitioner: Partitioner) -> fx.GraphModule | None:
        graph = partitioner.graph
        return (
            graph if self.options.quantize or any(n.target in REFERENCES for n in ir.calls(graph)) else None
        )

    def _context(self, trace: Trace) -> PassContext:
        examples = trace.examples
        if len(examples) > _MAX_SAMPLES:
            examples = examples[: _MAX_SAMPLES // 2] + examples[-_MAX_SAMPLES // 2 :]
        samples = [[tensor.contiguous() for tensor in call.flatten()[0]] for call in examples]
        engine = self.engine
        if isinstance(engine, str):
            return PassContext(self.options, self.device, TORCH, lambda node: engine, samples)
        return PassContext(
            self.options,
            self.device,
            engine.name,
            engine.supports,
            samples,
            engine.speed_passes,
            engine.kernels,
            engine.updates_in_place,
            engine.repacks_weights,
        )

    def _optimise(
        self, trace: Trace, passes: Sequence[Pass], context: PassContext, dump_dir: Path | None
    ) -> tuple[Partitioner, list[PassRecord]]:
        mark_unsupported(trace.graph, self.options.unsupport_op_list)
        for node, spec in zip(ir.placeholders(trace.graph), trace.signature.tensors, strict=True):
            node.meta["label"] = spec.name
        graph, records = run_passes(
            trace.graph, passes, context, dump_dir, lambda name: self.stage(f"pass {name}")
        )
        self.stage("partitioning")
        return Partitioner(graph, context.supports, self.options.unconst_ops_thres), records

    def _build(
        self, partitioner: Partitioner, engine: Engine | str, samples: Samples, examples_key: str | None
    ) -> tuple[list[Group], list[tuple[Piece, Built]], list[str]]:
        groups = partitioner.partition()
        if self.options.require_full_compilation:  # Say so before the time is spent on building.
            require_full(describe(partitioner, groups, "", "", 0))
        if isinstance(engine, str):
            return groups, [], []
        builder = Builder(engine, self.verifier if self.options.verify else None, self.cache, examples_key)
        kept = self.previous and refit.refit(
            partitioner, builder, self.previous, samples, self.notes, brief=self.brief
        )
        if kept:
            self.notes += add_standbys(partitioner, builder, kept[1], samples, self.stage)
            return *kept, []
        bisector = Bisector(partitioner, builder, samples, self.stage)
        tuner = Autotuner(partitioner, builder, samples, self.stage) if self.options.autotune else None
        with tuner.building_rivals(groups) if tuner else contextlib.nullcontext():
            groups, engines = bisector.run()
        self.notes += bisector.notes
        if tuner:
            groups, engines = tuner.run(groups, engines)
            self.notes += tuner.notes
        self.notes += add_standbys(partitioner, builder, engines, samples, self.stage)
        self.notes += [
            f"{built.engine.name}: {built.executable.summary}"
            for _, built in engines
            if built.executable.summary
        ]
        return groups, engines, bisector.failures

    def _finish(
        self,
        trace: Trace,
        partitioner: Partitioner,
        label: str,
        first_index: int,
        groups: list[Group],
        engines: list[tuple[Piece, Built]],
    ) -> tuple[list[Segment], Program]:
        name = TORCH if isinstance(self.engine, str) else self.engine.name
        segments = describe(partitioner, groups, name, label, first_index)
        parts = []
        for segment, (piece, built) in zip([s for s in segments if s.engine != TORCH], engines, strict=True):
            segment.check, segment.build_seconds, segment.cached = built.check, built.seconds, built.cached
            # Without standalone plans the caller hosts the constants, once for all of its parts.
            place = _host if built.engine.standalone_plans else _same_device
            hosted = with_constants_on(piece.graph, place)
            segment.engine = built.engine.name
            parts.append(self._part(built, hosted))
        pieces = (piece for piece, _ in engines)
        graph = assemble(
            partitioner, [next(pieces) if group.lowered else group for group in groups], self.device
        )
        program = Program(
            graph,
            parts,
            trace.signature,
            trace.outputs,
            self.device,
            use_cuda_graph=self.options.use_cuda_graph,
            needs_dense=stride_dependent_inputs(trace.graph),
            views=trace.views,
        )
        program.partition = refit.record(partitioner, groups, [built for _, built in engines])
        return segments, program

    def _part(self, built: Built, graph: fx.GraphModule | None) -> Part:
        engine, standby = built.engine, self._part(built.standby, None) if built.standby else None
        return Part(engine.name, engine.version(), built.plan, built.executable, graph, self.device, standby)

    def _examples_key(self, trace: Trace, samples: Samples) -> str | None:
        """A digest of the reference and of the values that it is run on, where verdicts are cached."""
        if isinstance(self.engine, str) or not (self.options.verify and self.cache):
            return None
        return key_of(trace.graph, self.engine, *(key_for(self.engine, sample) for sample in samples))

    def _claim(
        self, examples_key: str | None, program: Program, engines: Sequence[Built]
    ) -> tuple[str, str] | None:
        """The subject and the evidence of the program's verdict in the cache."""
        if isinstance(self.engine, str) or not (examples_key and engines):
            return None
        subject = key_of(program.graph, self.engine, *(built.key for built in engines))
        return subject, examples_key + "".join(plan_digest(built.plan) for built in engines)

    def _check(self, trace: Trace, program: Program, samples: Samples) -> Check:
        if self.brief or not self.options.verify:
            return Check()
        self.stage("verifying")
        return self.verifier.graph(trace.graph, program.bind(lambda part: part.session()), samples)

    def _faulty_pass(self, trace: Trace, passes: Sequence[Pass], context: PassContext) -> Pass | None:
        """The first pass after which the graph, run in PyTorch, no longer matches the captured one."""
        graph: fx.GraphModule = trace.graph
        for one in passes:
            if one is mark_ranges:
                continue
            self.stage(f"checking pass {one.__name__}")
            graph, _ = run_passes(graph, [one], context)
            run: Any = functools.partial(ir.execute, graph)
            if self.verifier.graph(trace.graph, run, context.samples).verdict == "mismatch":
                return one
        return None


def _host(node: fx.Node) -> torch.device:
    return torch.device("cpu")


def _same_device(node: fx.Node) -> torch.device:
    return ir.attribute(node).device


def require_full(segments: Sequence[Segment]) -> None:
    """Raise the error of `require_full_compilation` if any op stays in PyTorch."""
    left = dict.fromkeys(
        f"  {op.name}: {op.reason}" for s in segments if s.engine == TORCH for op in s.details
    )
    if left:
        raise PorosError(
            "require_full_compilation is set, but these ops stay in PyTorch:\n" + "\n".join(left)
        )
