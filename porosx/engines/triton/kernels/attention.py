"""The attention kernel: one pass over the keys with an online softmax, as in FlashAttention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Blocks,
    FusedOp,
    Pointer,
    Size,
    Tile,
    alignment,
    kernel,
    multiple,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.pointwise import (
    MAX_ROW_LENGTH,
    Pointwise,
    copy,
    memory_order,
    pointwise,
    reshape,
)
from porosx.engines.triton.kernels.tma import can_map
from porosx.engines.triton.recorder import Recorder, empty
from porosx.engines.triton.symbolic import Int, always, largest, varies
from porosx.ir.aliasing import storage

MAX_HEAD = 256
_MAX_SCORES = 2**28
_CUDNN, _FLASH = "cudnn", "flash"
_LIBRARY_FROM = 512
"""Keys. With fewer, a library gains less than its launch costs."""
_SKIP_FROM, _MAX_PADDING = 512, 8192
"""The numbers of keys at which a padding mask is first scanned for its open part."""


@kernel
def _row_spans(
    mask: Pointer, spans: Pointer, queries: Size, keys: Size, mask_batch: Size, mask_row: Size,
    mask_column: Size, tile: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A query's first open key, the end of its last, and that end again if all between are open."""
    row = tl.program_id(0)
    mask += row // queries * mask_batch + row % queries * mask_row
    first = tl.full((tile,), 2**31 - 1, tl.int32)
    end, count = tl.zeros((tile,), tl.int32), tl.zeros((tile,), tl.int32)
    wait_for_inputs(hopper)
    for k0 in range(0, keys, tile):
        key = k0 + tl.arange(0, tile)
        is_open = tl.load(mask + key * mask_column, key < keys, 0) != 0
        first, end = tl.where(is_open, tl.minimum(first, key), first), tl.where(is_open, key + 1, end)
        count += is_open.to(tl.int32)
    least, most = tl.minimum(tl.min(first), keys), tl.max(end)
    tl.store(spans + 3 * row, least)
    tl.store(spans + 3 * row + 1, most)
    tl.store(spans + 3 * row + 2, tl.where(tl.sum(count) == most - least, most, 0))


