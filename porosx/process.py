"""All that touches process-wide state: warnings and logs, random generators, TF32 and the collector."""

from __future__ import annotations

import contextlib
import gc
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_NEVER = 1 << 30
_owner = threading.Lock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop warnings, and what this thread logs through torch's and transformers' handlers."""
    thread = threading.get_ident()

    def from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = {
        handler
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name.partition(".")[0] in ("torch", "transformers")
        for handler in getattr(logger, "handlers", ())
    }
    for handler in handlers:
        handler.addFilter(from_other_thread)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_other_thread)


def preserved_generators(devices: Iterable[torch.device] = ()) -> contextlib.AbstractContextManager[None]:
    """Afterwards torch's generator for the CPU, and those of these devices, are as they were."""
    return torch.random.fork_rng({device.index for device in devices if device.type == "cuda"})


@contextlib.contextmanager
def exact_float32() -> Iterator[None]:
    """No TF32, and no TorchScript fuser, so that the same ops give the same bits; and no warnings."""
    settings: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn]  # type: ignore[attr-defined]
    changed = [
        (s, s.fp32_precision) for s in settings if s.fp32_precision == "tf32" and torch.cuda.is_initialized()
    ]
    try:
        for setting, _ in changed:
            setting.fp32_precision = "ieee"
        with torch.jit.optimized_execution(False), quiet():
            yield
    finally:
        for setting, before in changed:
            setting.fp32_precision = before


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For recording a CUDA graph, which a finaliser that waited for the GPU would break."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def keeping_young() -> Iterator[Callable[[], Any]]:
    """No object made in the block reaches the oldest generation, so the function that it gives can skip that.

    The youngest generation is collected as usual. The function frees every cycle of the block's objects.
    Full collections would otherwise take about a tenth of a compile.
    """
    if sys.version_info >= (3, 14) or not _owner.acquire(blocking=False):  # 3.14 has other generations.
        yield gc.collect
        return
    thresholds, before = gc.get_threshold(), _promotions()

    def collect() -> None:
        gc.collect(1 if _promotions() == before else 2)

    try:
        gc.set_threshold(thresholds[0], _NEVER, _NEVER)
        yield collect
    finally:
        gc.set_threshold(*thresholds)
        _owner.release()


def _promotions() -> int:
    """How many collections have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
