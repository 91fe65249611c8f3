"""The mean of each channel over an image, and layer normalisation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Pointer,
    Size,
    Step,
    alignment,
    channels_last,
    kernel,
    multiple,
    store,
    wait_for_inputs,
)
from porosx.engines.triton.tuning import Launch, Tile

MAX_NORMALISED = 16384
"""A row is held in registers."""


@kernel
def _mean(
    x: Pointer, residual: Pointer, out: Pointer, pixels: Size, channels: Size,
    wide: tl.constexpr, tile_p: tl.constexpr, tile_c: tl.constexpr,
    first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    channels = multiple(channels, wide)
    across = tl.cdiv(channels, tile_c)
    image, channel = tl.program_id(0) // across, tl.program_id(0) % across * tile_c + tl.arange(0, tile_c)
    total = tl.zeros((tile_p, tile_c), tl.float32)
    wait_for_inputs(hopper)
    for done in range(0, pixels, tile_p):
        pixel = done + tl.arange(0, tile_p)[:, None]
        at = (image * pixels + pixel) * channels + channel[None, :]
        total += tl.load(x + at, (pixel < pixels) & (channel[None, :] < channels), 0.0).to(tl.float32)
    at = image * channels + channel
    store(tl.sum(total, 0) / pixels, out, residual, at, channel < channels, first, second, hopper)


@dataclass(eq=False)
class Mean(Step):
    shape: tuple[int, ...]

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        x, out = channels_last(x), x.new_empty(self.shape, dtype=self.ending.dtype)
        images, pixels, channels = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
        operands = (x, None if residual is None else residual.contiguous(), out, pixels, channels)

        def launch(tile: Tile) -> Launch:
            arguments = (*operands, alignment(channels), *tile[:2], self.ending.first, self.ending.second)
            return Launch(_mean, images * math.ceil(channels / tile[1]), arguments, {"num_warps": tile[2]})

        def tiles() -> list[Tile]:
            if pixels <= 256:
                return [(64, 16, 4), (64, 64, 4), (256, 16, 4)]
            return [(256, 32, 4), (1024, 8, 8), (4096, 8, 16), (512, 32, 8)]

        self.tuner.run(("mean", *x.shape, residual is None, *self.ending), tiles, launch)
        return out


@kernel
def _normalise(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, rows: Size,
    length: tl.constexpr, eps: tl.constexpr, tile_r: tl.constexpr, tile_c: tl.constexpr,
    first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) * tile_r + tl.arange(0, tile_r)[:, None], tl.arange(0, tile_c)[None, :]
    at, inside = row * length + column, (row < rows) & (column < length)
    scale, shift = tl.load(weight + column, column < length), tl.load(bias + column, column < length)
    wait_for_inputs(hopper)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, value - tl.sum(value, 1)[:, None] / length, 0.0)
    spread = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / length + eps)
    store(centred * spread * scale + shift, out, residual, at, inside, first, second, hopper)


@dataclass(eq=False)
class Normalise(Step):
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        x, length = x.contiguous(), len(self.weight)
        out, rows = torch.empty_like(x, dtype=self.ending.dtype), x.numel() // length
        operands = (x, self.weight, self.bias, None if residual is None else residual.contiguous(), out, rows)
        padded = triton.next_power_of_2(length)

        def launch(tile: Tile) -> Launch:
            arguments = (*operands, length, self.eps, tile[0], padded, self.ending.first, self.ending.second)
            return Launch(_normalise, math.ceil(rows / tile[0]), arguments, {"num_warps": tile[1]})

        def tiles() -> list[Tile]:
            return [(max(1, size // padded), warps) for size, warps in ((1024, 4), (1024, 1), (4096, 4))]

        self.tuner.run(("normalise", rows, length, x.dtype, residual is None, *self.ending), tiles, launch)
        return out
