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
_MAX_PREFETCHED = 8 << 20
"""Bytes of the next layer. More would hold up the loads that attention is waiting for."""
_THIN = 16
"""The filters of a program that has several rows."""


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
def _as_fixed_point(x: Block) -> tuple[Block, Block, Block]:
    """Each four values as two words of 16-bit integers, and their step."""
    even, odd = tl.split(tl.reshape(x, (1, x.shape[1] // 4, 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    nan: tl.constexpr = tl.PropagateNan.ALL
    peak = tl.maximum(tl.maximum(tl.abs(a), tl.abs(b), nan), tl.maximum(tl.abs(c), tl.abs(d), nan), nan)
    step = tl.maximum(peak, 1e-30, nan) * (1 / 32760)
    low, high = tl.inline_asm_elementwise(  # Adding 1.5 * 2**23 leaves an integer in a float's last bits.
        "{ .reg .f32 r, s, t; rcp.approx.ftz.f32 r, $6; "
        "fma.rn.f32 s, $2, r, 0f4B400000; fma.rn.f32 t, $3, r, 0f4B400000; prmt.b32 $0, s, t, 0x5410; "
        "fma.rn.f32 s, $4, r, 0f4B400000; fma.rn.f32 t, $5, r, 0f4B400000; prmt.b32 $1, s, t, 0x5410; }",
        "=&r,=&r,r,r,r,r,r", [a, b, c, d, step], (tl.int32, tl.int32), True, 1,
    )  # fmt: skip
    return low, high, step


@triton.jit
def _sums(weights: Block, x: Blocks) -> Block:
    """8-bit weights come in words, since to widen each would take longer than to read it."""
    if weights.dtype == tl.int32:
        low, high, step = x
        products = tl.inline_asm_elementwise(
            "{ .reg .b32 t; dp2a.lo.s32.s32 t, $1, $3, 0; dp2a.hi.s32.s32 $0, $2, $3, t; }",
            "=r,r,r,r", [low, high, weights], tl.int32, True, 1,
        )  # fmt: skip
        return tl.sum(products.to(tl.float32) * step, 1)
    else:
        return tl.sum(weights.to(tl.float32) * x, 1)


@triton.jit
def _prefetch_share(matrix: Pointer, size: tl.constexpr) -> None:
    """Bring this program's `size` bytes into the L2 cache."""
    start = matrix.to(tl.int64) + tl.program_id(0) * size
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.b32 $0, %tid.x; setp.eq.u32 p, $0, 0; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r", [start, tl.full((), size, tl.int32)], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def _affine(scale: Pointer, bias: Pointer, n: Block, real: Block) -> tuple[Block, Block]:
    factor = 1.0 if scale is None else tl.load(scale + n, real, 0.0)
    shift = 0.0 if bias is None else tl.load(bias + n, real, 0.0)
    return factor, shift


@triton.jit
def _filters(
    weight: Pointer, n: Block, count: Block, depth: tl.constexpr, tile_k: tl.constexpr, pack: tl.constexpr,
    vec: tl.constexpr,
) -> Block:  # fmt: skip
    """With `pack` weights to a word. They are read once, and should push nothing else out of the cache."""
    if pack > 1:
        weight = weight.to(tl.pointer_type(tl.int32))
    k = tl.arange(0, tile_k // pack)[None, :]
    offset = tl.max_contiguous(n[:, None] * (depth // pack) + k, [1, vec // pack])
    real = (n[:, None] < count) & (k < depth // pack)
    return tl.load(weight + offset, real, 0, eviction_policy="evict_first")


@kernel
def _gemv(
    w0: Pointer, w1: Pointer, w2: Pointer, n0: tl.constexpr, n1: tl.constexpr, n2: tl.constexpr,
    paired: tl.constexpr, scale: Pointer, bias: Pointer, depth: tl.constexpr,
    sources: Blocks, prologue: tl.constexpr, operands: Blocks, epilogue: tl.constexpr, residual: tl.constexpr,
    next0: Pointer, next1: Pointer, ahead: tl.constexpr,
    tile_n: tl.constexpr, tile_k: tl.constexpr, vec: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """One row. A program loads `tile_n` whole filters, and `ahead` bytes of the next, before it waits."""
    start_next(hopper)
    pack: tl.constexpr = 4 if hopper and w0.dtype.element_ty == tl.int8 and vec >= 4 else 1
    weight, first, count, before = _locate(tl.program_id(0), w0, w1, w2, n0, n1, n2, tile_n)
    n, k = first + tl.arange(0, tile_n), tl.arange(0, tile_k)[None, :]
    column, real = before + n, n < count
    w = _filters(weight, n, count, depth, tile_k, pack, vec)
    factor, shift = _affine(scale, bias, column, real)
    if paired:
        u = _filters(w1, n, count, depth, tile_k, pack, vec)
        u_factor, u_shift = _affine(scale, bias, n0 + n, real)
    if hopper and ahead:
        _prefetch_share(next0, ahead)
        if next1 is not None:
            _prefetch_share(next1, ahead)
    if residual:
        wait_for_inputs(hopper)
    extras = epilogue("load", None, None, operands, 0, column, real, real, 0, hopper)
    row = tl.where(k < depth, prologue(sources, k, k < depth, hopper), 0.0)
    x = _as_fixed_point(row) if pack > 1 else row
    result = _sums(w, x) * factor + shift
    if paired:
        other = _sums(u, x) * u_factor + u_shift
        epilogue("store", (result, other), extras, operands, 0, column, real, real, 0, hopper)
    else:
        epilogue("store", result, extras, operands, 0, column, real, real, 0, hopper)


@kernel
def _rows(
    sources: Blocks, prologue: tl.constexpr, out: Pointer, depth: tl.constexpr, tile_k: tl.constexpr,
    hopper: tl.constexpr,
) -> None:  # fmt: skip
    row, k = tl.program_id(0), tl.arange(0, tile_k)[None, :]
    x = prologue(sources, row, k, k < depth, hopper)
    tl.store(out + (row * depth + k), x.to(out.dtype.element_ty), k < depth)


@kernel
def _thin_gemm(
    w0: Pointer, w1: Pointer, w2: Pointer, n0: tl.constexpr, n1: tl.constexpr, n2: tl.constexpr,
    paired: tl.constexpr, scale: Pointer, bias: Pointer, depth: tl.constexpr,
    x: Pointer, rows: Size, row_step: Size, operands: Blocks, epilogue: tl.constexpr,
    tile_n: tl.constexpr, tile_k: tl.constexpr, split_k: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """All rows on tensor cores, each warp with its own part of the depth."""
    weight, first, count, before = _locate(tl.program_id(0), w0, w1, w2, n0, n1, n2, tile_n)
    m, n = tl.arange(0, 16)[:, None], first + tl.arange(0, tile_n)[None, :]
    real, k_base = n < count, tl.arange(0, split_k)[:, None, None] * tile_k
    k_a, k_b = k_base + tl.arange(0, tile_k)[None, None, :], k_base + tl.arange(0, tile_k)[None, :, None]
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


class _ForRows(NamedTuple):
    depth: int
    warps: int
    stages: int


def _for_one_row(filters: int, depth: int, itemsize: int, matrices: int, target: Target) -> _ForOneRow:
    """Nothing is timed: alone a layer's weights stay in the L2 cache, which says little of a whole step.

    Short filters go to a single warp, which needs no barrier.
    """
    row = triton.next_power_of_2(depth) * itemsize * matrices
    tile = max(1, min(16, (4096 if depth < 2048 else 16384) * min(itemsize, 2) // row))
    return _ForOneRow(tile, max(1, min(16, tile * row // (4096 * min(itemsize, 2)))))


def _for_rows(filters: int, depth: int, itemsize: int, matrices: int, target: Target) -> _ForRows:
    """Where each multiprocessor has one program, that must keep more loads under way."""
    alone = filters <= _THIN * target.sm_count and depth >= 4096 and matrices == 1
    tile = (128 if depth >= 1024 else 64) // max(1, itemsize // 2)
    return _ForRows(tile, 4 if alone else 2, 4 if target.shared_bytes > 150_000 else 3)


@dataclass(eq=False)
class Gemv(FusedOp):
    """Layers that share their input. The results lie side by side, or if `paired` reach one epilogue."""

    weights: Sequence[torch.Tensor]
    scale: torch.Tensor | None
    bias: torch.Tensor | None
    """In float32, for all filters."""
    prologue: Prologue
    paired: bool = False
    upcoming: Sequence[torch.Tensor] = ()
    """The next layer's weights, where memory would otherwise be idle until it starts."""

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
            programs, sizes = tiles(tile.filters), [one.nbytes for one in self.upcoming]
            upcoming, ahead = (self.upcoming, min(sizes)) if 0 < sum(sizes) <= _MAX_PREFETCHED else ((), 0)
            following = [*map(recorder.constant, upcoming[:2]), None, None][:2]
            args = (*layer, *prologue, *bound, bool(extras), *following, ahead // programs // 128 * 128)
            recorder.launch(
                _gemv, programs, *args, tile.filters, padded, math.gcd(8, depth), warps=tile.warps
            )

        def for_rows(tile: _ForRows) -> None:
            x = pitched(recorder, sources[0]) if self.prologue.is_empty else empty((rows, depth), like.dtype)
            if not self.prologue.is_empty:
                prologue = self.prologue.bind(
                    recorder, sources, ["row"], [[*unravelled("row", shape), "column"]]
                )
                warps = max(1, min(16, padded // 256))
                recorder.launch(_rows, rows, *prologue, x, depth, padded, warps=warps)
            bound = self.epilogue.bind(tensors, 1)
            args = (*layer, x, rows, x.stride(0), *bound, _THIN, tile.depth, tile.warps)
            recorder.launch(_thin_gemm, tiles(_THIN), *args, warps=tile.warps, stages=tile.stages)

        def candidates() -> list[_ForOneRow | _ForRows]:
            choose = _for_one_row if recorder.is_one(rows) else _for_rows
            return [choose(sum(counts), depth, self.weights[0].itemsize, 1 + self.paired, recorder.target)]

        def run(tile: _ForOneRow | _ForRows) -> None:
            return for_one_row(tile) if isinstance(tile, _ForOneRow) else for_rows(tile)

        recorder.choose(("gemv", rows, sum(counts), depth), candidates, run)
        return tensors[0]
