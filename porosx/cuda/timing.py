"""Time several functions against each other, directly or as CUDA graphs, as they would run when served."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from porosx.cuda import driver
from porosx.cuda.copies import with_kernels_only
from porosx.process import timing

_ROUNDS, _MAX_ROUNDS = 7, 60
_HEAD_START = 400_000
"""Cycles for which the GPU idles before a round, so that the host has queued it all by then."""
Work = Sequence[Callable[[], Any]]


def measure(
    work: Work, device: torch.device, replayed: bool, calls: int = 1, seconds: float = 0
) -> list[float]:
    """The seconds of each, over interleaved rounds.

    `replayed` times CUDA graphs of so many `calls`, in rounds that are spread over at least `seconds`.
    """
    if not replayed:
        return _wall_clock(work, device)
    with _as_graphs(work, device, calls) as functions:
        rounds: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = []
        end = time.perf_counter() + seconds
        while len(rounds) < _ROUNDS or time.perf_counter() < end:
            rounds.append([_between_events(function) for function in functions])
            time.sleep(seconds / _MAX_ROUNDS)
    # Another process on the GPU can only add to a time, so the least is the best estimate.
    return [
        min(start.elapsed_time(end) for start, end in pairs) / 1e3 / calls
        for pairs in zip(*rounds, strict=True)
    ]


def least_seconds(
    prepare: Callable[[], Callable[[], Any]], device: torch.device, calls: int, seconds: float
) -> float:
    """The quickest of up to `calls` calls of what `prepare` returns, stopping once `seconds` are spent.

    The first call may be cold, so a second follows unless the first took five times that long.
    """
    times: list[float] = []
    while len(times) < calls and sum(times) < seconds * (5 if len(times) == 1 else 1):
        function = prepare()
        _wait(device)
        with timing() if times else contextlib.nullcontext():  # The first call shows whether it draws.
            start = time.perf_counter()
            function()
            _wait(device)
            times.append(max(time.perf_counter() - start, 1e-9))
    return min(times)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _between_events(function: Callable[[], Any]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(_HEAD_START)
    function()  # The work before it has left the caches cold.
    start.record()
    function()
    end.record()
    return start, end


def _wall_clock(work: Work, device: torch.device, calls: int = 10) -> list[float]:
    rounds: list[list[float]] = [[] for _ in work]
    for _ in range(_ROUNDS):
        for function, seconds in zip(work, rounds, strict=True):
            function()
            _wait(device)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            _wait(device)
            seconds.append((time.perf_counter() - start) / calls)
    return [statistics.median(seconds) for seconds in rounds]


@contextlib.contextmanager
def on_private_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """The one that is timed on. Each other stream would keep a cuBLAS workspace of its own."""
    stream = driver.take_stream(device.index)
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield stream
    finally:
        stream.synchronize()
        driver.return_stream(stream)


@contextlib.contextmanager
def _as_graphs(work: Work, device: torch.device, calls: int) -> Iterator[Work]:
    pool = driver.MemoryPool(device.index)

    def recorded(function: Callable[[], Any]) -> Callable[[], Any]:
        def repeated() -> None:
            for _ in range(calls):
                function()

        function()
        try:
            graph = with_kernels_only(driver.Graph(repeated, pool)).instantiate()
            return functools.partial(graph.launch, stream.cuda_stream)
        except RuntimeError:  # It would run directly when served, too.
            return repeated

    try:
        with on_private_stream(device) as stream:
            yield [recorded(function) for function in work]
    finally:
        pool.release()
