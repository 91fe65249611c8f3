"""A program with new weights, from the tape of its passes: no pass runs, and nothing is partitioned."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

from porosx import ir
from porosx.engines import Engine
from porosx.ir.aliasing import is_random, is_unknown
from porosx.ir.captured import Trace
from porosx.ir.tape import ReplayError, Tape
from porosx.lowering.build import Samples
from porosx.lowering.refit import Refitted, build_refitted, engine_of, hosting_constants
from porosx.passes.manager import Pass
from porosx.passes.user_pass import UserPass
from porosx.report.records import TORCH, Check, PassRecord, Segment
from porosx.runtime.program import Part, Program, with_tensors


@dataclass(frozen=True)
class Recording:
    """What lowering a graph has given, but for the weights."""

    tape: Tape
    """From `inputs_of` the trace to the constants of the program's graph, and then of each part's."""
    captured: fx.GraphModule
    """With no values in its constants."""
    passes: Sequence[Pass]
    segments: list[Segment]
    records: list[PassRecord]

    @staticmethod
    def of(
        tape: Tape,
        trace: Trace,
        passes: Sequence[Pass],
        segments: list[Segment],
        records: list[PassRecord],
    ) -> Recording:
        captured = with_tensors(trace.graph, itertools.repeat(torch.empty(0)))
        captured.meta = {"fake_mode": ir.fake_mode(trace.graph)}  # The rest may hold weights.
        return Recording(tape, captured, passes, segments, records)


def is_replayable(trace: Trace, passes: Sequence[Pass]) -> bool:
    """Not with the user's code, which may read weights in any way, nor with state or random draws."""
    if trace.views or ir.state(trace.graph) or any(isinstance(one, UserPass) for one in passes):
        return False
    return not any(is_unknown(node) or is_random(node) for node in ir.calls(trace.graph))


def inputs_of(trace: Trace, samples: Samples) -> list[torch.Tensor]:
    return [*ir.constants(trace.graph), *itertools.chain(*samples)]


def fits(program: Program) -> bool:
    """Whether it has a recording, and no engine that needs a check of its own, as a standby does."""
    return program.recording is not None and not any(part.standby for part in program.parts)


def replay(
    trace: Trace,
    samples: Samples,
    old: Program,
    first: Engine,
    notes: list[str],
    pending: contextlib.ExitStack,
) -> tuple[Program, list[Segment]]:
    """The parts' constants reach the host when `pending` closes. Raises `ReplayError`."""
    recording, engines = old.recording, [engine_of(part, first) for part in old.parts]
    for part, engine in zip(old.parts, engines, strict=True):
        if not engine.refittable or engine.unavailable() or engine.version() != part.version:
            raise ReplayError(f"{engine.name} engines have to be built anew")
    constants = iter(recording.tape.replay(inputs_of(trace, samples)))
    graph = with_tensors(old.graph, constants)
    graphs = [with_tensors(part.graph, constants) for part in old.parts if part.graph]
    pending.enter_context(hosting_constants(graphs, old.device))
    segments = [
        dataclasses.replace(one, check=Check(), cached=False, milliseconds=None) for one in recording.segments
    ]
    lowered, parts, lines = [one for one in segments if one.engine != TORCH], [], list[str]()
    for part, new, engine, care, segment in zip(
        old.parts, graphs, engines, old.partition["care"], lowered, strict=True
    ):
        built = build_refitted(Refitted(new, list, None, part, part.graph, True, False), engine, care, lines)
        if isinstance(built, str):
            raise ReplayError(built)
        segment.build_seconds = built.seconds
        parts.append(Part(part.engine, part.version, built.plan, built.executable, new, old.device))
    notes += [line for line in dict.fromkeys(lines) if line not in notes]
    program = old.with_graphs(graph, parts, None)
    program.recording = recording
    return program, segments
