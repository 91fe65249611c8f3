"""Fork safety. A child has only the thread that forked, so what other threads held or ran is lost to it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_values: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_pending: dict[object, tuple[int, Callable[[], Any]]] = {}


def freed_in_child(held: T) -> T:
    _locks.add(held)
    return held


def lock() -> threading.Lock:
    """A lock that a child finds free."""
    return freed_in_child(threading.Lock())


def reentrant_lock() -> threading.RLock:
    """A re-entrant lock that a child finds free, unless the thread that forked holds it."""
    return freed_in_child(threading.RLock())


@contextlib.contextmanager
def undoing(undo: Callable[[], Any]) -> Iterator[None]:
    """Call `undo` after the block, and at once in a child that another thread forks during it."""
    key = object()
    _pending[key] = threading.get_ident(), undo
    try:
        yield
    finally:
        undo()
        del _pending[key]


class PerProcess(Generic[T]):
    """An object that owns threads. A child makes its own at first use, unless it can use the `inherited` one.

    The child never frees the parent's, whose destructor would wait for threads that the child does not have.
    """

    def __init__(self, make: Callable[[], T], *, inherited: bool = False) -> None:
        self._make, self._inherited, self._lock = make, inherited, lock()
        self._value: T | None = None
        _values.add(self)

    def get(self) -> T:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value

    def _abandon(self) -> None:
        if self._value is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._value))
            if not self._inherited:
                self._value = None


def _abandon_torchs_pool() -> None:
    """At exit torch would join the parent's threads, which crashes once the C library has freed their stacks.

    OpenVINO's threads lead it to. Setting the count makes torch leak the parent's pool instead.
    """
    torch.set_num_threads(torch.get_num_threads())


def _after_fork() -> None:
    atexit.register(_abandon_torchs_pool)
    for held in _locks:
        if not getattr(held, "_is_owned", bool)():
            held._at_fork_reinit()
    for value in _values:
        value._abandon()
    for key, (thread, undo) in reversed(list(_pending.items())):
        if thread != threading.get_ident():
            del _pending[key]
            undo()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
