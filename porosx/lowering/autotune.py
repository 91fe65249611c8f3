"""Time the engines on the parts of each segment, and keep the plan that is fastest as a whole."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, pairwise

from torch import fx

from porosx import ir
from porosx.cuda.timing import measure
from porosx.engines import Engine, engine_classes
from porosx.lowering.bisection import can_take
from porosx.lowering.build import Builder, Built, Samples, prepare
from porosx.lowering.cache import Entry, key_of
from porosx.partition import Group, Partitioner, Piece
from porosx.process import meanwhile
from porosx.report.flops import flops
from porosx.report.records import TORCH, Check

MAX_PARTS = 4
_LEAST_SHARE = 0.1  # Of the arithmetic, on each side of a cut.
_WORTH = 0.97  # A plan must beat the one in hand by more than the noise of timing.

_CLOSE = 1.15  # An engine that is further behind on the whole is not tried on the parts.
_SECONDS = 2  # Of timing, long enough to find quiet moments on a GPU that others use too.

Plan = list[tuple[int, int, str]]
"""Runs of a segment's nodes, as start, end and engine."""


def cut_points(partitioner: Partitioner, nodes: Sequence[fx.Node], parts: int = MAX_PARTS) -> list[int]:
    """Up to `parts - 1` positions across which one tensor passes, that share the arithmetic most evenly."""
    position = {node: index for index, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 2)
    for node, index in position.items():
        readers = [position[user] for user in partitioner.dag.succ[node] if user in position]
        changes[index + 1] += 1
        changes[max(readers, default=index) + 1] -= 1
    live = list(accumulate(changes))
    work = [0, *accumulate(flops(node) for node in nodes)]
    inner = (i for i in range(1, len(nodes)) if _LEAST_SHARE < work[i] / (work[-1] or 1) < 1 - _LEAST_SHARE)
    narrow = [i for i in inner if live[i] == 1 and ir.is_product(nodes[i])]
    nearest = (
        min(narrow, key=lambda i: abs(work[i] - work[-1] * k / parts), default=0) for k in range(1, parts)
    )
    return sorted(set(nearest) - {0})


class Autotuner:
    def __init__(
        self, partitioner: Partitioner, builder: Builder, samples: Samples, stage: Callable[[str], None]
    ) -> None:
        self.partitioner, self.first, self.samples, self.stage = partitioner, builder, samples, stage
        self.device = device = builder.engine.device
        rivals = (
            cls(builder.engine.options, device) for cls in engine_classes() if device.type in cls.devices
        )
        usable = [engine for engine in rivals if engine.unavailable() is None]
        self.builders = {e.name: dataclasses.replace(builder, engine=e) for e in usable}
        self.builders[builder.engine.name] = builder
        self.notes: list[str] = []
        self._begun: dict[tuple[fx.Node, ...], _SegmentSearch] = {}

    def building_rivals(self, groups: Sequence[Group]) -> contextlib.AbstractContextManager[None]:
        """Within it, the time that the first engine waits for its library goes to building the others."""

        def build() -> None:
            for group in groups:
                if group.lowered and not self.first.engine.far_slower(group.nodes):
                    search = self._begun[tuple(group.nodes)] = _SegmentSearch(self, group.nodes)
                    search.build_rivals(self.first.engine.name)

        return (
            meanwhile(build, only_then=True) if self.first.engine.builds_aside else contextlib.nullcontext()
        )

    def run(
        self, groups: list[Group], engines: list[tuple[Piece, Built]]
    ) -> tuple[list[Group], list[tuple[Piece, Built]]]:
        """The partition with each group split and given to engines as measured."""
        tuned_groups: list[Group] = []
        tuned_engines: list[tuple[Piece, Built]] = []
        pending = iter(engines)
        for group in groups:
            held = [next(pending)] if group.lowered else []
            if group.lowered or self._only_declined(group):
                search = self._begun.pop(tuple(group.nodes), None) or _SegmentSearch(self, group.nodes)
                held = search.fastest(held[0][1] if held else None) or held
            tuned_groups += [Group(piece.nodes, True) for piece, _ in held] or [group]
            tuned_engines += held
        self._begun.clear()
        return tuned_groups, tuned_engines

    def _only_declined(self, group: Group) -> bool:
        """Whether the ops are in PyTorch for want of a converter, and not by the user's choice."""
        ops = [node for node in group.nodes if ir.origin(node) and not ir.is_getitem(node)]
        return bool(ops) and all(self.first.engine.supports(node) for node in ops)

    def can_take(self, name: str, nodes: Sequence[fx.Node]) -> bool:
        return can_take(self.partitioner, self.builders[name].engine, nodes)


