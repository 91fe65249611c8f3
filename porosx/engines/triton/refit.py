"""Plan a graph with new constants, from the choices and the kernels of its last plan.

It serves where the engine has no tape, or a guard of its tape fails. All the host code runs again, so
nothing that follows from a constant's value can be stale. A kernel is reused only for a launch that would
compile to it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import fx

from porosx.engines.triton import planner
from porosx.engines.triton.compiler import digest_of
from porosx.engines.triton.plan import Plan
from porosx.engines.triton.recorder import Launch, Recorder
from porosx.errors import EngineError


class Choices:
    """A recorder's rankings, in which the winners of an `earlier` plan come first."""

    def __init__(self, rankings: Mapping[Hashable, Sequence[Hashable]], earlier: Mapping[str, int]) -> None:
        self._rankings, self._earlier = rankings, earlier
        self.made: dict[str, int] = {}
        """For `Plan.choices`."""

    def __contains__(self, problem: Hashable) -> bool:
        return problem in self._rankings or _name(problem) in self._earlier

    def get(self, problem: Hashable, candidates: Sequence[Hashable]) -> Sequence[Hashable]:
        if problem not in self:
            return candidates
        name = _name(problem)  # A problem lists its candidates, so a place among them keeps its meaning.
        place = self._earlier.get(name)
        self.made[name] = candidates.index(self._rankings[problem][0]) if place is None else place
        return [candidates[self.made[name]]]


def _name(problem: Hashable) -> str:
    return xxhash.xxh3_64_hexdigest(repr(problem).encode())


def refit(graph: fx.GraphModule, old: Plan, device: torch.device) -> Plan:
    """The plan of a fused graph, with nothing timed or compiled. Raises `EngineError` if that cannot be."""
    known = {kernel.digest: kernel for kernel in old.kernels}
    if "" in known:
        raise EngineError("the plan does not say what its kernels were compiled from")
    choices: Any = Choices({}, old.choices)
    recorder = Recorder(old.target, device, choices, graph.meta.get("sizes"))
    schedule = planner.record(graph, recorder)
    if recorder.untuned:
        raise EngineError("a layer has changed, and had to be tuned")
    digests = {one: digest_of(one) for one in recorder.work if isinstance(one, Launch)}
    if changed := [launch for launch, digest in digests.items() if digest not in known]:
        raise EngineError(f"the code of the kernel {changed[0].kernel.fn.__name__} has changed")
    plan = planner.assemble(recorder, schedule, {one: known[digest] for one, digest in digests.items()})
    plan.choices = choices.made
    return plan
