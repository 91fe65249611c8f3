"""The GEMM and the convolution whose tiles Hopper's Tensor Memory Accelerator (TMA) loads."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels import tiles
from porosx.engines.triton.kernels.common import (
    Blocks,
    Pointer,
    Size,
    Tile,
    kernel,
    multiple,
    prefetch,
    split_across,
    wait_for_inputs,
    zero_sums,
)
from porosx.engines.triton.kernels.depthwise import ConvGeometry
from porosx.engines.triton.recorder import Descriptor, Recorder
from porosx.engines.triton.symbolic import varies


@triton.jit
def _gemm_tile(
    tile: Size, x: Pointer, weight: Pointer, bias: Pointer, out: Pointer,
    operands: Blocks, epilogue: tl.constexpr, rows: Size, filters: Size, depth: Size,
    loads_early: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    tile_m: tl.constexpr = x.block_shape[0]
    tile_n: tl.constexpr = weight.block_shape[0]
    tile_k: tl.constexpr = x.block_shape[1]
    row, column = tile // tl.cdiv(filters, tile_n) * tile_m, tile % tl.cdiv(filters, tile_n) * tile_n
    sums = zero_sums((tile_m, tile_n), x.dtype)
    m, n = row + tl.arange(0, tile_m)[:, None], column + tl.arange(0, tile_n)[None, :]
    if loads_early:
        early = epilogue("load", None, None, operands, m, n, m < rows, n < filters, filters, hopper)
    else:
        early: tl.constexpr = None  # type: ignore[no-redef]
    for k0 in range(0, depth, tile_k):
        sums = tl.dot(x.load([row, k0]), weight.load([column, k0]).T, sums, out_dtype=sums.dtype)
    acc = sums + tl.load(bias + n, n < filters)
    if out is None:
        epilogue("store", acc, early, operands, m, n, m < rows, n < filters, filters, hopper)
    else:
        acc = epilogue("compute", acc, early, operands, m, n, m < rows, n < filters, filters, hopper)
        out.store([row, column], acc.to(out.dtype))


@kernel
def _tma_gemm(
    x: Pointer, weight: Pointer, out: Pointer, raw_weight: Pointer, bias: Pointer,
    operands: Blocks, epilogue: tl.constexpr,
    rows: Size, filters: Size, depth: Size, count: Size, persistent: tl.constexpr,
    loads_early: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`count` tiles, which TMA also stores if there is an `out`."""
    filters = multiple(filters, 8)
    prefetch(raw_weight, filters * depth, hopper)
    wait_for_inputs(hopper)
    if persistent:
        for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
            _gemm_tile(tile, x, weight, bias, out, operands, epilogue, rows, filters, depth, False, hopper)
    else:
        tile = tl.program_id(0)
        _gemm_tile(tile, x, weight, bias, out, operands, epilogue, rows, filters, depth, loads_early, hopper)


