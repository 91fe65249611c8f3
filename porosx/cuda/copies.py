"""Kernels that replace the memcpy and memset nodes of a CUDA graph.

Repointing a recorded copy costs the host far less than launching a copy beside the graph. And a graph
of kernels alone launches in a few microseconds, and each of the driver's own fills adds about two.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from porosx.cuda import driver
from porosx.utils.compat import current_device, raw_stream

_PER_KERNEL = 8
_THREADS, _MAX_BLOCKS, _WORD = 256, 2048, 16
_COPY_NODE, _FILL_NODE, _DEVICE_MEMORY = 1, 2, 2  # CUgraphNodeType and CUmemorytype

KERNEL = Path(__file__).with_suffix(".ptx").read_bytes()
"""The C++ runtime has the same."""


@functools.cache
def load_kernels(index: int) -> dict[int, ctypes.c_void_p]:
    """The kernel that replaces each type of node."""
    module, kernels = ctypes.c_void_p(), {_COPY_NODE: ctypes.c_void_p(), _FILL_NODE: ctypes.c_void_p()}
    with torch.cuda.device(index):
        driver.call("cuModuleLoadData", ctypes.byref(module), KERNEL)
        for kind, name in ((_COPY_NODE, b"porosx_copy"), (_FILL_NODE, b"porosx_fill")):
            driver.call("cuModuleGetFunction", ctypes.byref(kernels[kind]), module, name)
    return kernels


def _grid_and_block(length: int, rows: int = 1) -> tuple[int, ...]:
    return min(_MAX_BLOCKS, length // (_THREADS * _WORD) + 1), rows, 1, _THREADS, 1, 1


def _launch(kernel: ctypes.c_void_p, sizes: Sequence[int], arguments: Any) -> Any:
    launch = driver.struct("CUDA_KERNEL_NODE_PARAMS")
    launch.func, launch.kernelParams = kernel.value, ctypes.addressof(arguments)
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = sizes[:3]
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = sizes[3:]
    return launch


def _row_of(kind: int, node: ctypes.c_void_p) -> tuple[int, int, int] | None:
    """A node as a row of its kernel's table, if it is one that the kernel can do."""
    if kind == _FILL_NODE:
        fill = driver.struct("CUDA_MEMSET_NODE_PARAMS")
        driver.call("cuGraphMemsetNodeGetParams", node, driver.address(fill))
        length, largest = fill.width * fill.elementSize, 256**fill.elementSize - 1
        if fill.height == 1 and not (int(fill.dst) % 4 or length % 4):
            return int(fill.dst), (fill.value & largest) * (0xFFFFFFFF // largest), length
    if kind == _COPY_NODE:
        copy = driver.struct("CUDA_MEMCPY3D")
        driver.call("cuGraphMemcpyNodeGetParams", node, driver.address(copy))
        target, source = int(copy.dstDevice), int(copy.srcDevice)
        offsets = (copy.dstXInBytes, copy.dstY, copy.dstZ, copy.srcXInBytes, copy.srcY, copy.srcZ)
        plain = not (any(offsets) or target % _WORD or source % _WORD) and copy.Height == copy.Depth == 1
        if plain and copy.dstMemoryType == copy.srcMemoryType == _DEVICE_MEMORY:
            return target, source, copy.WidthInBytes
    return None


def with_kernels_only(graph: driver.Graph) -> driver.Graph:
    """Replace the plain fills and copies that libraries have recorded."""
    for kind, node in graph.nodes():
        if row := _row_of(kind, node):
            table = (ctypes.c_uint64 * (3 * _PER_KERNEL))(*row)
            arguments = (ctypes.c_void_p * 1)(ctypes.addressof(table))
            kernel = load_kernels(current_device())[kind]
            launch = _launch(kernel, _grid_and_block(row[2]), arguments)
            graph.replace_by_kernel(node, driver.address(launch))
    return graph


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's raw bytes are its values in order."""
    return (
        type(tensor) is torch.Tensor and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
    )


class PlainTensors(tuple[torch.Tensor, ...]):
    """Tensors that are known to be plain, and to require no gradient."""

    __slots__ = ()


class _CopyNode:
    def __init__(self, buffers: Sequence[torch.Tensor], inward: bool) -> None:
        self._addresses = [buffer.data_ptr() for buffer in buffers]
        rows = (field for one in buffers for field in (one.data_ptr(), one.data_ptr(), one.nbytes))
        self._table = (ctypes.c_uint64 * (3 * _PER_KERNEL))(*rows)
        self._moving = slice(int(inward), 3 * len(buffers), 3)
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._table))
        sizes, index = _grid_and_block(max(one.nbytes for one in buffers), len(buffers)), current_device()
        stream, kernel = raw_stream(index), load_kernels(index)[_COPY_NODE]
        driver.call("cuLaunchKernel", kernel, *sizes, 0, ctypes.c_void_p(stream), self._arguments, None)
        self._node = driver.last_recorded(stream)
        self._launch = _launch(kernel, sizes, self._arguments)
        self._launch_address = driver.address(self._launch)

    def set_addresses(self, graph: driver.Graph, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._addresses = []
            self._table[self._moving] = addresses  # type: ignore[assignment]
            graph.update_kernel(self._node, self._launch_address)
            self._addresses = addresses


class Copies:
    """Records copies into dense `buffers`, or out of them. Until `set_addresses`, they do nothing."""

    def __init__(self, buffers: Sequence[torch.Tensor], *, inward: bool) -> None:
        parts = (slice(start, start + _PER_KERNEL) for start in range(0, len(buffers), _PER_KERNEL))
        self._nodes = [(part, _CopyNode(buffers[part], inward)) for part in parts]
        if len(self._nodes) == 1:  # The usual case, in which every call of a model saves a step.
            self.set_addresses = self._nodes[0][1].set_addresses  # type: ignore[method-assign]

    def set_addresses(self, graph: driver.Graph, addresses: list[int]) -> None:
        """Set each copy's other end, for later launches. A buffer's own address turns its copy off."""
        for part, node in self._nodes:
            node.set_addresses(graph, addresses[part])
