"""Control of Python's garbage collector, which has no setting for one thread."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from porosx.process.forking import lock, undoing

_RELEASE_SECONDS = 0.05
_NEVER = 1 << 30
_owner = lock()


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """For recording a CUDA graph, which a finaliser that waited for the GPU would break."""
    enabled = gc.isenabled()
    with undoing(gc.enable if enabled else gc.disable):
        gc.disable()
        yield


@contextlib.contextmanager
def keeping_young() -> Iterator[Callable[[], Any]]:
    """No object made in the block reaches the oldest generation, so the function that it gives can skip that.

    The youngest generation is collected as usual. The function frees every cycle of the block's objects.
    Full collections would otherwise take about a tenth of a compile.
    """
    if sys.version_info >= (3, 14):  # It has other generations.
        yield gc.collect
        return
    before = _promotions()

    def collect() -> None:
        gc.collect(1 if _promotions() == before else 2)

    if not _owner.acquire(blocking=False):
        yield collect
        return
    thresholds = gc.get_threshold()
    try:
        with undoing(lambda: gc.set_threshold(*thresholds)):
            gc.set_threshold(thresholds[0], _NEVER, _NEVER)
            yield collect
    finally:
        _owner.release()


def release_memory() -> None:
    """Return to the system the free memory that glibc's malloc keeps."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def releasing_memory() -> Iterator[None]:
    """`release_memory` during the block and after it, for native code that leaves holes in the heap."""
    done = threading.Event()

    def release() -> None:
        while not done.wait(_RELEASE_SECONDS):
            release_memory()

    thread = threading.Thread(target=release, name="porosx-release", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        release_memory()


def _promotions() -> int:
    """How many collections have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
