"""Attention of one query for each head: over the open keys alone, split over the GPU as in Flash-Decoding.

The kernel also computes the query, and the new key and value, which it appends to the cache.
"""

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
from porosx.engines.triton.kernels.pointwise import dense
from porosx.engines.triton.plan import Target
from porosx.engines.triton.recorder import Recorder, empty
from porosx.engines.triton.symbolic import Int, always, largest

if TYPE_CHECKING:
    from porosx.engines.triton.prologues import Prologue

_MAX_SPLITS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))


@kernel
def _open_spans(
    mask: Pointer, table: Pointer, heads: Size, mask_batch: Size, mask_head: Size, mask_column: Size,
    keys: Size, spans: Size, size: Size, least: tl.constexpr, tile: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """The first open key, the end of the last, and whether the mask changes any score between them.

    A bias of `least` closes a key, unless it closes all. The rest of the table is set to 0.
    """
    span, within = tl.program_id(0), tl.arange(0, tile)
    wait_for_inputs(hopper)
    for start in range(3 * spans + span * tile, size, spans * tile):
        tl.store(table + start + within, 0, start + within < size)
    first, last = tl.full((tile,), 2**30, tl.int32), tl.zeros((tile,), tl.int32)
    unchanged = tl.zeros((tile,), tl.int32)
    if mask is not None:
        mask += span // heads * mask_batch + span % heads * mask_head
        for start in range(0, keys, tile):
            key = start + within
            given = tl.load(mask + key * mask_column, key < keys, 0)
            is_open = (key < keys) & (given != 0 if least is None else ~(given.to(tl.float32) <= least))
            first, last = tl.minimum(first, tl.where(is_open, key, 2**30)), tl.where(is_open, key + 1, last)
            unchanged += is_open if least is None else is_open & (given == 0)
    end = tl.max(last)
    begin, end = tl.where(end > 0, tl.min(first), 0), tl.where(end > 0, end, keys)
    tl.store(table + 3 * span, begin)
    tl.store(table + 3 * span + 1, end)
    tl.store(table + 3 * span + 2, tl.sum(unchanged) < end - begin)


@kernel
def _fence(table: Pointer, hopper: tl.constexpr) -> None:
    """Later kernels start only once all earlier ones have ended, and so may read their results early."""
    wait_for_inputs(hopper)


@triton.jit
def _share(
    spans: Pointer, head: Block, split: Block, splits: Block, per_head: tl.constexpr, least: tl.constexpr
) -> tuple[Block, Block, Block, Block]:
    """The keys of one split, how many splits have any, and whether the mask must be read."""
    if per_head:
        start = tl.min(tl.load(spans + 3 * head, cache_modifier=".cg"))
        end, uneven = tl.max(tl.load(spans + 3 * head + 1, cache_modifier=".cg")), tl.full((), 1, tl.int32)
    else:
        start, end = tl.load(spans, cache_modifier=".cg"), tl.load(spans + 1, cache_modifier=".cg")
        uneven = tl.load(spans + 2, cache_modifier=".cg")
    each = tl.cdiv(tl.cdiv(end - start, splits), least) * least
    used = tl.cdiv(end - start, each)
    return start + split * each, tl.minimum(start + (split + 1) * each, end), used, uneven != 0


@triton.jit
def _scaled(products: Block, scale: tl.constexpr, cap: tl.constexpr) -> Block:
    """As powers of 2."""
    if cap is None:
        return products * (scale * _LOG2_E)
    else:
        return (1 - 2 / (tl.exp(products * (2 * scale)) + 1)) * (cap * _LOG2_E)


@triton.jit
def _masked(scores: Block, mask: Pointer, offset: Block, real: Block, uneven: Block) -> Block:
    if mask is not None:
        if mask.dtype.element_ty.is_floating():
            bias = tl.load(mask + offset, real & uneven, 0).to(tl.float32)
            # The least finite bias must stay finite when it is scaled.
            scores += tl.where((bias < -1e38) & (bias > -float("inf")), -1e38, bias) * _LOG2_E
        else:
            real = real & (tl.load(mask + offset, real & uneven, 1) != 0)
    return tl.where(real, scores, -float("inf"))


@triton.jit
def _raised(top: Block, other: Block) -> tuple[Block, Block]:
    """A running maximum, and what to subtract from scores so that none is -inf less -inf."""
    top = tl.maximum(top, other)
    return top, tl.where(top == -float("inf"), 0.0, top)


@kernel
def _decode_attention(
    k: Pointer, v: Pointer, mask: Pointer, spans: Pointer, arrivals: Pointer, partials: Pointer, out: Pointer,
    sources: Blocks, prologue: tl.constexpr, positions: Blocks, locate: tl.constexpr, given: tl.constexpr,
    pairs: Size, splits: Size, keys: Size,
    k_batch: Size, k_head: Size, k_row: Size, v_batch: Size, v_head: Size, v_row: Size,
    mask_batch: Size, mask_head: Size, mask_column: Size, span_batch: Size, per_head: tl.constexpr,
    kv_heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, scale: tl.constexpr, cap: tl.constexpr,
    tile_g: tl.constexpr, tile_h: tl.constexpr, tile_d: tl.constexpr, tile_s: tl.constexpr,
    tile_k: tl.constexpr, least: tl.constexpr, early: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A program has the `group` queries of one head of keys. The last split to arrive merges them all.

    If the cache and the new row's place are `given` to the graph, only the query is waited for.
    """
    if early:
        start_next(hopper)
    if not given:
        wait_for_inputs(hopper)
    dtype: tl.constexpr = k.dtype.element_ty
    pair, split = tl.program_id(0) % pairs, tl.program_id(0) // pairs
    batch, kv_head = pair // kv_heads, pair % kv_heads
    g, d = tl.arange(0, tile_h)[:, None], tl.arange(0, tile_d)[None, :]
    head = kv_head * group + tl.minimum(g, group - 1)
    k += batch * k_batch + kv_head * k_head
    v += batch * v_batch + kv_head * v_head
    mask_start = batch * mask_batch + head * mask_head if per_head else batch * mask_batch
    start, end, used, uneven = _share(spans + batch * span_batch, head, split, splits, per_head, least)
    place = -1
    if locate is not None:
        row = locate(positions, d, d < size, hopper)
        place = tl.where((row >= 0) & (row < keys), row, -1).to(tl.int32)
    if split < used:
        q, acc = tl.zeros((tile_h, tile_d), dtype), tl.zeros((tile_h, tile_d), tl.float32)
        top, total = tl.full((tile_h, 1), -float("inf"), tl.float32), tl.zeros((tile_h, 1), tl.float32)
        for k0 in range(start, end, tile_k):
            key = k0 + tl.arange(0, tile_k)
            real = (key < end) & (key != place)
            present = real[:, None] & (d < size)
            old_k = tl.load(k + (key[:, None] * k_row + d), present, 0.0, cache_modifier=".cg")
            old_v = tl.load(v + (key[:, None] * v_row + d), present, 0.0, cache_modifier=".cg")
            if k0 == start:  # Inside the loop, so that its pipeline fills before the prologue waits.
                if locate is None:
                    query = prologue(sources, batch, head, kv_head, d, d < size, hopper)
                else:
                    query, new_k, new_v = prologue(sources, batch, head, kv_head, d, d < size, hopper)
                q = as_factor(tl.broadcast_to(tl.where(d < size, query, 0.0), (tile_h, tile_d)), dtype)
                if locate is not None:  # No program reads the new row from the cache.
                    new_k, new_v = (
                        tl.where(d < size, new_k, 0.0).to(dtype),
                        tl.where(d < size, new_v, 0.0).to(dtype),
                    )
                    tl.store(k + (place * k_row + d), new_k, (split == 0) & (place >= 0) & (d < size))
                    tl.store(v + (place * v_row + d), new_v, (split == 0) & (place >= 0) & (d < size))
                    score = _scaled(tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1)[:, None], scale, cap)
                    own = (place >= start) & (place < end)
                    top = _masked(score, mask, mask_start + place * mask_column, own, uneven)
                    total = tl.where(top == -float("inf"), 0.0, 1.0)
                    acc = tl.where(top == -float("inf"), 0.0, new_v.to(tl.float32))
            scores = _scaled(tl.dot(q, as_factor(old_k, dtype).T), scale, cap)
            scores = _masked(scores, mask, mask_start + key[None, :] * mask_column, real[None, :], uneven)
            new_top, base = _raised(top, tl.max(scores, 1)[:, None])
            probs, rescale = tl.exp2(scores - base), tl.exp2(top - base)
            acc = tl.dot(as_factor(probs, dtype), as_factor(old_v, dtype), acc * rescale)
            total, top = total * rescale + tl.sum(probs, 1)[:, None], new_top
        if used == 1:
            acc *= tl.where(total == 0, 0.0, 1 / total)  # A query that sees no key gets zeros.
            tl.store(out + ((pair * group + g) * size + d), acc.to(dtype), (g < group) & (d < size))
        else:
            slot = partials + ((split * pairs + pair) * group + g) * (tile_d + 4)
            tl.store(slot + d, acc, g < group)
            tl.store(slot + tile_d, top, g < group)
            tl.store(slot + tile_d + 1, total, g < group)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + pair, 1, sem="acq_rel") == used - 1:
                _merge(partials, out, pair, pairs, used, group, size, tile_g, tile_d, tile_s)


@triton.jit
def _merge(
    partials: Pointer, out: Pointer, pair: Block, pairs: Block, used: Block, group: tl.constexpr,
    size: tl.constexpr, tile_g: tl.constexpr, tile_d: tl.constexpr, tile_s: tl.constexpr,
) -> None:  # fmt: skip
    g, d = tl.arange(0, tile_g)[:, None], tl.arange(0, tile_d)[None, :]
    top = tl.full((tile_g, 1), -float("inf"), tl.float32)
    total, acc = tl.zeros((tile_g, 1), tl.float32), tl.zeros((tile_g, tile_d), tl.float32)
    for first in range(0, used, tile_s):
        split = first + tl.arange(0, tile_s)[:, None, None]
        slot, real = (
            partials + ((split * pairs + pair) * group + g) * (tile_d + 4),
            (split < used) & (g < group),
        )
        parts = tl.load(slot + d, real, 0.0, cache_modifier=".cg")
        tops = tl.load(slot + tile_d, real, -float("inf"), cache_modifier=".cg")
        totals = tl.load(slot + tile_d + 1, real, 0.0, cache_modifier=".cg")
        new_top, base = _raised(top, tl.max(tops, 0))
        weights, rescale = tl.exp2(tops - base), tl.exp2(top - base)
        acc = acc * rescale + tl.sum(parts * weights, 0)
        total, top = total * rescale + tl.sum(totals * weights, 0), new_top
    acc *= tl.where(total == 0, 0.0, 1 / total)
    tl.store(out + ((pair * group + g) * size + d), acc.to(out.dtype.element_ty), (g < group) & (d < size))


def _distinct(mask: torch.Tensor | None, shape: Sequence[Int]) -> tuple[Int, Int, tuple[Int, Int, Int]]:
    """How many batches and heads have a row of the mask to themselves, and its strides."""
    batch, head, _, column = (0, 0, 0, 0) if mask is None else mask.expand(*shape).stride()
    batches, heads = (
        1 if always(step == 0) else size for step, size in zip((batch, head), shape, strict=False)
    )
    return batches, heads, (batch, head, column)


def _aligned(count: Int) -> int:
    return math.ceil(largest(count) / 4) * 4


@dataclass(eq=False)
class OpenSpans(FusedOp):
    """Where the open keys start and end in each row of a mask, and then each reader's arrivals."""

    shape: tuple[Int, ...]
    """Of the scores."""
    readers: int = 0

    @property
    def size(self) -> int:
        return (3 + self.readers) * _aligned(math.prod(self.shape[:2]))

    def __call__(
        self, recorder: Recorder, mask: torch.Tensor | None, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        batches, heads, strides = _distinct(mask, self.shape)
        keys, spans = self.shape[3], batches * heads
        table = empty([self.size], torch.int32)
        least = torch.finfo(mask.dtype).min if mask is not None and mask.is_floating_point() else None
        tile = max(256, min(4096, triton.next_power_of_2(largest(keys))))
        sizes = (heads, *strides, keys, spans, len(table), least, tile)
        recorder.launch(_open_spans, spans, mask, table, *sizes, warps=min(8, tile // 256))
        if recorder.target.is_hopper:
            recorder.launch(_fence, 1, table, warps=1)
        return table


class _Tile(NamedTuple):
    keys: int
    least: int
    """Keys that are worth a program of their own."""
    warps: int
    stages: int
    early: bool


def _tile_for(row_bytes: int, alone: bool, target: Target) -> _Tile:
    """One sequence gets no pipeline, whose shared memory would stay taken from the GEMVs' L1 cache."""
    keys = max(16, min(128, 16384 // row_bytes))
    if alone:
        return _Tile(2 * keys, 2 * keys, 4, 1, True)
    return _Tile(keys, 2 * keys, 4, 3 if target.shared_bytes > 150_000 else 2, False)


@dataclass(eq=False)
class DecodeAttention(FusedOp):
    """Its prologue gives the query and, if it `appends`, the new key and the new value."""

    scale: float
    cap: float | None
    """If given, scaled scores pass through `tanh` and are multiplied by it."""
    heads: int
    prologue: Prologue
    reader: int
    """Which reader of the spans it is."""
    given: bool
    """Whether the keys, the values and the operands of `row` are inputs of the graph."""
    appends: Sequence[int] = ()
    """The axes of the cache, in the order of attention's."""
    row: Prologue | None = None
    """Where it appends. Its operands follow the prologue's."""

    def __call__(
        self,
        recorder: Recorder,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        table: torch.Tensor,
        *sources: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        indices, count = [["batch", "head", "0", "column"]], len(self.prologue.sources)
        if order := list(self.appends):
            k, v = k.permute(order), v.permute(order)
            new = [("batch", "kv_head", "0", "column")[order.index(axis)] for axis in range(4)]
            indices += [new, new]
        prologue = self.prologue.bind(recorder, sources[:count], ["batch", "head", "kv_head"], indices)
        locate = (
            self.row.bind(recorder, sources[count:], [], [["0"]], waits=False) if self.row else [None] * 2
        )
        given = self.given and k.stride(3) == v.stride(3) == 1
        k, v = (one if one.stride(3) == 1 else dense(recorder, one) for one in (k, v))
        (batch, kv_heads, keys, size), target = k.shape, recorder.target
        group, pairs, shape = self.heads // kv_heads, batch * kv_heads, (batch, self.heads, 1, keys)
        batches, heads, mask_strides = _distinct(mask, shape)
        tile_g, tile_d = triton.next_power_of_2(group), max(16, triton.next_power_of_2(size))
        partials = empty([max(largest(pairs), 2 * target.sm_count) * group * (tile_d + 4)], torch.float32)
        result = empty((*shape[:3], size), k.dtype)
        arrivals = table[(3 + self.reader) * _aligned(batch * self.heads) :]

        def run(tile: _Tile) -> None:
            most = min(_MAX_SPLITS, math.ceil(largest(keys) / tile.least))
            splits = torch.sym_max(1, torch.sym_min(most, 2 * target.sm_count // pairs))
            recorder.launch(
                _decode_attention, pairs * splits, k, v, mask, table, arrivals, partials, result,
                *prologue, *locate, given, pairs, splits, keys, *k.stride()[:3], *v.stride()[:3],
                *mask_strides, 0 if always(batches == 1) else 3 * heads, heads > 1,
                kv_heads, group, size, self.scale, self.cap,
                tile_g, max(16, tile_g), tile_d, max(1, min(16, 4096 // (tile_g * tile_d))),
                tile.keys, tile.least, tile.early, warps=tile.warps * (1 + (tile_g > 16)),
                stages=tile.stages,
            )  # fmt: skip

        def candidates() -> list[_Tile]:
            return [_tile_for(tile_d * k.itemsize, recorder.expected(batch) == 1, target)]

        recorder.choose(("decode attention", batch), candidates, run)
        return result
