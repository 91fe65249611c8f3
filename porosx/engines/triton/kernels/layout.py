"""Gathers: embeddings, and any chain of reshapes, permutes, slices, pads and casts of a tensor.

The chain is run once on the offsets of its input's elements, which tells where each result comes from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Blocks,
    FusedOp,
    Pointer,
    Size,
    channels_last,
    kernel,
    multiple,
    span,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.index_map import IndexMap
from porosx.engines.triton.kernels.pointwise import dense, memory_order, pointwise
from porosx.engines.triton.recorder import Recorder
from porosx.ir import aliasing


@kernel
def _gather(
    x: Pointer, table: Pointer, operands: Blocks, epilogue: tl.constexpr,
    vectors: Size, period: Size, step: Size,
    vec: tl.constexpr, tile: tl.constexpr, parts: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A program has a tile in each of the `parts` of so many `vectors`, and reads the table once for all."""
    vector, within = tl.program_id(0) * tile + tl.arange(0, tile)[:, None], tl.arange(0, vec)[None, :]
    start = tl.load(table + vector % period)
    offset = start * vec + vector // period * multiple(step, vec) + within
    wait_for_inputs(hopper)
    real, apart = vector < vectors, vectors // period * multiple(step, vec)
    values: Blocks = ()
    for part in tl.static_range(parts):
        values += (tl.load(x + (offset + part * apart), real & (start >= 0), 0.0),)
    for part in tl.static_range(parts):
        index = (vector + part * vectors) * vec + within
        epilogue("store", values[part].to(tl.float32), None, operands, vector, index, real, real, 0, hopper)


class _GatherTable(NamedTuple):
    starts: torch.Tensor
    """Of each vector of `vec` elements, in vectors, or -1 for zeros. Each repeat adds `step`."""
    vec: int
    step: int


class _Strided(NamedTuple):
    offset: int
    strides: list[int]


def _as_strided(offsets: torch.Tensor) -> _Strided | None:
    """A chain is a view as a whole where a reshape that has to copy is undone later, as around attention."""
    first = int(offsets.flatten()[0])
    expected, strides = torch.full_like(offsets, first), []
    for axis, size in enumerate(offsets.shape):
        strides.append(int(offsets.select(axis, 1).flatten()[0]) - first if size > 1 else 1)
        expected.movedim(axis, -1).add_(torch.arange(size).to(offsets) * strides[-1])
    return (
        _Strided(first, strides) if min([first, *strides]) >= 0 and torch.equal(offsets, expected) else None
    )


