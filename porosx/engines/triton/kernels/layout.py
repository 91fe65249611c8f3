"""The layout kernel: any chain of reshapes, permutes, slices, pads and casts of a tensor, as one gather.

The chain is run once on the offsets of its input's elements, which tells where each result comes from.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    FusedOp,
    Pointer,
    Size,
    channels_last,
    kernel,
    multiple,
    store_result,
    wait_for_inputs,
)
from porosx.engines.triton.tuning import Launch, Tile
from porosx.ir import aliasing


@kernel
def _gather(
    x: Pointer, table: Pointer, residual: Pointer, out: Pointer, vectors: Size, period: Size, step: Size,
    vec: tl.constexpr, tile: tl.constexpr, act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    vector, within = tl.program_id(0) * tile + tl.arange(0, tile)[:, None], tl.arange(0, vec)[None, :]
    start = tl.load(table + vector % period)
    offset = start * vec + vector // period * multiple(step, vec) + within
    wait_for_inputs(hopper)
    value = tl.load(x + offset, (vector < vectors) & (start >= 0), 0.0).to(tl.float32)
    store_result(value, out, residual, vector * vec + within, vector < vectors, act1, act2, hopper)


class _GatherTable(NamedTuple):
    starts: torch.Tensor
    """Of each vector of `vec` elements, in vectors, or -1 for zeros. Each repeat adds `step`."""
    vec: int
    step: int
    shape: torch.Size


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
    return _GatherTable(flat[::vec] // vec, vec, step, offsets.shape)


@dataclass(eq=False)
class LayoutTransform(FusedOp):
    chain: Callable[[torch.Tensor], torch.Tensor]
    """The chain without its casts."""
    for_images: bool = False
    """Whether the result is best laid out with its channels last."""
    _tables: dict[tuple[int, ...], _GatherTable | None] = field(default_factory=dict)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if x.stride() not in self._tables:
            changes = residual is not None or self.epilogue.act1 or self.epilogue.dtype != x.dtype
            self._tables[x.stride()] = self._table(x) if changes or not self._is_view(x) else None
        table = self._tables[x.stride()]
        if table is None:
            return self.chain(x)
        if residual is not None:
            residual = channels_last(residual) if self.for_images else residual.contiguous()
        out = x.new_empty(table.shape, dtype=self.epilogue.dtype)
        vectors = out.numel() // table.vec
        operands = (x, table.starts, residual, out, vectors, len(table.starts), table.step, table.vec)

        def launch(tile: Tile) -> Launch:
            arguments = (*operands, tile[0] // table.vec, self.epilogue.act1, self.epilogue.act2)
            return Launch(_gather, math.ceil(out.numel() / tile[0]), arguments, {})

        problem = ("rearrange", vectors, table.vec, x.dtype, residual is None, *self.epilogue)
        self.tuner.run(problem, lambda: [(512,), (2048,)], launch)
        return out.movedim(-1, 1) if self.for_images else out

    def _is_view(self, x: torch.Tensor) -> bool:
        probe = torch.empty_strided(x.shape, x.stride(), device="meta")
        return aliasing.storage(self.chain(probe)) == aliasing.storage(probe)

    def _table(self, x: torch.Tensor) -> _GatherTable:
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        places = torch.arange(1, span + 1, dtype=torch.int32, device=x.device).as_strided(x.shape, x.stride())
        offsets = self.chain(places) - 1
        periods = {*x.shape[:1], *offsets.shape[:1]}
        return _tabulate(offsets.movedim(1, -1) if self.for_images else offsets, periods)
