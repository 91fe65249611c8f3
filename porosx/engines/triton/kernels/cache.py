"""Writes to an input in place, such as the append to a key-value cache."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import Blocks, FusedOp, Pointer, Size, kernel, wait_for_inputs
from porosx.engines.triton.recorder import Recorder
from porosx.engines.triton.symbolic import largest


@kernel
def _index_copy(
    cache: Pointer, index: Pointer, operands: Blocks, read: tl.constexpr,
    rows: Size, count: Size, step: Size, capacity: Size, columns: Size,
    tile_r: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    c_tiles = (columns + tile_c - 1) // tile_c
    row = tl.program_id(0) // c_tiles * tile_r + tl.arange(0, tile_r)[:, None]
    column = tl.program_id(0) % c_tiles * tile_c + tl.arange(0, tile_c)[None, :]
    wait_for_inputs(hopper)
    place = tl.load(index + row % count * step, row < rows, -1)
    value = read("compute", None, None, operands, row, column, row < rows, column < columns, columns, hopper)
    offset = (row // count * capacity + place.to(tl.int32)) * columns + column
    inside = (place >= 0) & (place < capacity) & (column < columns)
    tl.store(cache + offset, value.to(cache.dtype.element_ty), inside)


class Update(FusedOp):
    """Its result is its first operand, an input of the graph, once that has been written to."""

    def __call__(
        self, recorder: Recorder, cache: torch.Tensor, *after: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        return cache


@dataclass(eq=False)
class IndexCopy(Update):
    """An index outside the tensor writes nothing, since an error would have to wait for the GPU."""

    axis: int

    def __call__(
        self,
        recorder: Recorder,
        cache: torch.Tensor,
        *operands: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        (index, new), axis = operands, self.axis % cache.ndim
        rows, columns = math.prod(new.shape[: axis + 1]), math.prod(new.shape[axis + 1 :])
        tile_c = min(512, triton.next_power_of_2(largest(columns)))
        tile_r = 512 // tile_c
        read = self.epilogue.bind_alone([new, new], cache.ndim - 1 - axis, reduced=False)
        sizes = (rows, new.shape[axis], index.stride(0) if index.ndim else 0, cache.shape[axis], columns)
        programs = math.ceil(rows / tile_r) * math.ceil(columns / tile_c)
        recorder.launch(_index_copy, programs, cache, index, *read, *sizes, tile_r, tile_c, warps=2)
        return cache