class _SegmentSearch:
    """The search over one group."""

    def __init__(self, tuner: Autotuner, nodes: list[fx.Node]) -> None:
        self._tuner, self._nodes = tuner, nodes
        self._built: dict[tuple[int, int, str], Built | None] = {}
        self._pieces: dict[tuple[int, int], tuple[Piece, Callable[[], Samples]]] = {}

    def build_rivals(self, held: str) -> list[str]:
        """Build the whole group with each engine but the one named. Returns notes on those left out."""
        count, notes = len(self._nodes), []
        for name, builder in self._tuner.builders.items():
            if name == held or (0, count, name) in self._built:
                continue
            if why := self._not_worth_building(builder.engine):
                notes.append(f"autotune, {self._label(0, count)}: {name} was not tried, since {why}")
            else:
                self._build(0, count, name)
        return notes

    def fastest(self, held: Built | None) -> list[tuple[Piece, Built]]:
        """The engines of the best plan; none if that is PyTorch. `held` is the engine that the group has."""
        self._default: Plan = [(0, len(self._nodes), held.engine.name if held else TORCH)]
        self._built[self._default[0]] = held
        first = self._tuner.first
        key = key_of(
            self._piece(0, len(self._nodes))[0].graph, first.engine, "autotune", *self._tuner.builders
        )
        if known := first.cache and first.cache.get(key):
            plan, notes = json.loads(known.plan)
        else:
            notes = []
            plan = self._search(notes)
            if first.cache:
                first.cache.put(key, Entry(json.dumps([plan, notes]).encode(), None, Check()))
        self._tuner.notes += notes
        engines = [(self._piece(start, end)[0], self._build(start, end, name)) for start, end, name in plan]
        complete = [(piece, built) for piece, built in engines if built]
        return complete if len(complete) == len(engines) else []

    def _search(self, notes: list[str]) -> Plan:
        tuner, count = self._tuner, len(self._nodes)
        if not any(tuner.can_take(name, self._nodes) for name in tuner.builders):
            return self._default
        notes += self.build_rivals(self._default[0][2])
        wholes: list[Plan] = [
            [(0, count, name)] for name in tuner.builders if self._built.get((0, count, name))
        ]
        times = self._time([self._default, *(plan for plan in wholes if plan != self._default)])
        close = [plan[0][2] for seconds, plan in times if seconds <= _CLOSE * min(times)[0]]
        # For dynamic shapes, compiling each part again takes Inductor minutes.
        static = all(ir.is_static(tensor) for node in self._nodes for tensor in ir.tensors(node))
        best = _fastest(times)
        if len(close) > 1 and static and self._default[0][2] != TORCH:
            seconds, mixed = self._mix(close, notes)
            if len(mixed) > 1 and seconds < min(times)[0]:
                again = self._time([best, mixed])
                times, best = [*(one for one in times if one[1] != best), *again], _fastest(again)
        notes.append(f"autotune, {self._label(0, count)}: {_listing(times)}; kept {_name(best)}")
        return best

    def _not_worth_building(self, engine: Engine) -> str | None:
        if engine.recompiles(self._nodes):
            return "with these dynamic sizes it compiles again while serving"
        rivals = [built.executable for built in self._built.values() if built]
        reasons = (engine.cannot_beat(rival, self._nodes) for rival in rivals)
        return next(filter(None, reasons), engine.far_slower(self._nodes) if rivals else None)

    def _mix(self, names: Sequence[str], notes: list[str]) -> tuple[float, Plan]:
        """The plan in which each part has the engine that is fastest on it, after the sum of their times."""
        cuts = cut_points(self._tuner.partitioner, self._nodes)
        winners, total = [], 0.0
        for start, end in pairwise([0, *cuts, len(self._nodes)]) if cuts else ():
            times = self._time([[(start, end, name)] for name in names])
            total += min(times)[0] if times else 0.0
            notes.append(f"autotune, {self._label(start, end)}: {_listing(times)}")
            winners.append((start, end, min(times)[1][0][2] if times else self._default[0][2]))
        runs = (list(run) for _, run in groupby(winners, key=lambda winner: winner[2]))
        return total, [(run[0][0], run[-1][1], run[0][2]) for run in runs]

    def _piece(self, start: int, end: int) -> tuple[Piece, Callable[[], Samples]]:
        if (start, end) not in self._pieces:
            tuner = self._tuner
            (self._pieces[start, end],) = prepare(
                tuner.partitioner, [self._nodes[start:end]], tuner.samples, tuner.device
            )
        return self._pieces[start, end]

    def _build(self, start: int, end: int, name: str) -> Built | None:
        if (start, end, name) not in self._built:
            self._tuner.stage(f"autotune: building {self._label(start, end)} with {name}")
            able = self._tuner.can_take(name, self._nodes[start:end])
            built = self._tuner.builders[name].build(*self._piece(start, end)) if able else None
            self._built[start, end, name] = built if isinstance(built, Built) else None
        return self._built[start, end, name]

    def _time(self, plans: Sequence[Plan]) -> list[tuple[float, Plan]]:
        """Seconds for each plan that builds. Every engine pays for its own changes of layout at its edges."""
        wanted = {run for plan in plans for run in plan}
        for run, idle in self._built.items():
            if idle and run not in wanted:
                idle.executable.release_idle()
        runnable = [plan for plan in plans if all(run[2] == TORCH or self._build(*run) for run in plan)]
        work = []
        for plan in runnable:
            steps = []
            for start, end, name in plan:
                (piece, samples), built = self._piece(start, end), self._built[start, end, name]
                session = built.executable.session() if built else functools.partial(ir.execute, piece.graph)
                steps.append(functools.partial(session, samples()[-1]))
            work.append(lambda steps=steps: [step() for step in steps])
        self._tuner.stage("autotune: timing")
        replayed = self._tuner.device.type == "cuda" and self._tuner.first.engine.options.use_cuda_graph
        return list(zip(measure(work, self._tuner.device, replayed, 1, _SECONDS), runnable, strict=True))

    def _label(self, start: int, end: int) -> str:
        origins = [origin for node in self._nodes[start:end] if (origin := ir.origin(node))]
        ends = dict.fromkeys(origin.module or origin.op for origin in (*origins[:1], *origins[-1:]))
        return " to ".join(ends)


def _fastest(times: Sequence[tuple[float, Plan]]) -> Plan:
    least, best = times[0]
    for seconds, plan in times:
        if seconds < _WORTH * least:
            least, best = seconds, plan
    return best


def _name(plan: Plan) -> str:
    return " + ".join(name for _, _, name in plan)


def _listing(times: Sequence[tuple[float, Plan]]) -> str:
    return ", ".join(f"{_name(plan)} {seconds * 1e3:.3f} ms" for seconds, plan in times)
