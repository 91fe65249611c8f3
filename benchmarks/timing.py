"""Short timing loops."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.models import Inputs

_ROUNDS = 5
_TURNS = 30
_SPIN_SECONDS = 0.15
"""The last model's threads keep the cores busy for a while, waiting for more work."""
_DRAIN_SECONDS = 1
_BURST = 10
"""Few enough calls that the driver's queue does not fill and hold the host up."""


@dataclass
class Timing:
    milliseconds: float
    """A call, in a stream of calls: the median of several rounds."""
    host_microseconds: float
    """Until a call returns, without waiting for the GPU: the mean of a burst that follows a wait."""
    median_host_microseconds: float
    """The same for the median call, which leaves out the first ones, on a core that has been idle."""


def wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def await_idle_gpu() -> None:
    """Stopped jobs may have queued much work. Until it is done, ours has to wait for its turns."""
    quick, deadline = 0, time.perf_counter() + _DRAIN_SECONDS
    while torch.cuda.is_initialized() and quick < 30 and (start := time.perf_counter()) < deadline:
        torch.cuda._sleep(200_000)
        wait()
        quick = quick + 1 if time.perf_counter() - start < 6e-4 else 0


@torch.no_grad()
def measure(model: Callable[..., Any], calls: Sequence[Inputs], seconds: float) -> Timing:
    """Time a warm `model` for about `seconds`, taking `calls` in turn."""
    arguments = itertools.cycle([((), each) if isinstance(each, dict) else (each, {}) for each in calls])

    def loop(count: int) -> tuple[list[float], float]:
        wait()
        ends = [time.perf_counter()]
        for args, kwargs in itertools.islice(arguments, count):
            model(*args, **kwargs)
            ends.append(time.perf_counter())
        wait()
        total = time.perf_counter() - ends[0]
        return [after - before for before, after in itertools.pairwise(ends)], total / count

    await_idle_gpu()
    loop(1)
    count = max(1, round(seconds / _ROUNDS / loop(2)[1]))
    rounds = [loop(count) for _ in range(_ROUNDS)]
    bursts = [loop(_BURST) for _ in range(_ROUNDS)] if count > 2 * _BURST else rounds
    return Timing(
        1e3 * statistics.median(total for _, total in rounds),
        1e6 * statistics.median(statistics.mean(hosts) for hosts, _ in bursts),
        1e6 * statistics.median(host for hosts, _ in bursts for host in hosts),
    )


def in_turns(models: Sequence[Callable[..., Any]], calls: Sequence[Inputs], seconds: float) -> list[float]:
    """Each model's milliseconds over many turns of `seconds`, so that a drifting CPU slows all alike."""

    def turn(model: Callable[..., Any]) -> float:
        time.sleep(_SPIN_SECONDS)
        return measure(model, calls, seconds).milliseconds

    turns = [[turn(model) for model in models] for _ in range(_TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]