def _tabulate(offsets: torch.Tensor, periods: set[int]) -> _GatherTable:
    def follow(rows: torch.Tensor, distance: int) -> bool:
        """Whether each column is `distance` beyond the last, zeros staying zeros."""
        distances = torch.arange(rows.shape[1]).to(rows) * distance
        return torch.equal(rows, torch.where(rows[:, :1] < 0, -1, rows[:, :1] + distances))

    flat, step = offsets.flatten(), 0
    for count in sorted(periods, reverse=True):
        if count > 1 and not len(flat) % count:
            columns = flat.view(count, -1).t()
            distance = int((columns[:, 1] - columns[:, 0]).max())
            if follow(columns, distance):
                flat, step = columns[:, 0].contiguous(), distance
                break
    vec = math.gcd(8, len(flat), step)
    while (flat[::vec].clamp(min=0) % vec).any() or not follow(flat.view(-1, vec), 1):
        vec //= 2
    return _GatherTable(flat[::vec] // vec, vec, step)


@dataclass(eq=False)
class LayoutTransform(FusedOp):
    chain: Callable[[torch.Tensor], torch.Tensor]
    """The chain without its casts."""
    for_images: bool = False
    """Whether the result is best laid out with its channels last."""
    by_index: IndexMap | None = None
    """The copy where sizes vary, and so no table can hold the offsets."""
    _tables: dict[tuple[int, ...], _GatherTable | _Strided] = field(default_factory=dict)

    def __call__(
        self,
        recorder: Recorder,
        x: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        moved = self.chain(x)
        order = memory_order(x) if moved.shape == x.shape and 0 not in x.stride() else list(range(moved.ndim))
        order = channels_last(moved.ndim) if self.for_images else order
        if aliasing.storage(moved) != aliasing.storage(x):
            if self.by_index:
                return self.by_index(recorder, x, extras=extras, out=out)
            if x.stride() not in self._tables:
                self._tables[x.stride()] = self._table(x, order, recorder.device)
            table = self._tables[x.stride()]
            if isinstance(table, _GatherTable):
                return self._gather(recorder, x, table, self.operands(moved.shape, order, extras, out), order)
            moved = x.as_strided(moved.shape, table.strides, x.storage_offset() + table.offset)
        if self.epilogue == Epilogue(x.dtype):
            return moved
        out, *operands = self.operands(moved.shape, order, extras, out)
        return pointwise(recorder, self.epilogue, [moved, *operands], out)

    def _gather(
        self,
        recorder: Recorder,
        x: torch.Tensor,
        table: _GatherTable,
        tensors: list[torch.Tensor],
        order: list[int],
    ) -> torch.Tensor:
        count = tensors[0].numel()
        views, starts = [one.permute(order) for one in tensors], recorder.constant(table.starts)
        vectors, vec = count // table.vec, table.vec

        def run(choice: tuple[int, int]) -> None:
            (tile, parts), bound = choice, self.epilogue.bind(views, len(order), recorder.tuning)
            sizes = (vectors // parts, len(starts), table.step, vec, tile // vec, parts)
            recorder.launch(_gather, math.ceil(count / parts / tile), x, starts, *bound, *sizes)

        # A thread's single elements lie too far apart in a larger tile.
        larger = (512, 4) if vec == 1 and vectors % (4 * len(starts)) == 0 else (2048, 1)
        recorder.choose(("gather", vectors, vec, x.dtype, self.epilogue.cost(views)), [(512, 1), larger], run)
        return tensors[0]

    def _table(self, x: torch.Tensor, order: list[int], device: torch.device) -> _GatherTable | _Strided:
        places = torch.arange(1, span(x) + 1, dtype=torch.int32, device=device).as_strided(
            x.shape, x.stride()
        )
        offsets = self.chain(places) - 1
        if strided := _as_strided(offsets):
            return strided
        offsets = offsets.permute(order)
        return _tabulate(offsets, {*x.shape[:1], *offsets.shape[:1], math.prod(offsets.shape[:2])})


@kernel
def _embedding(
    weight: Pointer, indices: Pointer, operands: Blocks, epilogue: tl.constexpr, entries: tl.constexpr,
    rows: tl.constexpr, columns: tl.constexpr, tile_r: tl.constexpr, tile_c: tl.constexpr,
    hopper: tl.constexpr,
) -> None:  # fmt: skip
    c_tiles: tl.constexpr = (columns + tile_c - 1) // tile_c
    row = tl.program_id(0) // c_tiles * tile_r + tl.arange(0, tile_r)[:, None]
    column = tl.program_id(0) % c_tiles * tile_c + tl.arange(0, tile_c)[None, :]
    wait_for_inputs(hopper)
    index = tl.load(indices + row, row < rows, 0)
    known = (index >= 0) & (index < entries)
    value = tl.load(weight + (index.to(tl.int32) * columns + column), known & (column < columns)).to(
        tl.float32
    )
    value = tl.where(known, value, float("nan"))
    epilogue("store", value, None, operands, row, column, row < rows, column < columns, columns, hopper)


@dataclass(eq=False)
class Embedding(FusedOp):
    """An index outside the table gives a row of NaN, since an error would have to wait for the GPU."""

    def __call__(
        self,
        recorder: Recorder,
        weight: torch.Tensor,
        indices: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        (entries, columns), rows = weight.shape, indices.numel()
        tensors = self.operands((*indices.shape, columns), None, extras, out)
        tile_c = min(256, triton.next_power_of_2(columns))
        tile_r = 1024 // tile_c
        pointers = (dense(recorder, weight), dense(recorder, indices), *self.epilogue.bind(tensors, 1))
        programs = math.ceil(rows / tile_r) * math.ceil(columns / tile_c)
        recorder.launch(_embedding, programs, *pointers, entries, rows, columns, tile_r, tile_c)
        return tensors[0]
