"""Copies inside a CUDA graph, between its own buffers and tensors that change from one launch to the next.

Moving one end of a recorded copy costs the host far less than launching a copy beside the graph.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch

from porosx.engines import cuda

_PER_KERNEL = 8
_THREADS, _MAX_BLOCKS, _WORD = 256, 2048, 16

# Row `ctaid.y` of the table is a target, a source and a length. Aligned data moves 16 bytes at a time.
KERNEL = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry porosx_copy(.param .align 8 .b8 table[192]) {
    .reg .pred %stop;
    .reg .b32 %a, %b, %c, %d;
    .reg .b64 %row, %to, %from, %bytes, %thread, %threads, %whole, %at, %p;
    mov.u32 %a, %ctaid.y;  mov.u64 %row, table;  mad.wide.u32 %row, %a, 24, %row;
    ld.param.u64 %to, [%row];  ld.param.u64 %from, [%row+8];  ld.param.u64 %bytes, [%row+16];
    setp.eq.u64 %stop, %to, %from;  @%stop ret;
    mov.u32 %a, %ctaid.x;  mov.u32 %b, %ntid.x;  mov.u32 %c, %tid.x;  mov.u32 %d, %nctaid.x;
    mad.lo.u32 %a, %a, %b, %c;  cvt.u64.u32 %thread, %a;  mul.wide.u32 %threads, %d, %b;
    or.b64 %p, %to, %from;  and.b64 %p, %p, 15;  setp.ne.u64 %stop, %p, 0;
    and.b64 %whole, %bytes, -16;  selp.b64 %whole, 0, %whole, %stop;
    shl.b64 %at, %thread, 4;
words:
    setp.ge.u64 %stop, %at, %whole;  @%stop bra rest;
    add.u64 %p, %from, %at;  ld.global.v4.b32 {%a, %b, %c, %d}, [%p];
    add.u64 %p, %to, %at;  st.global.v4.b32 [%p], {%a, %b, %c, %d};
    mad.lo.u64 %at, %threads, 16, %at;  bra words;
rest:
    add.u64 %at, %whole, %thread;
singles:
    setp.ge.u64 %stop, %at, %bytes;  @%stop ret;
    add.u64 %p, %from, %at;  ld.global.u8 %a, [%p];
    add.u64 %p, %to, %at;  st.global.u8 [%p], %a;
    add.u64 %at, %at, %threads;  bra singles;
}
"""


class _Launch(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid_and_block", ctypes.c_uint * 6),
        ("shared_bytes", ctypes.c_uint),
        ("arguments", ctypes.c_void_p),
        ("unused", ctypes.c_void_p * 3),
    )


@functools.cache
def load_kernel(index: int) -> ctypes.c_void_p:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(index):
        cuda.call("cuModuleLoadData", ctypes.byref(module), KERNEL)
        cuda.call("cuModuleGetFunction", ctypes.byref(function), module, b"porosx_copy")
    return function


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bytes, as they lie, are its values in order."""
    return (
        type(tensor) is torch.Tensor and tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())
    )


class _Node:
    def __init__(self, buffers: Sequence[torch.Tensor], inward: bool) -> None:
        self._addresses = [buffer.data_ptr() for buffer in buffers]
        rows = (field for one in buffers for field in (one.data_ptr(), one.data_ptr(), one.nbytes))
        self._table = (ctypes.c_uint64 * (3 * _PER_KERNEL))(*rows)
        self._moving = slice(int(inward), 3 * len(buffers), 3)
        self._arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._table))
        blocks = min(_MAX_BLOCKS, max(buffer.nbytes for buffer in buffers) // (_THREADS * _WORD) + 1)
        sizes, index = (blocks, len(buffers), 1, _THREADS, 1, 1), cuda.current_device()
        stream = cuda.raw_stream(index)
        cuda.call(
            "cuLaunchKernel", load_kernel(index), *sizes, 0, ctypes.c_void_p(stream), self._arguments, None
        )
        self._node = cuda.last_recorded(stream)
        self._launch = ctypes.pointer(
            _Launch(load_kernel(index), sizes, 0, ctypes.addressof(self._arguments))
        )

    def aim(self, graph: cuda.Graph, addresses: list[int]) -> None:
        if addresses != self._addresses:
            self._addresses = []
            self._table[self._moving] = addresses  # type: ignore[assignment]
            graph.update_kernel(self._node, self._launch)
            self._addresses = addresses


class Copies:
    """Records copies into dense `buffers`, or out of them. Until it is aimed, they do nothing."""

    def __init__(self, buffers: Sequence[torch.Tensor], *, inward: bool) -> None:
        parts = (slice(start, start + _PER_KERNEL) for start in range(0, len(buffers), _PER_KERNEL))
        self._nodes = [(part, _Node(buffers[part], inward)) for part in parts]

    def aim(self, graph: cuda.Graph, addresses: list[int]) -> None:
        """Set each copy's other end, for later launches. A buffer's own address turns its copy off."""
        for part, node in self._nodes:
            node.aim(graph, addresses[part])
