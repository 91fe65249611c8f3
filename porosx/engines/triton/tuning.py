"""Choose among each layer's candidates, tile sizes and library calls, by timing them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import fx

from porosx.cuda import timing
from porosx.cuda.driver import empty_cache
from porosx.engines.triton import planner
from porosx.engines.triton.compiler import KernelCompiler, digest_of
from porosx.engines.triton.executor import TritonExecutable
from porosx.engines.triton.plan import Kernel, Plan, Target
from porosx.engines.triton.pool import pool
from porosx.engines.triton.recorder import AtenCall, Launch, Recorder, Work
from porosx.engines.triton.refit import Choices
from porosx.errors import EngineError

_LIBRARY_HANDICAP = 1.04
"""A library's kernel overlaps with neither of its neighbours, which timing it alone does not show."""
_LARGE = 32 << 20  # bytes
_SHORTLISTED, _SHORTLIST = ("gemm", "attention"), 2
"""These kernels take several times as long to compile as others, and are offered with the likeliest first."""
_rankings: dict[tuple[torch.device, Target, bool], dict[Hashable, list[Hashable]]] = {}
"""Parts of one model, and models of one family, have many layers in common."""
_called: set[Hashable] = set()
"""The libraries' ops that have been timed."""


class _AsOffered(dict[Any, list[Hashable]]):
    """Rankings with no timing. A problem lists its candidates."""

    def __contains__(self, problem: object) -> bool:
        return True

    def __missing__(self, problem: Any) -> list[Hashable]:
        return self.setdefault(problem, list(problem[1:]))


def build(
    graph: fx.GraphModule,
    target: Target,
    device: torch.device,
    compiler: KernelCompiler | None = None,
    old: Plan | None = None,
    exhaustive: bool = True,
) -> Plan:
    """The plan of a fused graph. If `untimed`, or without a GPU, each layer takes the first that fits.

    Only what differs from the `old` plan is tuned and compiled. Unless it is `exhaustive`, a layer times
    only the kernels on some layer's shortlist.
    """
    rankings, earlier = _rankings.setdefault((device, target, exhaustive), {}), old.choices if old else {}
    if graph.meta.get("untimed"):
        rankings = _AsOffered()
    if device.type == "cuda" and not old:
        pool.get().start()
    compiler = compiler or KernelCompiler(target, old.kernels if old else ())
    sizes = graph.meta.get("sizes")
    terms, ratios = (dict(sizes.terms), sizes.ratios.clone()) if sizes else ({}, torch.empty(0))
    while True:
        if sizes:  # Or the size table, and so each kernel, would depend on which candidates were tried.
            sizes.terms, sizes.ratios = dict(terms), ratios.clone()
        choices: Any = Choices(rankings, earlier)
        recorder = Recorder(target, device, choices, sizes)
        schedule = planner.record(graph, recorder)
        if recorder.untuned:  # A choice may change a layout, and with it a later problem.
            rankings |= _rank(recorder, compiler, exhaustive)
            continue
        compiled = compiler.compile(one for one in recorder.work if isinstance(one, Launch))
        failed = {one.choice: reason for one, reason in compiled.items() if isinstance(reason, str)}
        if not failed:
            plan = planner.assemble(recorder, schedule, _usable(compiled))
            plan.choices = choices.made
            return plan
        if earlier:
            earlier = {}
            continue
        for choice, reason in failed.items():
            if choice is None or len(rankings.get(choice[0], ())) < 2:
                raise EngineError(reason)
            rankings[choice[0]].remove(choice[1])


def _usable(compiled: dict[Launch, Kernel | str]) -> dict[Launch, Kernel]:
    return {launch: kernel for launch, kernel in compiled.items() if not isinstance(kernel, str)}


def kernels_to_time(recorder: Recorder, compiler: KernelCompiler, exhaustive: bool) -> dict[Launch, Kernel]:
    """Those of the untuned candidates that are compiled, and fit. What one layer compiles, all may time."""
    launches, wanted = [], set[str]()
    for problem, candidates in recorder.untuned.items():
        kinds = Counter[object]()
        for name, work in candidates.items():
            own = [one for one in work if isinstance(one, Launch)]
            kinds[kind := (type(name), len(own) < len(work))] += 1
            launches += own
            if exhaustive or kinds[kind] <= _SHORTLIST or cast(Any, problem)[0][0] not in _SHORTLISTED:
                wanted.update(map(digest_of, own))
    return _usable(compiler.compile(one for one in launches if digest_of(one) in wanted))


def _rank(recorder: Recorder, compiler: KernelCompiler, exhaustive: bool) -> dict[Hashable, list[Hashable]]:
    if recorder.device.type != "cuda":
        return {problem: list(candidates) for problem, candidates in recorder.untuned.items()}
    kernels, rankings = kernels_to_time(recorder, compiler, exhaustive), {}
    for problem, candidates in recorder.untuned.items():
        fitting = {
            name: work
            for name, work in candidates.items()
            if all(isinstance(one, AtenCall) or one in kernels for one in work)
        }
        seconds = _time(recorder, fitting, kernels)
        rankings[problem] = sorted(candidates, key=lambda name: seconds.get(name, torch.inf))
    return rankings


def _time(
    recorder: Recorder, candidates: dict[Hashable, list[Work]], kernels: dict[Launch, Kernel]
) -> dict[Hashable, float]:
    device = recorder.device
    plans = {name: planner.assemble_alone(recorder, work, kernels) for name, work in candidates.items()}
    size = max((plan.arena_bytes for plan in plans.values()), default=0)
    # On zeros a GPU draws less power, and so runs at a clock that real data would not let it keep.
    arena = torch.empty(size // 2, dtype=torch.float16, device=device).uniform_(
        -1, 1, generator=torch.Generator(device)
    )
    runs: dict[Hashable, Callable[[], object]] = {}
    with timing.on_private_stream(device):
        for name, plan in plans.items():
            run = functools.partial(TritonExecutable(plan, device).session(arena.view(torch.uint8)), [])
            if new := {one.op for one in candidates[name] if isinstance(one, AtenCall)} - _called:
                _called.update(new)
                empty_cache()  # A library keeps its workspace, which would pin a larger free block.
            try:
                run()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # A library may have no kernel for these sizes.
                continue
            runs[name] = run
    seconds = timing.measure(list(runs.values()), device, replayed=True, calls=3 if size > _LARGE else 8)
    handicaps = (
        _LIBRARY_HANDICAP if any(isinstance(one, AtenCall) for one in candidates[name]) else 1
        for name in runs
    )
    return {name: time * handicap for name, time, handicap in zip(runs, seconds, handicaps, strict=True)}