@kernel
def _attention(
    q: Pointer, k: Pointer, v: Pointer, mask: Pointer, spans: Pointer, starts: Pointer, row_spans: Pointer,
    operands: Blocks, epilogue: tl.constexpr, heads: Size, mask_heads: Size,
    q_batch: Size, q_head: Size, q_row: Size, k_batch: Size, k_head: Size, k_row: Size,
    v_batch: Size, v_head: Size, v_row: Size, mask_batch: Size, mask_head: Size,
    mask_row: tl.constexpr, mask_column: tl.constexpr, mask_vec: tl.constexpr,
    queries: tl.constexpr, keys: tl.constexpr, size: tl.constexpr, scale: tl.constexpr,
    kv_group: tl.constexpr, causal: tl.constexpr, padding: tl.constexpr,
    tile_d: tl.constexpr, tile_q: tl.constexpr, tile_k: tl.constexpr, ragged: tl.constexpr,
    hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`kv_group` query heads share each head of keys and values. `spans` has each tile's keys, if not all.

    With `padding` the mask is one row of at most so many booleans, whose closed ends are skipped.
    With `row_spans` closed tiles are skipped, and open ones have a second loop, which reads no mask.
    With `starts` all but the mask are packed, and each sequence has its own length.
    """
    log2_e: tl.constexpr = 1.4426950408889634
    q_tiles = (queries + tile_q - 1) // tile_q
    pair = tl.program_id(0) // q_tiles
    batch, head = pair // heads, pair % heads
    q_tile = q_tiles - 1 - tl.program_id(0) % q_tiles  # Under a causal mask the last take longest.
    row = q_tile * tile_q + tl.arange(0, tile_q)[:, None]
    d = tl.arange(0, tile_d)[None, :]
    q += multiple(batch * q_batch + head * q_head, 8) + d
    k += multiple(batch * k_batch + head // kv_group * k_head, 8) + d
    v += multiple(batch * v_batch + head // kv_group * v_head, 8) + d
    valid = (row < queries) & (d < size)
    row_max = tl.full((tile_q,), -float("inf"), tl.float32)
    row_sum, acc = tl.zeros((tile_q,), tl.float32), tl.zeros((tile_q, tile_d), tl.float32)
    wait_for_inputs(hopper)

    first = batch * queries
    if starts is not None:
        first = tl.load(starts + batch)
        queries = tl.load(starts + batch + 1) - first
        keys = tl.where(q_tile * tile_q < queries, queries, 0)
        q, k, v = (
            q + first * multiple(q_row, 8),
            k + first * multiple(k_row, 8),
            v + first * multiple(v_row, 8),
        )
        valid &= row < queries
    query = tl.load(q + row * multiple(q_row, 8), valid, 0.0)
    key_start, key_end = 0, tl.minimum(keys, (q_tile + 1) * tile_q) if causal else keys
    if spans is not None:
        key_start, key_end = tl.load(spans + 2 * q_tile) // tile_k * tile_k, tl.load(spans + 2 * q_tile + 1)
    if padding:
        every = tl.arange(0, padding)
        start = pair // mask_heads * mask_batch + pair % mask_heads * mask_head
        is_open = tl.load(mask + (start + every * mask_column), every < keys, 0) != 0
        key_start = tl.min(tl.where(is_open, every, keys)) // tile_k * tile_k
        key_end = tl.minimum(key_end, tl.max(tl.where(is_open, every + 1, 0)))
    if row_spans is not None:
        own = row_spans + 3 * (
            batch * queries + tl.minimum(q_tile * tile_q + tl.arange(0, tile_q), queries - 1)
        )
        firsts = tl.load(own)
        key_start = tl.maximum(tl.min(firsts), 0) // tile_k * tile_k  # While tiles are timed they are noise.
        key_end = tl.minimum(key_end, tl.max(tl.load(own + 1)))
        open_start = tl.maximum(tl.cdiv(tl.max(firsts), tile_k) * tile_k, key_start)
        open_keys = tl.maximum(tl.minimum(tl.min(tl.load(own + 2)), key_end) - open_start, 0)
        open_keys = open_keys // tile_k * tile_k
        key_end -= open_keys
    for all_open in tl.static_range(1 if row_spans is None else 2):
        if all_open:
            key_start, key_end = open_start, open_start + open_keys
        for k0 in range(key_start, key_end, tile_k):
            key = k0 + tl.arange(0, tile_k)
            if row_spans is not None and not all_open:
                key += tl.where(k0 < open_start, 0, open_keys)
            present = d < size if all_open else (key[:, None] < keys) & (d < size)
            scores = tl.dot(query, tl.load(k + key[:, None] * multiple(k_row, 8), present, 0.0).T) * (
                scale * log2_e
            )
            if row_spans is not None:
                if not all_open:
                    place = batch * mask_batch + row * mask_row + key[None, :] * mask_column
                    seen = tl.load(mask + place, (row < queries) & (key[None, :] < keys), 0)
                    scores = tl.where(seen != 0, scores, -float("inf"))
            elif mask is not None:
                offset = multiple(pair // mask_heads * mask_batch + pair % mask_heads * mask_head, mask_vec)
                offset += row * mask_row + key[None, :] * mask_column
                given = tl.load(mask + offset, (row < queries) & (key[None, :] < keys), 0)
                if mask.dtype.element_ty.is_floating():
                    bias = given.to(tl.float32)
                    # The least finite bias must stay finite when it is scaled.
                    scores += tl.where((bias < -1e38) & (bias > -float("inf")), -1e38, bias) * log2_e
                else:
                    scores = tl.where(given != 0, scores, -float("inf"))
            if causal:
                scores = tl.where(key[None, :] <= row, scores, -float("inf"))
            if ragged:
                scores = tl.where(key[None, :] < keys, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            safe_max = tl.where(new_max == -float("inf"), 0.0, new_max)
            probs, rescale = tl.exp2(scores - safe_max[:, None]), tl.exp2(row_max - safe_max)
            values = tl.load(v + key[:, None] * multiple(v_row, 8), present, 0.0)
            acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None])
            row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
    acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]  # A query that sees no key gets zeros.
    column = head * size + d
    epilogue("store", acc, None, operands, first + row, column, row < queries, d < size, heads * size, hopper)


def _spans_in_prefill(recorder: Recorder, mask: torch.Tensor, shape: Sequence[Int]) -> torch.Tensor | None:
    """Once for all the layers that share a mask. Elsewhere they would mislead the tuner."""
    (batch, _, queries, keys), steps = shape, mask.expand(*shape).stride()
    if (
        not recorder.sizes
        or recorder.sizes.rows is None
        or mask.dtype != torch.bool
        or not always(steps[1] == 0)
    ):
        return None
    if (
        key := (storage(mask), str((mask.storage_offset(), steps, batch, queries, keys)))
    ) not in recorder.shared:
        spans = empty([3 * batch * queries], torch.int32)
        recorder.shared[key] = spans
        recorder.launch(_row_spans, batch * queries, mask, spans, queries, keys, steps[0], *steps[2:], 1024)
    return recorder.shared[key]


@dataclass(eq=False)
class Attention(FusedOp):
    scale: float
    grouping: tuple[int, int]
    """The batch and the heads as the mask counts them. The operands may divide their product otherwise."""
    causal: bool
    reachable: torch.Tensor | None = None
    """Under a constant mask, which keys each query may see in any head."""
    padded: tuple[Int, Int] | None = None
    """The batch and the length that the mask has, if the operands are packed."""
    merged: tuple[int, ...] | None = None
    """With an epilogue, the shape of the result: a row for each query, with the heads side by side."""
    _spans: dict[int, torch.Tensor] = field(default_factory=dict)

    def __call__(
        self,
        recorder: Recorder,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        starts: torch.Tensor | None,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        q, k, v = (_aligned(recorder, one) for one in (query, key, value))
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        result, grouping = empty(q.shape, q.dtype, [0, 2, 1, 3]), self.grouping
        views, column_axes = [result.transpose(1, 2)], 2
        if self.merged:
            views, column_axes = self.operands(self.merged, None, extras, out), 1
            result = views[0]
        steps = [step for one in (q, k, v) for step in one.stride()[:3]]
        if self.padded:
            (batch, keys), steps[::3] = self.padded, [0] * 3
            queries, grouping = keys, (batch, heads)
        mask_strides = (0, 0, 0, 0) if mask is None else mask.expand(*grouping, queries, keys).stride()
        strides = (
            *steps,
            *mask_strides,
            alignment(*mask_strides[:2], most=16),
        )
        padded = max(16, triton.next_power_of_2(size))
        most = max(16, triton.next_power_of_2(largest(keys)))
        one_row = mask is not None and mask.dtype == torch.bool and always(mask_strides[2] == 0)
        skips = one_row and most <= _MAX_PADDING and (varies(keys) or keys >= _SKIP_FROM)
        sizes = (queries, keys, size, self.scale, int(heads // k.shape[1]), self.causal, most * skips, padded)

        row_spans = None
        if mask is not None and not (one_row or self.padded) and always(grouping[1] == heads):
            row_spans = _spans_in_prefill(recorder, mask, (batch, heads, queries, keys))

        def run(tile: Tile | str) -> torch.Tensor:
            if isinstance(tile, str):
                found = self._by_library(recorder, tile, q, k, v)
                if not self.merged:
                    return found
                rows_of = reshape(recorder, found.transpose(1, 2), self.merged)
                return pointwise(recorder, self.epilogue, [rows_of, *views[1:]], result)
            rows, columns, warps, stages = tile
            pointers = (q, k, v, mask, recorder.constant(self._spans_of(rows)), starts, row_spans)
            arguments = (
                *pointers,
                *self.epilogue.bind(views, column_axes, recorder.tuning),
                heads,
                grouping[1],
                *strides,
                *sizes,
                rows,
                columns,
                row_spans is None and (bool(self.padded) or not always(keys % columns == 0)),
            )
            recorder.launch(
                _attention, batch * heads * math.ceil(queries / rows), *arguments, warps=warps, stages=stages
            )
            return result

        whole = (
            mask is None
            and not varies(batch, queries, keys)
            and keys >= _LIBRARY_FROM
            and (queries == keys or not self.causal)
            and all(map(can_map, (q, k, v)))
        )

        def candidates() -> list[Tile | str]:
            few, usual = recorder.expected(batch * heads * queries) < 2**14, recorder.expected(keys)
            others = [(16, 128, 4), (32, 128, 2), (64, 256, 4)] if few else [(64, 32, 4), (128, 64, 8)]
            widest = max(16, triton.next_power_of_2(usual))
            tiles = [
                (rows, min(columns, widest), warps, 1 if usual <= columns else 3)
                for rows, columns, warps in [(64, 64, 4), (64, 128, 4), *others]
            ]
            if size > 64:  # With wide heads and a mask, only a shallow pipeline fits the smaller GPUs.
                tiles += [(64, min(64, widest), 4, 2), (32, min(32, widest), 4, 1)]
            room = recorder.target.shared_bytes // (padded * q.itemsize)
            tiles = [tile for tile in tiles if 2 * tile[1] * max(1, tile[3] - 1) <= room]
            if self.padded:  # Timing has no real lengths to read.
                return [tiles[0 if size <= 64 else -1]]
            return [*dict.fromkeys(tiles), *([_CUDNN, _FLASH] if whole else [])]

        masking = (mask is not None and mask.dtype, self.causal, self.reachable is None, bool(self.merged))
        return recorder.choose(("attention", *q.shape, *k.shape, q.dtype, *masking), candidates, run)

    def _spans_of(self, rows: int) -> torch.Tensor | None:
        """For each tile of queries, where the keys that it may see start and end."""
        if self.reachable is not None and rows not in self._spans:
            seen = (
                F.pad(self.reachable, [0, 0, 0, -len(self.reachable) % rows])
                .unflatten(0, (-1, rows))
                .any(1)
                .int()
            )
            self._spans[rows] = torch.stack([seen.argmax(1), seen.shape[1] - seen.flip(1).argmax(1)], 1).int()
        return self._spans.get(rows)

    def _by_library(
        self, recorder: Recorder, name: str, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        result, aten = empty(q.shape, q.dtype, memory_order(q)), torch.ops.aten
        if name == _CUDNN:
            op, settings = aten._scaled_dot_product_cudnn_attention.default, [None, False, 0.0, self.causal]
        else:
            op, settings = aten._scaled_dot_product_flash_attention.default, [0.0, self.causal]
        recorder.call(op, [q, k, v, *settings], {"scale": self.scale}, result)
        return result


def _aligned(recorder: Recorder, tensor: torch.Tensor) -> torch.Tensor:
    aligned = tensor.stride(3) == 1 and alignment(tensor.storage_offset(), *tensor.stride()[:3]) == 8
    return tensor if aligned else copy(recorder, tensor, empty(tensor.shape, tensor.dtype))


@dataclass(eq=False)
class WideAttention(FusedOp):
    """Attention without a mask, on heads too wide for the kernel: two GEMMs around a softmax, or ATen's."""

    scale: float

    def __call__(
        self, recorder: Recorder, *operands: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        q, k, v = (_aligned(recorder, one) for one in operands)
        shape, keys, aten = (q.shape[0] * q.shape[1], q.shape[2]), k.shape[2], torch.ops.aten

        def run(stored: bool) -> torch.Tensor:
            if not stored:
                result = empty(q.shape, q.dtype, [0, 2, 1, 3])
                recorder.call(
                    aten.scaled_dot_product_attention.default, [q, k, v], {"scale": self.scale}, result
                )
                return result
            a, b, c = (reshape(recorder, one, [shape[0], *one.shape[2:]]) for one in (q, k, v))
            scores, result = empty((*shape, keys), torch.float32), empty(a.shape, q.dtype)
            recorder.call(aten.bmm.dtype, [a, b.mT, torch.float32], {}, scores)
            lines = (
                f'v0 = tl.where(inside, x0 * {self.scale!r}, -float("inf"))',
                "v1 = tl.exp(v0 - tl.max(v0, 1)[:, None])",
            )
            softmax = Pointwise(
                Epilogue(q.dtype, lines, "v1 * (1 / tl.sum(v1, 1))[:, None]"), scores.shape, 2
            )
            recorder.call(aten.bmm.default, [softmax(recorder, scores), c], {}, result)
            return result.view(q.shape)

        fits = not varies(*shape, keys) and keys <= MAX_ROW_LENGTH and math.prod(shape) * keys <= _MAX_SCORES
        return recorder.choose(("wide attention", *q.shape, keys, q.dtype), [False, True][: 1 + fits], run)
