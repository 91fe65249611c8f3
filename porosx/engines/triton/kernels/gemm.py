"""The GEMM kernels: linear layers, and convolutions as implicit GEMM (M pixels by N filters)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from porosx.engines.triton.kernels import tiles
from porosx.engines.triton.kernels.common import (
    FusedOp,
    Pointer,
    Size,
    activate,
    alignment,
    apply_epilogue,
    channels_last,
    kernel,
    multiple,
    prefetch,
    store_result,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.depthwise import ConvGeometry, as_5d
from porosx.engines.triton.tuning import Launch, Tile, is_hopper, sm_count

FEW_CHANNELS = 4
"""With up to this many channels, an image is read in place, in whatever layout and type."""
_MIN_GROUP_N = 32


@kernel
def _gemm(
    x: Pointer, weight: Pointer, bias: Pointer, gate: Pointer, residual: Pointer, out: Pointer,
    rows: Size, filters: Size, depth: Size, channels: Size, group_n: Size,
    frames: Size, height: Size, width: Size, out_frames: Size, out_height: Size, out_width: Size,
    image_step: Size, frame_step: Size, row_step: Size, pixel_step: Size, channel_step: Size,
    stride_z: Size, stride_y: Size, stride_x: Size, pad_z: Size, pad_y: Size, pad_x: Size,
    dilation_z: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr,
    taps_y: tl.constexpr, taps_x: tl.constexpr, grouped: tl.constexpr,
    vec_in: tl.constexpr, vec_out: tl.constexpr,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, split_k: tl.constexpr,
    act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`taps_x` is 0 for a plain matrix, and `taps_y` unless there are frames.

    `group_n` and `channels` are per group. With a gate, `rows` is per image. No tile spans two.
    """
    filters, channels = multiple(filters, vec_out), multiple(channels, vec_in)
    depth, pixel_step = multiple(depth, vec_in), multiple(pixel_step, vec_in)
    padded_depth = tl.cdiv(depth, 8) * 8
    group_n = multiple(group_n, vec_out) if grouped else filters
    n_tiles, m_tiles = tl.cdiv(group_n, tile_n), tl.cdiv(rows, tile_m)
    n = tl.program_id(0) % n_tiles * tile_n + tl.arange(0, tile_n)[None, :]
    m_tile, image, real_columns = tl.program_id(0) // n_tiles, 0, n < group_n
    if grouped:
        m_tile, group = m_tile // (filters // group_n), m_tile % (filters // group_n)
        n += group * group_n
        x += group * channels
    if gate is not None:
        m_tile, image = m_tile % m_tiles, m_tile // m_tiles
    m = m_tile * tile_m + tl.arange(0, tile_m)[:, None]
    real_rows = m < rows
    m += image * rows
    if taps_x:
        top = m // out_width % out_height * stride_y - pad_y
        left = m % out_width * stride_x - pad_x
        row_step, frame_step = multiple(row_step, vec_in), multiple(frame_step, vec_in)
        plane, start = m // (out_width * out_height), top * row_step + left * pixel_step
        if taps_y:
            front = plane % out_frames * stride_z - pad_z
            plane, start = plane // out_frames, start + front * frame_step
        start += plane * multiple(image_step, vec_in)
    else:
        start = m * pixel_step
    bias_row = tl.load(bias + n, real_columns)
    if split_k > 1:  # Split-K across warps shortens the dependency chain that a small tile waits on.
        k_base = tl.arange(0, split_k)[:, None, None] * tile_k
        k_a = k_base + tl.arange(0, tile_k)[None, None, :]
        k_b = k_base + tl.arange(0, tile_k)[None, :, None]
        acc = tl.zeros((split_k, tile_m, tile_n), tl.float32)
    else:
        k_a, k_b = tl.arange(0, tile_k)[None, :], tl.arange(0, tile_k)[:, None]
        acc = tl.broadcast_to(bias_row, (tile_m, tile_n))
    prefetch(weight, filters * padded_depth, hopper)
    offset, valid = m * filters + n, real_rows & real_columns
    wait_for_inputs(hopper)

    early: tl.constexpr = residual is not None and tile_m * tile_n <= 128 * 64
    if early:
        added = tl.load(residual + offset, valid)
    for k0 in range(0, depth, tile_k * split_k):
        k = k0 + k_a
        if taps_x:
            tap, channel = k // channels, k % channels
            dy, dx = tap // taps_x, tap % taps_x * dilation_x
            mask = real_rows & ((left + dx).to(tl.uint32) < width) & (k < depth)
            if vec_in == 1:
                channel *= channel_step
            if taps_y:
                dz, dy = dy // taps_y * dilation_z, dy % taps_y
                mask &= (front + dz).to(tl.uint32) < frames
                channel += dz * frame_step
            mask &= (top + dy * dilation_y).to(tl.uint32) < height
            a = tl.load(x + (start + (dy * dilation_y * row_step + dx * pixel_step + channel)), mask, 0.0)
        else:
            a = tl.load(x + (start + k), real_rows & (k < depth), 0.0)
        if gate is not None:
            a *= tl.load(gate + (image * depth + k), k < depth, 0.0)
        b = tl.load(weight + (n * padded_depth + k0 + k_b), real_columns & (k0 + k_b < padded_depth), 0.0)
        acc = tl.dot(a.to(b.dtype), b, acc)
    result = tl.sum(acc, 0) + bias_row if split_k > 1 else acc
    if early:
        tl.store(
            out + offset, apply_epilogue(result, added, act1, act2, hopper).to(out.dtype.element_ty), valid
        )
    else:
        store_result(result, out, residual, offset, valid, act1, act2, hopper)


