"""Linear layers of a few rows, as in decoding. They stream their weights, in `nn.Linear`'s layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Block,
    Blocks,
    FusedOp,
    Pointer,
    Size,
    as_factor,
    kernel,
    prefetch_lines,
    start_next,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.index_map import unravelled
from porosx.engines.triton.kernels.pointwise import pitched
from porosx.engines.triton.plan import Target
from porosx.engines.triton.recorder import Recorder, empty

if TYPE_CHECKING:
    from porosx.engines.triton.prologues import Prologue

MAX_ROWS, MAX_DEPTH, MAX_WEIGHTS = 16, 32768, 3


@triton.jit
def _locate(
    tile: Block, w0: Pointer, w1: Pointer, w2: Pointer, n0: tl.constexpr, n1: tl.constexpr, n2: tl.constexpr,
    tile_n: tl.constexpr,
) -> tuple[Pointer, Block, Block, Block]:  # fmt: skip
    """A tile's matrix, its first filter there, the matrix's filters, and those of the matrices before."""
    weight, first, count, before = w0, tile * tile_n, n0, 0
    if n1 > 0:
        first -= (n0 + tile_n - 1) // tile_n * tile_n
        past = first >= 0
        weight, count, before = tl.where(past, w1, w0), tl.where(past, n1, n0), tl.where(past, n0, 0)
        first = tl.where(past, first, tile * tile_n)
    if n2 > 0:
        further = tile - ((n0 + tile_n - 1) // tile_n + (n1 + tile_n - 1) // tile_n)
        past = further >= 0
        weight, count, before = (
            tl.where(past, w2, weight),
            tl.where(past, n2, count),
            tl.where(past, n0 + n1, before),
        )
        first = tl.where(past, further * tile_n, first)
    return weight, first, count, before


@triton.jit
def _widened(weight: Block, hopper: tl.constexpr) -> Block:
    """A GPU converts integers slowly, so each becomes the last byte of 2**23 instead."""
    if hopper and weight.dtype == tl.int8:
        shifted = tl.inline_asm_elementwise(
            "{ .reg .b32 t; xor.b32 t, $4, 0x80808080; prmt.b32 $0, t, 0x4B000000, 0x7650; "
            "prmt.b32 $1, t, 0x4B000000, 0x7651; prmt.b32 $2, t, 0x4B000000, 0x7652; "
            "prmt.b32 $3, t, 0x4B000000, 0x7653; }",
            "=r,=r,=r,=r,r", [weight], tl.int32, False, 4,
        )  # fmt: skip
        return shifted.to(tl.float32, bitcast=True) - 8388736.0
    else:
        return weight.to(tl.float32)


@triton.jit
def _affine(scale: Pointer, bias: Pointer, n: Block, real: Block) -> tuple[Block, Block]:
    factor = 1.0 if scale is None else tl.load(scale + n, real, 0.0)
    shift = 0.0 if bias is None else tl.load(bias + n, real, 0.0)
    return factor, shift


@triton.jit
def _filters(
    weight: Pointer, n: Block, count: Block, k: Block, depth: tl.constexpr, vec: tl.constexpr,
    evict: tl.constexpr,
) -> Block:  # fmt: skip
    offset = tl.max_contiguous(n[:, None] * depth + k, [1, vec])
    return tl.load(weight + offset, (n[:, None] < count) & (k < depth), 0.0, eviction_policy=evict)


@kernel
def _gemv(
    w0: Pointer, w1: Pointer, w2: Pointer, n0: tl.constexpr, n1: tl.constexpr, n2: tl.constexpr,
    paired: tl.constexpr, scale: Pointer, bias: Pointer, depth: tl.constexpr,
    sources: Blocks, prologue: tl.constexpr, operands: Blocks, epilogue: tl.constexpr,
    tile_n: tl.constexpr, tile_k: tl.constexpr, steps: tl.constexpr, vec: tl.constexpr, early: tl.constexpr,
    evict: tl.constexpr, residual: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """One row. A program has `steps` times `tile_n` whole filters, the first of them before it waits."""
    if early:
        start_next(hopper)
    weight, first, count, before = _locate(tl.program_id(0), w0, w1, w2, n0, n1, n2, tile_n * steps)
    n, k = first + tl.arange(0, tile_n), tl.arange(0, tile_k)[None, :]
    w = _filters(weight, n, count, k, depth, vec, evict)
    factor, shift = _affine(scale, bias, before + n, n < count)
    if paired:
        u = _filters(w1, n, count, k, depth, vec, evict)
        u_factor, u_shift = _affine(scale, bias, n0 + n, n < count)
    if residual:
        wait_for_inputs(hopper)
        extras = epilogue("load", None, None, operands, 0, before + n, n < count, n < count, 0, hopper)
    x = tl.where(k < depth, prologue(sources, k, k < depth, hopper), 0.0)
    for step in tl.static_range(steps):
        column, real = before + n, n < count
        if step or not residual:
            extras = epilogue("load", None, None, operands, 0, column, real, real, 0, hopper)
        result = tl.sum(_widened(w, hopper) * x, 1) * factor + shift
        if paired:
            other = tl.sum(_widened(u, hopper) * x, 1) * u_factor + u_shift
        if step + 1 < steps:
            n += tile_n
            w = _filters(weight, n, count, k, depth, vec, evict)
            factor, shift = _affine(scale, bias, before + n, n < count)
            if paired:
                u = _filters(w1, n, count, k, depth, vec, evict)
                u_factor, u_shift = _affine(scale, bias, n0 + n, n < count)
        if paired:
            epilogue("store", (result, other), extras, operands, 0, column, real, real, 0, hopper)
        else:
            epilogue("store", result, extras, operands, 0, column, real, real, 0, hopper)


@kernel
def _rows(
    sources: Blocks, prologue: tl.constexpr, out: Pointer, depth: tl.constexpr, tile_k: tl.constexpr,
    early: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    if early:
        start_next(hopper)
    row, k = tl.program_id(0), tl.arange(0, tile_k)[None, :]
    x = prologue(sources, row, k, k < depth, hopper)
    tl.store(out + (row * depth + k), x.to(out.dtype.element_ty), k < depth)


@kernel
def _thin_gemm(
    w0: Pointer, w1: Pointer, w2: Pointer, n0: tl.constexpr, n1: tl.constexpr, n2: tl.constexpr,
    paired: tl.constexpr, scale: Pointer, bias: Pointer, depth: tl.constexpr,
    x: Pointer, rows: Size, row_step: Size, operands: Blocks, epilogue: tl.constexpr,
    tile_n: tl.constexpr, tile_k: tl.constexpr, split_k: tl.constexpr, ahead: tl.constexpr,
    early: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """All rows on tensor cores, each warp with its own part of the depth."""
    if early:
        start_next(hopper)
    weight, first, count, before = _locate(tl.program_id(0), w0, w1, w2, n0, n1, n2, tile_n)
    m, n = tl.arange(0, 16)[:, None], first + tl.arange(0, tile_n)[None, :]
    real, k_base = n < count, tl.arange(0, split_k)[:, None, None] * tile_k
    k_a, k_b = k_base + tl.arange(0, tile_k)[None, None, :], k_base + tl.arange(0, tile_k)[None, :, None]
    if ahead:
        line = tl.arange(0, ahead)[:, None] * (1024 // w0.dtype.element_ty.primitive_bitwidth)
        lines = tl.minimum(n, count - 1) * depth + tl.minimum(line, depth - 1)
        prefetch_lines(weight + lines, hopper)
        if paired:
            prefetch_lines(w1 + lines, hopper)
    factor, shift = _affine(scale, bias, before + n, real)
    if paired:
        u_factor, u_shift = _affine(scale, bias, n0 + n, real)
    wait_for_inputs(hopper)
    extras = epilogue("load", None, None, operands, m, before + n, m < rows, real, 0, hopper)
    dtype: tl.constexpr = x.dtype.element_ty
    acc, u_acc = tl.zeros((split_k, 16, tile_n), tl.float32), tl.zeros((split_k, 16, tile_n), tl.float32)
    for k0 in range(0, depth, tile_k * split_k):
        a = as_factor(tl.load(x + (m * row_step + k0 + k_a), (m < rows) & (k0 + k_a < depth), 0.0), dtype)
        offset, inside = n * depth + k0 + k_b, real & (k0 + k_b < depth)
        acc = tl.dot(a, as_factor(tl.load(weight + offset, inside, 0.0), dtype), acc)
        if paired:
            u_acc = tl.dot(a, as_factor(tl.load(w1 + offset, inside, 0.0), dtype), u_acc)
    result = tl.sum(acc, 0) * factor + shift
    if paired:
        other = tl.sum(u_acc, 0) * u_factor + u_shift
        epilogue("store", (result, other), extras, operands, m, before + n, m < rows, real, 0, hopper)
    else:
        epilogue("store", result, extras, operands, m, before + n, m < rows, real, 0, hopper)


class _ForOneRow(NamedTuple):
    filters: int
    warps: int
    steps: int
    vec: int
    early: bool
    evict: str


class _ForRows(NamedTuple):
    filters: int
    depth: int
    warps: int
    stages: int
    ahead: int
    early: bool = False


def _for_one_row(filters: int, depth: int, itemsize: int, matrices: int, target: Target) -> _ForOneRow:
    """Nothing is timed: alone a layer's weights stay in the L2 cache, which says little of a whole step."""
    row = triton.next_power_of_2(depth) * itemsize * matrices
    tile = max(1, min(16, 16384 // row))
    return _ForOneRow(tile, max(4, min(16, tile * row // 4096)), 1, 8, False, "")


def _for_rows(filters: int, depth: int, itemsize: int, matrices: int, target: Target) -> _ForRows:
    tile = 32 if filters * matrices >= 64 * target.sm_count and matrices == 1 else 16
    return _ForRows(tile, 32 if itemsize > 2 or depth < 1024 else 64, 4, 4, 16)


@dataclass(eq=False)
class Gemv(FusedOp):
    """Layers that share their input. The results lie side by side, or if `paired` reach one epilogue."""

    weights: Sequence[torch.Tensor]
    scale: torch.Tensor | None
    bias: torch.Tensor | None
    """In float32, for all filters."""
    prologue: Prologue
    paired: bool = False

    def __call__(
        self,
        recorder: Recorder,
        *sources: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        like, unused = self.prologue.nodes[0].meta["val"], MAX_WEIGHTS - len(self.weights)
        (*shape, depth), counts = like.shape, [len(one) for one in self.weights[: 1 if self.paired else None]]
        tensors, rows = self.operands((*shape, sum(counts)), None, extras, out), math.prod(shape)
        matrices = (*map(recorder.constant, self.weights), *[None] * unused, *[*counts, 0, 0][:MAX_WEIGHTS])
        layer = (*matrices, self.paired, *map(recorder.constant, (self.scale, self.bias)), depth)
        padded = triton.next_power_of_2(depth)

        def tiles(size: int) -> int:
            return sum(math.ceil(count / size) for count in counts)

        def for_one_row(tile: _ForOneRow) -> None:
            prologue = self.prologue.bind(recorder, sources, [], [[*["0"] * len(shape), "column"]])
            bound = self.epilogue.bind(
                [one.as_strided(one.shape[-1:], one.stride()[-1:]) for one in tensors], 1
            )
            args = (
                *layer,
                *prologue,
                *bound,
                tile.filters,
                padded,
                tile.steps,
                math.gcd(tile.vec, depth),
                tile.early,
                tile.evict,
                bool(extras),
            )
            recorder.launch(_gemv, tiles(tile.filters * tile.steps), *args, warps=tile.warps)

        def for_rows(tile: _ForRows) -> None:
            x = pitched(recorder, sources[0]) if self.prologue.is_empty else empty((rows, depth), like.dtype)
            if not self.prologue.is_empty:
                prologue = self.prologue.bind(
                    recorder, sources, ["row"], [[*unravelled("row", shape), "column"]]
                )
                recorder.launch(
                    _rows, rows, *prologue, x, depth, padded, tile.early, warps=max(1, min(16, padded // 256))
                )
            bound = self.epilogue.bind(tensors, 1)
            args = (
                *layer,
                x,
                rows,
                x.stride(0),
                *bound,
                tile.filters,
                tile.depth,
                tile.warps,
                tile.ahead,
                tile.early,
            )
            recorder.launch(_thin_gemm, tiles(tile.filters), *args, warps=tile.warps, stages=tile.stages)

        def candidates() -> list[_ForOneRow | _ForRows]:
            choose = _for_one_row if recorder.is_one(rows) else _for_rows
            return [choose(sum(counts), depth, self.weights[0].itemsize, 1 + self.paired, recorder.target)]

        def run(tile: _ForOneRow | _ForRows) -> None:
            return for_one_row(tile) if isinstance(tile, _ForOneRow) else for_rows(tile)

        recorder.choose(("gemv", rows, sum(counts), depth), candidates, run)
        return tensors[0]
