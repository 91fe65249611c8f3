"""Measure the time of each segment in a call."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import Call
from porosx.ir import engine_call
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, serve
from porosx.runtime.program import Program
from porosx.runtime.stats import Stats

_WARM_UP, _RUNS = 3, 15


def profile(compiled: Compiled, report: Report, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Set `milliseconds` of each segment that the call runs, to its median over several calls."""
    elapsed: dict[int, float] = defaultdict(float)
    regions = [
        replace(region, programs=[_Timed(p, elapsed) for p in region.programs]) for region in compiled.regions
    ]
    forward = serve(replace(compiled, regions=regions), Stats(), "error")
    samples: dict[int, list[float]] = defaultdict(list)
    for run in range(_WARM_UP + _RUNS):
        elapsed.clear()
        with compiled.graphs_preserved() if compiled.shell is None else compiled.preserved():
            Call(args, kwargs).clone().run(forward)
        for index, seconds in elapsed.items():
            samples[index] += [seconds] if run >= _WARM_UP else []
    for index, segment in enumerate(report.segments):
        segment.milliseconds = 1e3 * statistics.median(samples[index]) if samples[index] else None


class _Timed(Program):
    """The same program, run a segment at a time, with a wait for the device between segments."""

    def __init__(self, program: Program, elapsed: dict[int, float]) -> None:
        self.__dict__.update(program.__dict__)
        self.capture_blocker = "it is being timed"
        self._elapsed = elapsed

    def bind(
        self, session: Callable[[Any], Any], *, forked: bool = False
    ) -> Callable[[Sequence[torch.Tensor]], Sequence[Any]]:
        sessions = [session(part) for part in self.parts]

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            current, since = None, 0.0

            def switch(segment: int | None) -> None:
                nonlocal current, since
                if self.device.type == "cuda":
                    torch.cuda.current_stream(self.device).synchronize()
                now = time.perf_counter()
                if current is not None:
                    self._elapsed[current] += now - since
                current, since = segment, now

            def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
                if node.meta.get("segment", current) != current:
                    switch(node.meta["segment"])
                if node.target is engine_call:
                    return sessions[args[0]](args[1])
                return node.target(*args, **kwargs)  # type: ignore[operator]

            results = ir.execute(self.graph, inputs, step)
            switch(None)
            return results

        return run
