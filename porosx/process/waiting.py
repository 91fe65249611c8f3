"""Fill a wait with other work of the same thread. No other thread could take the compile lock to do it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from porosx.process.forking import PerProcess

T = TypeVar("T")


class _Waiting(threading.local):
    work: Callable[[], None] | None = None
    seconds = 0.0
    """That such work has taken."""


_thread = _Waiting()
_others = PerProcess(lambda: ThreadPoolExecutor(8, "porosx-awaited"))
"""They last, since each new thread may take another of malloc's arenas, and leave freed memory in it."""


@contextlib.contextmanager
def meanwhile(work: Callable[[], object], *, only_then: bool = False) -> Iterator[None]:
    """Do `work` in the block's first `awaited`, or else, unless `only_then`, after the block.

    Its error is raised after the block.
    """
    errors, done = list[Exception](), False

    def once() -> None:
        nonlocal done
        _thread.work, done, start = None, True, own_clock()
        try:
            work()
        except Exception as error:  # The code that waits would take it for its own.
            errors.append(error)
        _thread.seconds += own_clock() - start

    outer, _thread.work = _thread.work, once
    try:
        yield
        if not (done or only_then):
            once()
    finally:
        _thread.work = outer
    if errors:
        raise errors.pop()


def awaited(function: Callable[[], T]) -> T:
    """`function()`, which mostly waits. It runs in another thread if this one has work to do `meanwhile`."""
    if _thread.work is None:
        return function()
    result = _others.get().submit(function)
    try:
        _thread.work()
        return result.result()
    finally:
        wait([result])


def own_clock() -> float:
    """Seconds, less those that this thread has spent on work `meanwhile`."""
    return time.perf_counter() - _thread.seconds
