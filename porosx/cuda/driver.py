"""Private streams and CUDA graph capture, through the CUDA driver API.

`torch.cuda.Stream` hands out streams from a pool that the user's threads share, and while
`torch.cuda.CUDAGraph` captures, random ops fail in every other thread. Neither will do in a server.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from porosx.errors import EngineError
from porosx.process import no_garbage_collection, reentrant_lock
from porosx.utils.compat import current_device, raw_stream

_NON_BLOCKING = 1
_RELAXED = 2  # Only the capturing stream is restricted, so other threads carry on.
_INVALID_CONTEXT = 201
_REPLACE = 1
_ONE = ctypes.c_size_t(1)

gpu_setup = reentrant_lock()
"""Held to record a CUDA graph, and for whatever a recording or TensorRT cannot bear in another thread."""

_spare_streams: dict[int, list[torch.cuda.ExternalStream]] = {}
_sides: dict[int, list[torch.cuda.ExternalStream]] = {}
"""The streams that belong to each private one, while they are not in use."""


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise EngineError(f"the NVIDIA driver cannot be loaded: {error}") from None


def entry_point(library: ctypes.CDLL, name: str) -> Any:
    try:
        return getattr(library, name)
    except AttributeError:
        raise EngineError(f"the NVIDIA driver lacks {name}; update it to release 545 or later") from None


def call(name: str, *args: Any) -> None:
    function = entry_point(_driver(), name)
    status = function(*args)
    if status == _INVALID_CONTEXT:  # This thread has not used the GPU yet.
        context = ctypes.c_void_p()
        _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), current_device())
        _driver().cuCtxSetCurrent(context)
        status = function(*args)
    if status:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise EngineError(f"{name} failed: {(text.value or b'').decode() or status}")


def struct(name: str) -> Any:
    """One of the driver's structs, zeroed.

    Calls do not go through cuda-bindings: its functions change their arguments between CUDA 12 and 13, and
    the releases that torch 2.11 installs return the data of a graph's edges in freed memory.
    """
    try:
        return getattr(importlib.import_module("cuda.bindings.driver"), name)()
    except (ImportError, AttributeError) as error:
        raise EngineError(f"CUDA graphs need cuda-bindings 12.4 or later ({error})") from None


def address(struct: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(struct.getPtr())


def empty_cache() -> None:
    """Give torch's free memory back to the driver, which waits for the GPU and so would break a recording."""
    with gpu_setup:
        torch.cuda.empty_cache()


def ignore_other_captures() -> None:
    """From now on, what this thread allocates does not break a graph that the user's thread is recording."""
    call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(_RELAXED)))


@contextlib.contextmanager
def gpu_setup_if_free() -> Iterator[bool]:
    """For work that can be put off, since another thread may hold the lock while it compiles."""
    free = gpu_setup.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            gpu_setup.release()


def take_stream(index: int) -> torch.cuda.ExternalStream:
    """A stream that nothing else uses until `return_stream`."""
    with contextlib.suppress(IndexError):
        return _spare_streams.setdefault(index, []).pop()
    stream = _new_stream(index)
    _sides[stream.cuda_stream] = []
    return stream


def _new_stream(index: int) -> torch.cuda.ExternalStream:
    handle = ctypes.c_void_p()
    with torch.cuda.device(index):
        call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value or 0, device=index)


default_side_stream = functools.cache(take_stream)
"""Each GPU's one stream for work that its default stream cannot take."""


def return_stream(stream: torch.cuda.ExternalStream) -> None:
    """Streams are reused, never destroyed: torch keeps a cuBLAS workspace for each that it has seen."""
    _spare_streams[stream.device.index].append(stream)


@contextlib.contextmanager
def allocating_on(stream: torch.cuda.Stream) -> Iterator[None]:
    """New tensors come from that stream's segments, and the current stream may use them afterwards.

    The allocator hands out a freed block at once, while its own stream may still have work queued on it.
    """
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(stream.device).wait_stream(stream)


@contextlib.contextmanager
def side_streams(count: int) -> Iterator[list[torch.cuda.ExternalStream]]:
    """Streams to fork to from the current one. There are none unless it is private, and not yet forked.

    Each has its own for good, so graphs that run at the same time never share a stream's cuBLAS workspace.
    """
    index = current_device()
    main = raw_stream(index)
    if (sides := _sides.pop(main, None)) is None:
        yield []
        return
    try:
        sides += [_new_stream(index) for _ in range(count - len(sides))]
        yield sides[:count]
    finally:
        _sides[main] = sides


def _capture_so_far(stream: int) -> tuple[ctypes.c_void_p, Any, ctypes.c_size_t]:
    """The graph that is being recorded on `stream`, and the nodes that its next step will wait for."""
    status, count, graph, kinds = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_void_p(), ctypes.c_void_p()
    last = ctypes.POINTER(ctypes.c_void_p)()
    answers = map(ctypes.byref, (graph, last, kinds, count))
    call("cuStreamGetCaptureInfo_v3", ctypes.c_void_p(stream), ctypes.byref(status), None, *answers)
    return graph, last, count


def last_recorded(stream: int) -> ctypes.c_void_p:
    """The node of the kernel that was just launched on a stream that is being recorded."""
    return ctypes.c_void_p(_capture_so_far(stream)[1][0])