@triton.jit
def _tma_tile(
    tile: Size, x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    rows: Size, filters: Size, depth: Size, act1: tl.constexpr, act2: tl.constexpr,
) -> None:  # fmt: skip
    tile_m: tl.constexpr = out.block_shape[0]
    tile_n: tl.constexpr = out.block_shape[1]
    tile_k: tl.constexpr = x.block_shape[1]
    row, column = tile // tl.cdiv(filters, tile_n) * tile_m, tile % tl.cdiv(filters, tile_n) * tile_n
    acc = tl.zeros((tile_m, tile_n), tl.float32)
    for k0 in range(0, depth, tile_k):
        acc = tl.dot(x.load([row, k0]), weight.load([column, k0]).T, acc)
    m, n = row + tl.arange(0, tile_m)[:, None], column + tl.arange(0, tile_n)[None, :]
    acc += tl.load(bias + n, n < filters)
    if residual is not None:
        added = tl.load(residual + (m * filters + n), (m < rows) & (n < filters))
        acc = apply_epilogue(acc, added, act1, act2, True)
    else:
        acc = activate(acc, act1, True)
    out.store([row, column], acc.to(out.dtype))


@kernel
def _tma_gemm(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, raw_weight: Pointer,
    rows: Size, filters: Size, depth: Size, count: Size,
    persistent: tl.constexpr, act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A plain GEMM of `count` tiles, which the Tensor Memory Accelerator (TMA) loads and stores."""
    filters = multiple(filters, 8)
    prefetch(raw_weight, filters * depth, hopper)
    wait_for_inputs(hopper)
    if persistent:
        for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
            _tma_tile(tile, x, weight, bias, residual, out, rows, filters, depth, act1, act2)
    else:
        _tma_tile(tl.program_id(0), x, weight, bias, residual, out, rows, filters, depth, act1, act2)


def _merge_groups(weight: torch.Tensor, groups: int) -> tuple[torch.Tensor, int]:
    """Neighbouring groups merged, block-diagonally, until each has enough filters to fill a tile."""
    group_n, channels = len(weight) // groups, weight.shape[1]
    joined = next((n for n in range(1, groups) if not groups % n and n * group_n >= _MIN_GROUP_N), groups)
    if joined == 1:
        return weight, groups
    wide = weight.new_zeros(len(weight), joined, *weight.shape[1:])
    filters = torch.arange(len(weight), device=weight.device)
    wide[filters, filters // group_n % joined] = weight
    return wide.view(len(weight), joined * channels, *weight.shape[2:]), groups // joined


@dataclass(eq=False)
class Gemm(FusedOp):
    """A linear layer, or with `window` a convolution. A `gate` scales each image's channels first."""

    weight: torch.Tensor
    bias: torch.Tensor
    window: ConvGeometry | None
    groups: int = 1

    def __post_init__(self) -> None:
        self.weight, self.groups = _merge_groups(self.weight, self.groups)
        rows = self.weight.movedim(1, -1).flatten(1)
        self._depth = rows.shape[1]
        self.weight = F.pad(rows, [0, -self._depth % 8]).contiguous()

    def __call__(
        self, x: torch.Tensor, gate: torch.Tensor | None = None, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        window, filters = self.window, len(self.weight)
        if residual is not None:
            residual = channels_last(residual) if window else residual.contiguous()
        if window is None:
            out = x.new_empty((*x.shape[:-1], filters), dtype=self.epilogue.dtype)
            self._launch(x.reshape(-1, self._depth), None, residual, out)
            return out
        out = x.new_empty((len(x), *window.out, filters), dtype=self.epilogue.dtype)
        x = x.movedim(1, -1)
        if window.is_pointwise and x.shape[-1] > FEW_CHANNELS:
            x = x.reshape(-1, x.shape[-1])
        self._launch(x, gate if gate is None else gate.contiguous(), residual, out)
        return out.movedim(-1, 1)

    def _geometry(self, x: torch.Tensor) -> tuple[int, ...]:
        """The kernel's arguments from `frames` to `taps_x`."""
        if self.window is None or x.ndim == 2:
            return *[0] * 9, x.stride(0), 1, *[0] * 6, 1, 1, 1, 0, 0
        (taps, stride, padding, dilation, out), clips = self.window.in_3d(), as_5d(x)
        taps_y = taps[1] if x.ndim == 5 else 0
        return *clips.shape[1:4], *out, *clips.stride(), *stride, *padding, *dilation, taps_y, taps[2]

    def _launch(
        self, x: torch.Tensor, gate: torch.Tensor | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if x.stride(-1) != 1 and (x.ndim == 2 or x.shape[-1] > FEW_CHANNELS or self.groups > 1):
            x = x.clone(memory_format=torch.contiguous_format)
        filters, depth, device = len(self.weight), self._depth, x.device
        channels, group_n = x.shape[-1] // self.groups, filters // self.groups
        images = 1 if gate is None else len(gate)
        rows, parts = out.numel() // filters // images, images * self.groups
        vec_in = alignment(channels, *x.stride()[:-1]) if x.stride(-1) == 1 else 1
        vec_out = alignment(group_n)
        epilogue = {"act1": self.epilogue.act1, "act2": self.epilogue.act2}
        plain = x.ndim == 2 and gate is None and self.groups == 1 and vec_in == vec_out == 8
        use_tma = plain and not x.data_ptr() % 16 and is_hopper(device)

        def launch(tile: Tile) -> Launch:
            m, n, k, split_k, warps, stages, load_mode = tile
            programs = parts * math.ceil(rows / m) * math.ceil(group_n / n)
            settings = {"num_warps": warps, "num_stages": stages, **epilogue}
            if load_mode == tiles.POINTERS:
                operands = (x, self.weight, self.bias, gate, residual, out, rows, filters, depth, channels)
                layout = (group_n, *self._geometry(x), self.groups > 1, vec_in, vec_out)
                arguments: tuple[Any, ...] = (*operands, *layout, m, n, k, split_k)
                return Launch(_gemm, programs, arguments, settings)
            blocks = ((x, [m, k]), (self.weight, [n, k]), (out.view(rows, filters), [m, n]))
            a, b, c = (TensorDescriptor.from_tensor(*block) for block in blocks)
            persistent = load_mode == tiles.TMA_PERSISTENT
            pointers = (a, b, self.bias, residual, c, self.weight)
            grid = min(programs, sm_count(device)) if persistent else programs
            arguments = (*pointers, rows, filters, depth, programs, persistent)
            return Launch(_tma_gemm, grid, arguments, settings)

        sizes = (parts, rows, group_n, depth)
        problem = ("product", *sizes, self.window, vec_in, use_tma, residual is None, *self.epilogue)
        self.tuner.run(problem, lambda: tiles.for_gemm(*sizes, sm_count(device), use_tma), launch)
