"""Kernels that pack a batch's sequences end to end, without the padding after each, and unpack them again."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import FusedOp, Pointer, Size, kernel, wait_for_inputs
from porosx.engines.triton.kernels.pointwise import dense, reshape
from porosx.engines.triton.recorder import Recorder, empty
from porosx.engines.triton.symbolic import MAX_TERMS, Int, largest

MAX_SEQUENCES = MAX_LENGTH = 8192
Axes = tuple[int, int]
"""Those of the batch and of the sequence."""


@kernel
def _lengths(
    x: Pointer, out: Pointer, length: Size, others: Size, batch_step: Size, token_step: Size,
    other_step: Size, tile_o: tl.constexpr, tile_t: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """One past the last token for which anything in `x` is not zero."""
    token, end = tl.arange(0, tile_t)[None, :], tl.zeros((tile_o, tile_t), tl.int32)
    x += tl.program_id(0) * batch_step + token * token_step
    wait_for_inputs(hopper)
    for done in range(0, others, tile_o):
        other = done + tl.arange(0, tile_o)[:, None]
        end = tl.where(
            tl.load(x + other * other_step, (other < others) & (token < length), 0) != 0, token + 1, end
        )
    tl.store(out + tl.program_id(0), tl.max(end))


@kernel
def _starts(
    lengths: Pointer, out: Pointer, table: Pointer, ratios: Pointer, batch: Size,
    sources: tl.constexpr, tile: tl.constexpr, terms: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Where each sequence starts. It also writes the size table's terms that depend on their total."""
    row, term = tl.arange(0, tile), tl.arange(0, terms)
    times, over = tl.load(ratios + 2 * term), tl.load(ratios + 2 * term + 1)
    length = (row < batch).to(tl.int32)
    wait_for_inputs(hopper)
    for source in tl.static_range(sources):
        length = tl.maximum(length, tl.load(lengths + (source * tile + row), row < batch, 0))
    tl.store(out + row, tl.cumsum(length, 0) - length, row <= batch)
    tl.store(table + term, (times * tl.sum(length) + over - 1) // over, times > 0)


@dataclass(eq=False)
class Starts(FusedOp):
    """Each sequence keeps its first token, and all up to the last that an operand is not zero for.

    The kernel after it reads the size table too early to see the total, and so must not need it.
    """

    batch: Int
    length: Int
    axes: list[Axes]

    def __call__(self, recorder: Recorder, *marks: torch.Tensor, out: None = None) -> torch.Tensor:
        assert recorder.sizes is not None
        tile, tile_t = (triton.next_power_of_2(largest(size)) for size in (self.batch + 1, self.length))
        lengths, starts = empty((len(marks), tile), torch.int32), empty((self.batch + 1,), torch.int32)
        for x, axes, row in zip(marks, self.axes, lengths, strict=True):
            x = x.movedim(axes, (0, 1))
            x = x[:, :, *(slice(None if step != 0 else 1) for step in x.stride()[2:])]
            x = reshape(recorder, x, [*x.shape[:2], -1]).expand(self.batch, self.length, -1)
            tile_o = min(triton.next_power_of_2(largest(x.shape[2])), max(1, 4096 // tile_t))
            recorder.launch(_lengths, self.batch, x, row, *x.shape[1:], *x.stride(), tile_o, tile_t)
        tables = (recorder.sizes.table, recorder.constant(recorder.sizes.ratios))
        recorder.launch(_starts, 1, lengths, starts, *tables, self.batch, len(marks), tile, MAX_TERMS)
        return starts


@kernel
def _move_tokens(
    padded: Pointer, packed: Pointer, starts: Pointer, length: Size, columns: tl.constexpr,
    batch_step: Size, token_step: Size, packed_step: tl.constexpr, packs: tl.constexpr,
    tile_t: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    t_tiles = tl.cdiv(length, tile_t)
    row = tl.program_id(0) // t_tiles
    token = tl.program_id(0) % t_tiles * tile_t + tl.arange(0, tile_t)[:, None]
    wait_for_inputs(hopper)
    start = tl.load(starts + row)
    kept = token < tl.load(starts + row + 1) - start
    for done in range(0, columns, tile_c):
        column = done + tl.arange(0, tile_c)[None, :]
        wide = padded + (row * batch_step + token * token_step + column)
        tight = packed + ((start + token) * packed_step + column)
        if packs:
            tl.store(tight, tl.load(wide, kept & (column < columns)), kept & (column < columns))
        else:
            tl.store(
                wide, tl.load(tight, kept & (column < columns), 0), (token < length) & (column < columns)
            )


@dataclass(eq=False)
class Repack(FusedOp):
    """A packed tensor has a batch of 1, and all the kept tokens as its sequence. Unpacked, the rest are 0."""

    shape: tuple[Int, ...]
    """Of the result."""
    axes: Axes
    packs: bool

    def __call__(
        self, recorder: Recorder, x: torch.Tensor, starts: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        order = [*self.axes, *(axis for axis in range(len(self.shape)) if axis not in self.axes)]
        result, x = empty(self.shape, x.dtype, order), x.permute(order)
        target = result.permute(order).view(*(self.shape[axis] for axis in self.axes), -1)
        x = reshape(recorder, x, [*x.shape[:2], -1])
        x = x if x.stride(2) == 1 else dense(recorder, x)
        padded, packed = (x, target) if self.packs else (target, x)
        batch, length, columns = padded.shape
        tile_c = min(512, triton.next_power_of_2(columns))
        tile_t = 2048 // tile_c
        sizes = (length, columns, *padded.stride()[:2], packed.stride(1), self.packs, tile_t, tile_c)
        recorder.launch(_move_tokens, batch * math.ceil(length / tile_t), padded, packed, starts, *sizes)
        return result
