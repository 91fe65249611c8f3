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
from porosx.engines.triton.kernels.window import Window
from porosx.engines.triton.tuning import Launch, Tile, is_hopper, processors

FEW_CHANNELS = 4
"""Up to so many, an image is read as it lies, in whatever layout and type."""


@kernel
def _product(
    x: Pointer, weight: Pointer, bias: Pointer, gate: Pointer, residual: Pointer, out: Pointer,
    rows: Size, filters: Size, depth: Size, channels: Size,
    height: Size, width: Size, out_height: Size, out_width: Size,
    image_step: Size, row_step: Size, pixel_step: Size, channel_step: Size,
    stride_y: Size, stride_x: Size, pad_y: Size, pad_x: Size,
    taps_x: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr,
    wide_in: tl.constexpr, wide_out: tl.constexpr,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, split: tl.constexpr,
    first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`taps_x` is 0 for a plain matrix. With a gate, `rows` counts one image's, and no tile spans two."""
    filters, channels = multiple(filters, wide_out), multiple(channels, wide_in)
    depth, pixel_step = multiple(depth, wide_in), multiple(pixel_step, wide_in)
    padded_depth = tl.cdiv(depth, 8) * 8
    across, down = tl.cdiv(filters, tile_n), tl.cdiv(rows, tile_m)
    n = tl.program_id(0) % across * tile_n + tl.arange(0, tile_n)[None, :]
    band, group = tl.program_id(0) // across, 0
    if gate is not None:
        band, group = band % down, band // down
    m = band * tile_m + tl.arange(0, tile_m)[:, None]
    real_rows = m < rows
    m += group * rows
    if taps_x:
        top = m // out_width % out_height * stride_y - pad_y
        left = m % out_width * stride_x - pad_x
        row_step = multiple(row_step, wide_in)
        start = (
            m // (out_width * out_height) * multiple(image_step, wide_in) + top * row_step + left * pixel_step
        )
    else:
        start = m * pixel_step
    shift = tl.load(bias + n, n < filters)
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
    at, inside = m * filters + n, real_rows & (n < filters)
    wait_for_inputs(hopper)

    early: tl.constexpr = residual is not None and tile_m * tile_n <= 128 * 64
    if early:
        added = tl.load(residual + at, inside)
    for done in range(0, depth, tile_k * split):
        k = done + along
        if taps_x:
            tap, channel = k // channels, k % channels
            dy, dx = tap // taps_x * dilation_y, tap % taps_x * dilation_x
            seen = ((top + dy).to(tl.uint32) < height) & ((left + dx).to(tl.uint32) < width)
            if wide_in == 1:
                channel *= channel_step
            a = tl.load(
                x + (start + (dy * row_step + dx * pixel_step + channel)), real_rows & seen & (k < depth), 0.0
            )
        else:
            a = tl.load(x + (start + k), real_rows & (k < depth), 0.0)
        if gate is not None:
            a *= tl.load(gate + (group * depth + k), k < depth, 0.0)
        b = tl.load(
            weight + (n * padded_depth + done + beside), (n < filters) & (done + beside < padded_depth), 0.0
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


@dataclass(eq=False)
class Product(Step):
    """A linear layer, or with `window` a convolution. A `gate` scales each image's channels first."""

    weight: torch.Tensor
    bias: torch.Tensor
    window: Window | None

    def __post_init__(self) -> None:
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
        x = x.permute(0, 2, 3, 1)
        if window.is_pointwise and x.shape[3] > FEW_CHANNELS:
            x = x.reshape(-1, self._depth)
        self._launch(x, gate if gate is None else gate.contiguous(), residual, out)
        return out.permute(0, 3, 1, 2)

    def _geometry(self, x: torch.Tensor) -> tuple[int, ...]:
        """The kernel's arguments from `height` to `dilation_x`."""
        if self.window is None or x.ndim == 2:
            return 0, 0, 0, 0, 0, 0, x.stride(0), 1, 0, 0, 0, 0, 0, 1, 1
        taps, stride, padding, dilation, out = self.window
        return *x.shape[1:3], *out, *x.stride(), *stride, *padding, taps[1], *dilation

    def _launch(
        self, x: torch.Tensor, gate: torch.Tensor | None, residual: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if x.stride(-1) != 1 and (x.ndim == 2 or x.shape[-1] > FEW_CHANNELS):
            x = x.contiguous()
        filters, depth, device = len(self.weight), self._depth, x.device
        groups = 1 if gate is None else len(gate)
        rows = out.numel() // filters // groups
        wide_in = alignment(x.shape[-1], *x.stride()[:-1]) if x.stride(-1) == 1 else 1
        wide_out = alignment(filters)
        ending = {"first": self.ending.first, "second": self.ending.second}
        plain = x.ndim == 2 and gate is None and wide_in == wide_out == 8 and not x.data_ptr() % 16
        bulk = plain and is_hopper(device)

        def launch(tile: Tile) -> Launch:
            m, n, k, split, warps, stages, mover = tile
            programs = groups * math.ceil(rows / m) * math.ceil(filters / n)
            settings = {"num_warps": warps, "num_stages": stages, **ending}
            if mover == tiles.THREADS:
                operands = (x, self.weight, self.bias, gate, residual, out, rows, filters, depth, x.shape[-1])
                arguments: tuple[Any, ...] = (
                    *operands,
                    *self._geometry(x),
                    wide_in,
                    wide_out,
                    m,
                    n,
                    k,
                    split,
                )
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

        sizes = (groups, rows, filters, depth)
        problem = ("product", *sizes, self.window, wide_in, bulk, residual is None, *self.ending)
        self.tuner.run(problem, lambda: tiles.for_product(*sizes, processors(device), bulk), launch)