@kernel
def _tma_convolution(
    x: Pointer, weight: Pointer, raw_weight: Pointer, bias: Pointer, operands: Blocks, epilogue: tl.constexpr,
    filters: Size, channels: Size, frames: Size, height: Size, width: Size,
    taps_z: Size, taps_y: Size, taps_x: Size, pad_z: Size, pad_y: Size, pad_x: Size,
    dilation_z: Size, dilation_y: Size, dilation_x: Size, vec_out: tl.constexpr, fold: tl.constexpr,
    splits: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A tile's rows are a patch of one output frame. TMA loads it tap by tap, with zeros for the padding."""
    tile_h: tl.constexpr = x.block_shape[2]
    tile_w: tl.constexpr = x.block_shape[3]
    tile_k: tl.constexpr = x.block_shape[4]
    tile_n: tl.constexpr = weight.block_shape[0]
    filters, n_tiles = multiple(filters, vec_out), tl.cdiv(filters, tile_n)
    taps, slices = taps_z * taps_y * taps_x, tl.cdiv(channels, tile_k)
    tile, part, first, last = split_across(taps * slices, splits)
    column, patch = tile % n_tiles * tile_n, tile // n_tiles
    left, patch = patch % tl.cdiv(width, tile_w) * tile_w, patch // tl.cdiv(width, tile_w)
    top, plane = patch % tl.cdiv(height, tile_h) * tile_h, patch // tl.cdiv(height, tile_h)
    # Triton takes a reshaped left operand through registers, so where it can the patch is the right one.
    swapped: tl.constexpr = tile_n >= 64
    acc = zero_sums((tile_n, tile_h * tile_w) if swapped else (tile_h * tile_w, tile_n), x.dtype)
    prefetch(raw_weight, filters * taps * channels, hopper)
    wait_for_inputs(hopper)
    for step in range(first, last):
        tap, channel = step // slices, step % slices * tile_k
        z = plane % frames + tap // (taps_y * taps_x) * dilation_z - pad_z
        y, x0 = top + tap // taps_x % taps_y * dilation_y - pad_y, left + tap % taps_x * dilation_x - pad_x
        if fold > 1:  # `y - top` counts single rows, and may be negative.
            below = y - top + pad_y * fold
            z, y = below % fold, top + below // fold - pad_y
        a = x.load([plane // frames, z, y, x0, channel]).reshape(tile_h * tile_w, tile_k)
        b = weight.load([column, tap * channels + channel])
        acc = tl.dot(b if swapped else a, a.T if swapped else b.T, acc, out_dtype=acc.dtype)
    result = (acc.T if swapped else acc).to(tl.float32)
    place, n = tl.arange(0, tile_h * tile_w)[:, None], column + tl.arange(0, tile_n)[None, :]
    down, across = top + place // tile_w, left + place % tile_w
    m, inside = (plane * height + down) * width + across, (down < height) & (across < width)
    result += tl.load(bias + n, (n < filters) & (part == 0), 0.0)
    stage: tl.constexpr = "transpose" if swapped else "store"
    epilogue(stage, result, None, operands, m * splits + part, n, inside, n < filters, filters, hopper)


def can_map(tensor: torch.Tensor) -> bool:
    """Whether TMA can address a tensor: its start and all strides but the last are whole 16 bytes.

    Only its first size may vary, and TMA is given the largest.
    """
    if varies(tensor.storage_offset(), *tensor.shape[1:], *tensor.stride()):
        return False
    outer = (*tensor.stride()[:-1], 0)
    aligned = not any(number * tensor.itemsize % 16 for number in (tensor.storage_offset(), *outer))
    return aligned and tensor.stride(-1) == 1 and 0 not in tensor.stride()


def gemm(
    recorder: Recorder,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    bound: tuple[Any, Any],
    tile: Tile,
) -> None:
    m, n, k, _, warps, stages, load_mode = tile
    (rows, depth), filters, persistent = x.shape, len(weight), load_mode == tiles.TMA_PERSISTENT
    try:
        out = bound[0][0].view(rows, filters)
    except (RuntimeError, ValueError):
        out = None
    if out is not None and varies(rows) and out.numel() * out.itemsize != out.untyped_storage().nbytes():
        out = None  # TMA would store the last tile's surplus rows over what follows.
    stored = Descriptor(out, [m, n]) if out is not None and can_map(out) else None
    count = math.ceil(rows / m) * math.ceil(filters / n)
    pointers = (Descriptor(x, [m, k]), Descriptor(weight, [n, k]), stored, weight, bias, *bound)
    most = recorder.target.sm_count
    programs = count if not persistent else most if varies(count) else min(count, most)
    recorder.launch(
        _tma_gemm,
        programs,
        *pointers,
        rows,
        filters,
        depth,
        count,
        persistent,
        load_mode == tiles.TMA_EARLY,
        warps=warps,
        stages=stages,
    )


def convolution(
    recorder: Recorder,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    bound: tuple[Any, Any],
    window: ConvGeometry,
    vec_out: int,
    tile: Tile,
    splits: int,
) -> None:
    """With a stride of 1. `x` is [batch, frames, rows, columns, channels]."""
    (m, n, k, fold, warps, stages, _), (frames, height, width) = tile, window.out

    def patches(across: int) -> int:
        return math.ceil(width / across) * math.ceil(height / (m // across))

    across = min((16, 8, 32, m), key=patches)
    pointers = (
        Descriptor(x, [1, 1, m // across, across, k]),
        Descriptor(weight, [n, k]),
        weight,
        bias,
        *bound,
    )
    sizes = (
        len(weight),
        x.shape[-1],
        *window.out,
        *window.taps,
        *window.padding,
        *window.dilation,
        vec_out,
        fold,
        splits,
    )
    programs = x.shape[0] * frames * patches(across) * math.ceil(len(weight) / n) * splits
    recorder.launch(_tma_convolution, programs, *pointers, *sizes, warps=warps, stages=stages)
