"""Convolutions and linear layers as one matrix product, with pixels for rows and filters for columns."""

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
    Pointer,
    Size,
    Step,
    activate,
    alignment,
    channels_last,
    finish,
    kernel,
    multiple,
    prefetch,
    store,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.window import Window, as_clips
from porosx.engines.triton.tuning import Launch, Tile, is_hopper, processors

FEW_CHANNELS = 4
"""Up to so many, an image is read as it lies, in whatever layout and type."""
_WIDE_GROUP = 32


@kernel
def _product(
    x: Pointer, weight: Pointer, bias: Pointer, gate: Pointer, residual: Pointer, out: Pointer,
    rows: Size, filters: Size, depth: Size, channels: Size, siblings: Size,
    frames: Size, height: Size, width: Size, out_frames: Size, out_height: Size, out_width: Size,
    image_step: Size, frame_step: Size, row_step: Size, pixel_step: Size, channel_step: Size,
    stride_z: Size, stride_y: Size, stride_x: Size, pad_z: Size, pad_y: Size, pad_x: Size,
    dilation_z: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr,
    taps_y: tl.constexpr, taps_x: tl.constexpr, grouped: tl.constexpr,
    wide_in: tl.constexpr, wide_out: tl.constexpr,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, split: tl.constexpr,
    first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`taps_x` is 0 for a plain matrix, and `taps_y` unless there are frames.

    A group is `siblings` filters over `channels`. With a gate, `rows` counts one image's. No tile spans two.
    """
    filters, channels = multiple(filters, wide_out), multiple(channels, wide_in)
    depth, pixel_step = multiple(depth, wide_in), multiple(pixel_step, wide_in)
    padded_depth = tl.cdiv(depth, 8) * 8
    siblings = multiple(siblings, wide_out) if grouped else filters
    across, down = tl.cdiv(siblings, tile_n), tl.cdiv(rows, tile_m)
    n = tl.program_id(0) % across * tile_n + tl.arange(0, tile_n)[None, :]
    band, image, real_columns = tl.program_id(0) // across, 0, n < siblings
    if grouped:
        band, group = band // (filters // siblings), band % (filters // siblings)
        n += group * siblings
        x += group * channels
    if gate is not None:
        band, image = band % down, band // down
    m = band * tile_m + tl.arange(0, tile_m)[:, None]
    real_rows = m < rows
    m += image * rows
    if taps_x:
        top = m // out_width % out_height * stride_y - pad_y
        left = m % out_width * stride_x - pad_x
        row_step, frame_step = multiple(row_step, wide_in), multiple(frame_step, wide_in)
        plane, start = m // (out_width * out_height), top * row_step + left * pixel_step
        if taps_y:
            front = plane % out_frames * stride_z - pad_z
            plane, start = plane // out_frames, start + front * frame_step
        start += plane * multiple(image_step, wide_in)
    else:
        start = m * pixel_step
    shift = tl.load(bias + n, real_columns)
    if split > 1:  # Each warp sums a share of the depth, which shortens the chain that a small tile waits on.
        share = tl.arange(0, split)[:, None, None] * tile_k
        along, beside = (
            share + tl.arange(0, tile_k)[None, None, :],
            share + tl.arange(0, tile_k)[None, :, None],
        )
        total = tl.zeros((split, tile_m, tile_n), tl.float32)
    else:
        along, beside = tl.arange(0, tile_k)[None, :], tl.arange(0, tile_k)[:, None]
        total = tl.broadcast_to(shift, (tile_m, tile_n))
    prefetch(weight, filters * padded_depth, hopper)
    at, inside = m * filters + n, real_rows & real_columns
    wait_for_inputs(hopper)

    early: tl.constexpr = residual is not None and tile_m * tile_n <= 128 * 64
    if early:
        added = tl.load(residual + at, inside)
    for done in range(0, depth, tile_k * split):
        k = done + along
        if taps_x:
            tap, channel = k // channels, k % channels
            dy, dx = tap // taps_x, tap % taps_x * dilation_x
            seen = real_rows & ((left + dx).to(tl.uint32) < width) & (k < depth)
            if wide_in == 1:
                channel *= channel_step
            if taps_y:
                dz, dy = dy // taps_y * dilation_z, dy % taps_y
                seen &= (front + dz).to(tl.uint32) < frames
                channel += dz * frame_step
            seen &= (top + dy * dilation_y).to(tl.uint32) < height
            a = tl.load(x + (start + (dy * dilation_y * row_step + dx * pixel_step + channel)), seen, 0.0)
        else:
            a = tl.load(x + (start + k), real_rows & (k < depth), 0.0)
        if gate is not None:
            a *= tl.load(gate + (image * depth + k), k < depth, 0.0)
        b = tl.load(
            weight + (n * padded_depth + done + beside), real_columns & (done + beside < padded_depth), 0.0
        )
        total = tl.dot(a.to(b.dtype), b, total)
    result = tl.sum(total, 0) + shift if split > 1 else total
    if early:
        tl.store(out + at, finish(result, added, first, second, hopper).to(out.dtype.element_ty), inside)
    else:
        store(result, out, residual, at, inside, first, second, hopper)


@triton.jit
def _bulk_tile(
    tile: Size, x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    rows: Size, filters: Size, depth: Size, first: tl.constexpr, second: tl.constexpr,
) -> None:  # fmt: skip
    tile_m: tl.constexpr = out.block_shape[0]
    tile_n: tl.constexpr = out.block_shape[1]
    tile_k: tl.constexpr = x.block_shape[1]
    row, column = tile // tl.cdiv(filters, tile_n) * tile_m, tile % tl.cdiv(filters, tile_n) * tile_n
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for done in range(0, depth, tile_k):
        total = tl.dot(x.load([row, done]), weight.load([column, done]).T, total)
    m, n = row + tl.arange(0, tile_m)[:, None], column + tl.arange(0, tile_n)[None, :]
    total += tl.load(bias + n, n < filters)
    if residual is not None:
        added = tl.load(residual + (m * filters + n), (m < rows) & (n < filters))
        total = finish(total, added, first, second, True)
    else:
        total = activate(total, first, True)
    out.store([row, column], total.to(out.dtype))


@kernel
def _bulk_product(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, raw_weight: Pointer,
    rows: Size, filters: Size, depth: Size, count: Size,
    persistent: tl.constexpr, first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """A plain matrix product of `count` tiles, which are moved by the GPU's copy engine."""
    filters = multiple(filters, 8)
    prefetch(raw_weight, filters * depth, hopper)
    wait_for_inputs(hopper)
    if persistent:
        for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
            _bulk_tile(tile, x, weight, bias, residual, out, rows, filters, depth, first, second)
    else:
        _bulk_tile(tl.program_id(0), x, weight, bias, residual, out, rows, filters, depth, first, second)


def _in_wide_groups(weight: torch.Tensor, groups: int) -> tuple[torch.Tensor, int]:
    """Neighbouring groups joined, with zeros between them, until each has enough filters to fill a tile."""
    siblings, channels = len(weight) // groups, weight.shape[1]
    joined = next((n for n in range(1, groups) if not groups % n and n * siblings >= _WIDE_GROUP), groups)
    if joined == 1:
        return weight, groups
    wide = weight.new_zeros(len(weight), joined, *weight.shape[1:])
    filters = torch.arange(len(weight), device=weight.device)
    wide[filters, filters // siblings % joined] = weight
    return wide.view(len(weight), joined * channels, *weight.shape[2:]), groups // joined


@dataclass(eq=False)
class Product(Step):
    """A linear layer, or with `window` a convolution. A `gate` scales each image's channels first."""

    weight: torch.Tensor
    bias: torch.Tensor
    window: Window | None
    groups: int = 1

    def __post_init__(self) -> None:
        self.weight, self.groups = _in_wide_groups(self.weight, self.groups)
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
            out = x.new_empty((*x.shape[:-1], filters), dtype=self.ending.dtype)
            self._launch(x.reshape(-1, self._depth), None, residual, out)
            return out
        out = x.new_empty((len(x), *window.out, filters), dtype=self.ending.dtype)
        x = x.movedim(1, -1)
        if window.is_pointwise and x.shape[-1] > FEW_CHANNELS:
            x = x.reshape(-1, x.shape[-1])
        self._launch(x, gate if gate is None else gate.contiguous(), residual, out)
        return out.movedim(-1, 1)

    def _geometry(self, x: torch.Tensor) -> tuple[int, ...]:
        """The kernel's arguments from `frames` to `taps_x`."""
        if self.window is None or x.ndim == 2:
            return *[0] * 9, x.stride(0), 1, *[0] * 6, 1, 1, 1, 0, 0
        (taps, stride, padding, dilation, out), clips = self.window.in_3d(), as_clips(x)
        taps_y = taps[1] if x.ndim == 5 else 0
        return *clips.shape[1:4], *out, *clips.stride(), *stride, *padding, *dilation, taps_y, taps[2]

    def _launch(
        self, x: torch.Tensor, gate: torch.Tensor | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if x.stride(-1) != 1 and (x.ndim == 2 or x.shape[-1] > FEW_CHANNELS or self.groups > 1):
            x = x.clone(memory_format=torch.contiguous_format)
        filters, depth, device = len(self.weight), self._depth, x.device
        channels, siblings = x.shape[-1] // self.groups, filters // self.groups
        images = 1 if gate is None else len(gate)
        rows, parts = out.numel() // filters // images, images * self.groups
        wide_in = alignment(channels, *x.stride()[:-1]) if x.stride(-1) == 1 else 1
        wide_out = alignment(siblings)
        ending = {"first": self.ending.first, "second": self.ending.second}
        plain = x.ndim == 2 and gate is None and self.groups == 1 and wide_in == wide_out == 8
        bulk = plain and not x.data_ptr() % 16 and is_hopper(device)

        def launch(tile: Tile) -> Launch:
            m, n, k, split, warps, stages, mover = tile
            programs = parts * math.ceil(rows / m) * math.ceil(siblings / n)
            settings = {"num_warps": warps, "num_stages": stages, **ending}
            if mover == tiles.THREADS:
                operands = (x, self.weight, self.bias, gate, residual, out, rows, filters, depth, channels)
                layout = (siblings, *self._geometry(x), self.groups > 1, wide_in, wide_out)
                arguments: tuple[Any, ...] = (*operands, *layout, m, n, k, split)
                return Launch(_product, programs, arguments, settings)
            blocks = ((x, [m, k]), (self.weight, [n, k]), (out.view(rows, filters), [m, n]))
            a, b, c = (TensorDescriptor.from_tensor(*block) for block in blocks)
            persistent = mover == tiles.PERSISTENT
            arguments = (
                a,
                b,
                self.bias,
                residual,
                c,
                self.weight,
                rows,
                filters,
                depth,
                programs,
                persistent,
            )
            return Launch(
                _bulk_product,
                min(programs, processors(device)) if persistent else programs,
                arguments,
                settings,
            )

        sizes = (parts, rows, siblings, depth)
        problem = ("product", *sizes, self.window, wide_in, bulk, residual is None, *self.ending)
        self.tuner.run(problem, lambda: tiles.for_product(*sizes, processors(device), bulk), launch)
