"""Timing variants in turns, so that a change in the machine's load or clock reaches them all alike."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from porosx.calls.signature import Call
from porosx.calls.structure import map_tensors

_ROUNDS = 10
_FEWEST_RUNS = 5
_WARM_UPS = 5
_SHORT = 0.05  # Seconds. A longer call is not disturbed by what ran before it.


@dataclass(frozen=True)
class Restoring:
    """A model whose state is restored after each call. It may have room for only one, as a cache does."""

    function: Callable[..., Any]
    preserved: Callable[[], AbstractContextManager[Any]]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.preserved():  # A result may be the state itself.
            return map_tensors(torch.clone, self.function(*args, **kwargs))


class Timer:
    """The latencies of one variant, in seconds. A call ends when its result is ready on the device."""

    def __init__(self, function: Callable[..., object], calls: Sequence[Call], device: torch.device) -> None:
        self.latencies: list[float] = []
        self.error: Exception | None = None
        self._model = function if isinstance(function, Restoring) else Restoring(function, nullcontext)
        self._calls, self._device = itertools.cycle(calls), device

    def turns(self, runs: int, seconds: float) -> Iterator[None]:
        """Warm up, then measure `runs` calls, or fewer if they outlast `seconds`. Yields after each turn."""
        try:
            typical = self._call()
            for _ in range(min(_WARM_UPS, int(seconds / typical))):
                typical = self._call()
            count = min(runs, max(_FEWEST_RUNS, int(seconds / typical)))
            for turn in range(1, _ROUNDS + 1):
                yield
                if typical < _SHORT:
                    self._call()  # The variant before this one had the caches and the threads.
                self.latencies += [self._call() for _ in range(count * turn // _ROUNDS - len(self.latencies))]
        except Exception as error:
            self.error = error

    def _call(self) -> float:
        args, kwargs = next(self._calls)
        with self._model.preserved():
            self._synchronise()
            start = time.perf_counter()
            self._model.function(*args, **kwargs)
            self._synchronise()
            return max(time.perf_counter() - start, 1e-9)

    def _synchronise(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def interleave(timers: Sequence[Timer], runs: int, seconds: float) -> None:
    for _ in itertools.zip_longest(*(timer.turns(runs, seconds) for timer in timers)):
        pass
