"""Slots: what a call needs to itself, leased from a bounded pool so that threads and streams never race."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from porosx.cuda import driver
from porosx.cuda.driver import gpu_setup
from porosx.engines import Executable, Session
from porosx.errors import EngineError
from porosx.process import lock
from porosx.runtime.stats import Stats
from porosx.utils.compat import current_device, is_capturing, raw_stream

Run = Callable[[Sequence[torch.Tensor]], Sequence[Any]]

MAX_SLOTS = 8
NOT_WARM = "before capturing a compiled module in your own CUDA graph, call its warmup() with the same shapes"
_MAX_STREAMS_REMEMBERED = 256


class Workspace:
    """A slot's private stream, memory for its graphs, and the one activation buffer of its engines."""

    def __init__(self, device: torch.device, scratch_bytes: int, stats: Stats) -> None:
        self.stats = stats
        self.stream = driver.take_stream(device.index)
        self.pool = driver.MemoryPool(device.index)
        # Or it could pin a far larger block of the caller's.
        with driver.allocating_on(self.stream), torch.inference_mode(False):
            self.scratch = torch.empty(scratch_bytes, dtype=torch.uint8, device=device)
        self.caller = 0
        """The stream of the call that holds the slot."""
        self.in_callers_graph = False


class Runnable(Protocol):
    """What a slot needs of a program."""

    def bind(self, session: Callable[[Executable], Session]) -> Run: ...

    def bind_to(self, workspace: Workspace) -> Run: ...


class _GpuSlot:
    def __init__(self, workspace: Workspace) -> None:
        self.lock = lock()
        self.done = torch.cuda.Event()
        self.unrecorded: torch.cuda.Stream | None = None
        """The default stream after a call on it. It is never destroyed, so `done` is recorded when needed."""
        self.workspace = workspace
        self.runs: dict[Runnable, Run] = {}

    def last_call(self) -> torch.cuda.Event:
        if self.unrecorded is not None:
            self.done.record(self.unrecorded)
            self.unrecorded = None
        return self.done

    def __del__(self) -> None:
        with contextlib.suppress(Exception), gpu_setup:  # CUDA may already be shut down.
            self.last_call().synchronize()
            self.runs.clear()
            self.workspace.pool.release()
            driver.return_stream(self.workspace.stream)


class GpuSlots:
    """Each stream sticks to one slot. Calls on one stream cannot overlap anyway, and those on several do.

    Without `replay` the engines get the caller's own tensors, as a cache needs, and enlarge the buffer.
    """

    def __init__(
        self, device: torch.device, scratch_bytes: int, stats: Stats, *, replay: bool = True
    ) -> None:
        self._replay = replay
        self._device = device
        self._index = device.index
        self._scratch_bytes = scratch_bytes
        self._stats = stats
        self._lock = lock()
        self._slots: list[_GpuSlot] = []
        self._by_stream: dict[int, tuple[_GpuSlot, torch.cuda.Stream]] = {}
        self._last: _GpuSlot | None = None
        self._kept: list[_GpuSlot] = []

    def run(self, program: Runnable, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        if current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(program, inputs)
        if is_capturing():
            return self._run_in_callers_graph(program, inputs)
        caller = raw_stream(self._index)
        slot, stream = self._by_stream.get(caller) or self._assign(caller)
        with slot.lock:
            workspace = slot.workspace
            if workspace.in_callers_graph:  # It was given up while this call waited.
                return self.run(program, inputs)
            if workspace.caller != caller:
                stream.wait_event(slot.last_call())
                workspace.caller = caller
            self._last = slot
            try:
                run = slot.runs.get(program)
                if run is None:
                    run = slot.runs[program] = self._bind(program, workspace)
                return run(inputs)
            finally:
                if caller:
                    slot.done.record(stream)
                else:
                    slot.unrecorded = stream

    def _bind(self, program: Runnable, workspace: Workspace) -> Run:
        if self._replay:
            return program.bind_to(workspace)
        return program.bind(lambda executable: executable.growing_session(workspace.scratch))

    def _assign(self, caller: int) -> tuple[_GpuSlot, torch.cuda.Stream]:
        with self._lock:
            if caller not in self._by_stream:
                if len(self._by_stream) >= _MAX_STREAMS_REMEMBERED:
                    self._by_stream.clear()
                if len(self._slots) < MAX_SLOTS:
                    slot = _GpuSlot(Workspace(self._device, self._scratch_bytes, self._stats))
                    self._slots.append(slot)
                else:
                    slot = self._slots[len(self._by_stream) % MAX_SLOTS]
                self._by_stream[caller] = slot, torch.cuda.current_stream()
            return self._by_stream[caller]

    def _run_in_callers_graph(self, program: Runnable, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        """Creating a context would end the caller's capture, so the slot used last is given up to it.

        The caller's graph then refers to its memory, so it leaves the pool and lives as long as the module.
        """
        with self._lock:
            slot = self._last
            if slot is None or program not in slot.runs:
                raise EngineError(NOT_WARM)
            if slot in self._slots:
                self._slots.remove(slot)
                self._kept.append(slot)
                self._by_stream = {key: pair for key, pair in self._by_stream.items() if pair[0] is not slot}
        with slot.lock:
            slot.workspace.in_callers_graph = self._stats.in_callers_graph = True
            return slot.runs[program](inputs)


class CpuSlots:
    """Sessions for each call that is under way at once."""

    def __init__(self) -> None:
        self._idle: dict[Runnable, list[Run]] = {}

    def run(self, program: Runnable, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        idle = self._idle.setdefault(program, [])
        try:
            run = idle.pop()
        except IndexError:
            run = program.bind(lambda executable: executable.session())
        try:
            return run(inputs)
        finally:
            if len(idle) < MAX_SLOTS:
                idle.append(run)


Slots = GpuSlots | CpuSlots
