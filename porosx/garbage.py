"""Free the cycles that compiling leaves, without searching everything else that the process holds."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator

_NEVER = 1 << 30
_owner = threading.Lock()


@contextlib.contextmanager
def keeping_young() -> Iterator[Callable[[], None]]:
    """No object made in the block reaches the oldest generation, so the function that it gives can skip that.

    The youngest generation is collected as usual. The function frees every cycle of the block's objects.
    """
    if sys.version_info >= (3, 14) or not _owner.acquire(blocking=False):  # 3.14 has other generations.
        yield _collect_all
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


def _collect_all() -> None:
    gc.collect()


def _promotions() -> int:
    """How many collections have moved objects to the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])
