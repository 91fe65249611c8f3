"""Time pieces of work against each other, as they would run when served."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from porosx.engines import cuda

_ROUNDS, _CALLS = 7, 10


def measure(work: Sequence[Callable[[], Any]], device: torch.device, replayed: bool) -> list[float]:
    """The median seconds of each, over interleaved rounds. `replayed` times them as CUDA graphs."""

    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    with _as_graphs(work, device) if replayed else contextlib.nullcontext(work) as functions:
        rounds: list[list[float]] = [[] for _ in functions]
        for _ in range(_ROUNDS):
            for function, seconds in zip(functions, rounds, strict=True):
                function()
                wait()
                start = time.perf_counter()
                for _ in range(_CALLS):
                    function()
                wait()
                seconds.append((time.perf_counter() - start) / _CALLS)
    return [statistics.median(seconds) for seconds in rounds]


@contextlib.contextmanager
def _as_graphs(work: Sequence[Callable[[], Any]], device: torch.device) -> Iterator[list[Callable[[], Any]]]:
    stream, pool = cuda.take_stream(device.index), cuda.MemoryPool(device.index)
    stream.wait_stream(torch.cuda.current_stream())

    def recorded(function: Callable[[], Any]) -> Callable[[], Any]:
        function()
        try:
            return functools.partial(cuda.Graph(function, pool).instantiate().launch, stream.cuda_stream)
        except RuntimeError:  # It would run directly when served, too.
            return function

    try:
        with torch.cuda.stream(stream):
            yield [recorded(function) for function in work]
    finally:
        stream.synchronize()
        pool.release()
        cuda.return_stream(stream)
