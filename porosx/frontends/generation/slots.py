"""What one `generate` call needs to itself: memory that never moves, and the CUDA graphs recorded over it."""

from __future__ import annotations

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor

from porosx.cuda import driver
from porosx.cuda.copies import load_kernels, with_kernels_only
from porosx.errors import summary
from porosx.runtime.slots import MAX_SLOTS, Workspace
from porosx.runtime.stats import Stats
from porosx.utils.compat import raw_stream

Work = Callable[[], object]
MAX_GRAPHS = 16
"""For each slot; the one used longest ago goes first."""


class Slot:
    """Without a GPU, work runs directly and is done when it returns."""

    records = False
    """Whether the host does the work in `record` only twice, however often it is replayed."""

    def __init__(self, device: torch.device, stats: Stats) -> None:
        self.device, self.stats = device, stats
        self._memory: dict[Hashable, Tensor] = {}
        self._replays: OrderedDict[Hashable, Work] = OrderedDict()

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """The start of the memory with this name. If that has to grow, all that was recorded goes."""
        memory, count = self._memory.get((name, dtype)), math.prod(shape)
        if memory is None or memory.numel() < count:
            if memory is not None and self._replays:
                self.synchronize()
                self._replays.clear()
            with torch.inference_mode(False):  # A later call may be outside it.
                memory = self._memory[name, dtype] = self._allocate(count, dtype)
        return memory[:count].view(shape)

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def run(self, key: Hashable, first: Callable[[], Work]) -> None:
        """Do the work that `key` stands for. The first time, `first` does it and returns how to repeat it."""
        if (replay := self._replays.get(key)) is not None:
            self._replays.move_to_end(key)
            replay()
            return
        if len(self._replays) >= MAX_GRAPHS:
            self.synchronize()
            self._replays.popitem(last=False)
        self._replays[key] = first()

    def record(self, work: Work, recordable: bool = True) -> Work:
        """Do `work` once, and return the quickest way to do it again. It may touch only `tensor`s."""
        work()
        return work

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Start copying to the host, beside later work, which must not write to it. The function waits."""
        return tensor.clone

    def synchronize(self) -> None:
        pass

    def leased(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class GpuSlot(Slot):
    """Graphs are recorded on a private stream, and replay on the caller's."""

    def __init__(self, device: torch.device, stats: Stats, use_cuda_graph: bool) -> None:
        super().__init__(device, stats)
        self.records = use_cuda_graph
        self._workspace = Workspace(device, 0, stats)
        self._done = torch.cuda.Event()

    def _allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """In the private stream's segments, so that it keeps none of the caller's reserved."""
        with driver.allocating_on(self._workspace.stream):
            return super()._allocate(count, dtype)

    def record(self, work: Work, recordable: bool = True) -> Work:
        if not (self.records and recordable):
            return super().record(work)
        stream, caller, index = self._workspace.stream, torch.cuda.current_stream(), self.device.index
        with driver.gpu_setup, torch.cuda.stream(stream):
            stream.wait_stream(caller)
            try:
                work()
            finally:
                caller.wait_stream(stream)
            try:
                load_kernels(index)
                graph = with_kernels_only(driver.Graph(work, self._workspace.pool)).instantiate()
            except Exception as error:
                self.stats.capture_failures.add(summary(error))
                return work
        stats = self.stats
        stats.graph_captures += 1

        def replay(owner: Work = work) -> None:  # The graph reads memory that `work` holds.
            graph.launch(raw_stream(index))
            stats.graph_replays += 1

        return replay

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        side = self._workspace.stream
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            copy, event = tensor.to("cpu", non_blocking=True), side.record_event()

        def wait() -> Tensor:
            event.synchronize()
            return copy.clone()  # The pinned memory is then free again.

        return wait

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            self._done.wait()  # The last call may have been on another stream.
            try:
                yield
            finally:
                self._done.record()

    def __del__(self) -> None:
        with contextlib.suppress(Exception), driver.gpu_setup:  # CUDA may already be shut down.
            self._done.synchronize()
            self._replays.clear()
            self._workspace.pool.release()
            driver.return_stream(self._workspace.stream)


class SlotPool:
    """A slot for each call that is under way at once."""

    def __init__(self, device: torch.device, stats: Stats, use_cuda_graph: bool) -> None:
        self._device, self._stats, self._use_cuda_graph = device, stats, use_cuda_graph
        self._idle: list[Slot] = []

    @contextlib.contextmanager
    def lease(self) -> Iterator[Slot]:
        try:
            slot = self._idle.pop()
        except IndexError:
            given = self._device, self._stats
            slot = GpuSlot(*given, self._use_cuda_graph) if self._device.type == "cuda" else Slot(*given)
        try:
            with slot.leased():
                yield slot
        finally:
            if len(self._idle) < MAX_SLOTS:
                self._idle.append(slot)