class MemoryPool:
    """Memory that stays reserved for graphs that never run at the same time.

    In torch 2.14 a pool no longer tells the allocator of a capture. That takes `markCaptureBegin`, which only
    `torch.cuda.CUDAGraph` can call. So a recording must not depend on it: it is relaxed, which allows the
    allocator's queries of events; nothing in it calls `record_stream`; and `empty_cache` waits for it.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._handle = torch.cuda.graph_pool_handle()
        self._holds = 0

    @contextlib.contextmanager
    def use_in_this_thread(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._index, self._handle)
        self._holds += 1
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self._index, self._handle)

    def release(self) -> None:
        while self._holds:
            self._holds -= 1
            torch._C._cuda_releasePool(self._index, self._handle)


class Graph:
    """The work that `function` puts on the current stream, recorded and not run.

    `pool` keeps what the function allocates. `serial` makes each kernel wait until the last has ended.
    """

    def __init__(
        self, function: Callable[[], Any], pool: MemoryPool | None = None, *, serial: bool = False
    ) -> None:
        self._graph, self._executable = ctypes.c_void_p(), ctypes.c_void_p()
        self._driver = _driver()
        stream = ctypes.c_void_p(raw_stream(current_device()))
        memory = pool.use_in_this_thread() if pool else contextlib.nullcontext()
        with gpu_setup, no_garbage_collection(), memory:
            call("cuStreamBeginCapture_v2", stream, _RELAXED)
            try:
                self.result = function()
            finally:
                call("cuStreamEndCapture", stream, ctypes.byref(self._graph))
        if serial:
            self._remove_overlap()

    def _remove_overlap(self) -> None:
        """Replace each edge that lets a kernel start early, which is one with data, by a plain edge."""
        count = ctypes.c_size_t()
        call("cuGraphGetEdges_v2", self._graph, None, None, None, ctypes.byref(count))
        if count.value:
            starts, ends, data = ((ctypes.c_uint64 * count.value)() for _ in range(3))
            call("cuGraphGetEdges_v2", self._graph, starts, ends, data, ctypes.byref(count))
            for edge in zip(starts, ends, data, strict=True):
                if edge[2]:
                    start, end, kind = (ctypes.byref(ctypes.c_uint64(field)) for field in edge)
                    call("cuGraphRemoveDependencies_v2", self._graph, start, end, kind, _ONE)
                    call("cuGraphAddDependencies_v2", self._graph, start, end, None, _ONE)

    def nodes(self) -> list[tuple[int, ctypes.c_void_p]]:
        """Each node, after the driver's number for its type."""
        count, kind, found = ctypes.c_size_t(), ctypes.c_int(), []
        call("cuGraphGetNodes", self._graph, None, ctypes.byref(count))
        handles = (ctypes.c_void_p * count.value)()
        if count.value:
            call("cuGraphGetNodes", self._graph, handles, ctypes.byref(count))
        for node in map(ctypes.c_void_p, handles):
            call("cuGraphNodeGetType", node, ctypes.byref(kind))
            found.append((kind.value, node))
        return found

    def replace_by_kernel(self, node: ctypes.c_void_p, launch: Any) -> None:
        def neighbours(query: str) -> Any:
            count = ctypes.c_size_t()
            call(query, node, None, None, ctypes.byref(count))
            found, kinds = (ctypes.c_void_p * count.value)(), (ctypes.c_uint64 * count.value)()
            if count.value:
                call(query, node, found, kinds, ctypes.byref(count))
            return found

        before, after = map(neighbours, ("cuGraphNodeGetDependencies_v2", "cuGraphNodeGetDependentNodes_v2"))
        kernel = ctypes.c_void_p()
        count = ctypes.c_size_t(len(before))
        call("cuGraphAddKernelNode_v2", ctypes.byref(kernel), self._graph, before, count, launch)
        for later in map(ctypes.c_void_p, after):
            call("cuGraphAddDependencies_v2", self._graph, *map(ctypes.byref, (kernel, later)), None, _ONE)
        call("cuGraphDestroyNode", node)

    def instantiate(self) -> Graph:
        call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), self._graph, ctypes.c_uint64(0))
        return self

    def launch(self, stream: int) -> None:
        handle = ctypes.c_void_p(stream) if stream else None
        if self._driver.cuGraphLaunch(self._executable, handle):  # The usual case saves a microsecond.
            call("cuGraphLaunch", self._executable, handle)

    def update_kernel(self, node: ctypes.c_void_p, launch: Any) -> None:
        """Give a kernel new arguments. Launches that are already queued keep the old ones."""
        if self._driver.cuGraphExecKernelNodeSetParams_v2(self._executable, node, launch):
            call("cuGraphExecKernelNodeSetParams_v2", self._executable, node, launch)

    def join_capture(self, stream: int) -> None:
        """Become the next step of the graph that is being recorded on `stream`."""
        handle, node = ctypes.c_void_p(stream), ctypes.c_void_p()
        outer, last, count = _capture_so_far(stream)
        call("cuGraphAddChildGraphNode", ctypes.byref(node), outer, last, count, self._graph)
        call("cuStreamUpdateCaptureDependencies_v2", handle, ctypes.byref(node), None, _ONE, _REPLACE)

    def __del__(self) -> None:
        if self._executable:
            self._driver.cuGraphExecDestroy(self._executable)
        if self._graph:
            self._driver.cuGraphDestroy(self._graph)
