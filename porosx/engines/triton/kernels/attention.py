"""The attention kernel: one pass over the keys with an online softmax, as in FlashAttention."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import FusedOp, Pointer, Size, kernel, multiple, wait_for_inputs
from porosx.engines.triton.tuning import Launch, Tile

MAX_HEAD = 128


@kernel
def _attention(
    q: Pointer, k: Pointer, v: Pointer, mask: Pointer, out: Pointer, heads: Size, mask_heads: Size,
    q_batch: Size, q_head: Size, q_row: Size, k_batch: Size, k_head: Size, k_row: Size,
    v_batch: Size, v_head: Size, v_row: Size, mask_batch: Size, mask_head: Size,
    mask_row: tl.constexpr, mask_column: tl.constexpr, mask_vec: tl.constexpr,
    queries: tl.constexpr, keys: tl.constexpr, size: tl.constexpr, scale: tl.constexpr,
    kv_group: tl.constexpr, causal: tl.constexpr,
    tile_d: tl.constexpr, tile_q: tl.constexpr, tile_k: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`kv_group` query heads share each head of keys and values."""
    log2_e: tl.constexpr = 1.4426950408889634
    q_tiles: tl.constexpr = (queries + tile_q - 1) // tile_q
    pair = tl.program_id(0) // q_tiles
    batch, head = pair // heads, pair % heads
    row = tl.program_id(0) % q_tiles * tile_q + tl.arange(0, tile_q)[:, None]
    d = tl.arange(0, tile_d)[None, :]
    q += multiple(batch * q_batch + head * q_head, 8) + d
    k += multiple(batch * k_batch + head // kv_group * k_head, 8) + d
    v += multiple(batch * v_batch + head // kv_group * v_head, 8) + d
    valid = (row < queries) & (d < size)
    row_max = tl.full((tile_q,), -float("inf"), tl.float32)
    row_sum, acc = tl.zeros((tile_q,), tl.float32), tl.zeros((tile_q, tile_d), tl.float32)
    wait_for_inputs(hopper)

    query = tl.load(q + row * multiple(q_row, 8), valid, 0.0)
    key_end = tl.minimum(keys, (tl.program_id(0) % q_tiles + 1) * tile_q) if causal else keys
    for k0 in range(0, key_end, tile_k):
        key = k0 + tl.arange(0, tile_k)
        present = (key[:, None] < keys) & (d < size)
        scores = tl.dot(query, tl.load(k + key[:, None] * multiple(k_row, 8), present, 0.0).T) * (
            scale * log2_e
        )
        if mask is not None:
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
        if keys % tile_k:
            scores = tl.where(key[None, :] < keys, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        safe_max = tl.where(new_max == -float("inf"), 0.0, new_max)
        probs, rescale = tl.exp2(scores - safe_max[:, None]), tl.exp2(row_max - safe_max)
        values = tl.load(v + key[:, None] * multiple(v_row, 8), present, 0.0)
        acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None])
        row_sum, row_max = row_sum * rescale + tl.sum(probs, 1), new_max
    acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]  # A query that sees no key gets zeros.
    tl.store(out + (((batch * queries + row) * heads + head) * size + d), acc.to(out.dtype.element_ty), valid)


@dataclass(eq=False)
class Attention(FusedOp):
    scale: float
    grouping: tuple[int, int]
    """The batch and the heads as the mask counts them. The operands may divide their product otherwise."""
    causal: bool

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        q, k, v = map(_aligned, (query, key, value))
        (batch, heads, queries, size), keys = q.shape, k.shape[2]
        out = q.new_empty((batch, queries, heads, size))
        mask_strides = (0, 0, 0, 0) if mask is None else mask.expand(*self.grouping, queries, keys).stride()
        if mask is not None and mask.dtype == torch.bool:
            mask = mask.view(torch.uint8)
        mask_vec = math.gcd(16, *mask_strides[:2])
        strides = (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *mask_strides, mask_vec)
        padded = max(16, triton.next_power_of_2(size))
        sizes = (queries, keys, size, self.scale, heads // k.shape[1], self.causal, padded)

        def launch(tile: Tile) -> Launch:
            arguments = (q, k, v, mask, out, heads, self.grouping[1], *strides, *sizes, *tile[:2])
            settings = {"num_warps": tile[2], "num_stages": 1 if keys <= tile[1] else 3}
            return Launch(_attention, batch * heads * math.ceil(queries / tile[0]), arguments, settings)

        def tiles() -> list[Tile]:
            most = max(16, triton.next_power_of_2(keys))
            few = batch * heads * queries < 2**14
            shapes = [(16, 128, 4), (32, 128, 2), (64, 256, 4)] if few else [(64, 32, 4), (128, 64, 8)]
            return [
                (rows, min(columns, most), warps)
                for rows, columns, warps in [(64, 64, 4), (64, 128, 4), *shapes]
            ]

        self.tuner.run(("attend", *q.shape, keys, q.dtype, mask is not None and mask.dtype), tiles, launch)
        return out.transpose(1, 2)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    aligned = tensor.stride(3) == 1 and not any(step % 8 for step in tensor.stride()[:3])
    return tensor if aligned else tensor.clone(memory_format=torch.contiguous_format)
