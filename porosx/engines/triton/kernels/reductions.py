"""The global average pooling and layer norm kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    FusedOp,
    Pointer,
    Size,
    alignment,
    channels_last,
    kernel,
    multiple,
    store_result,
    wait_for_inputs,
)
from porosx.engines.triton.tuning import Launch, Tile

MAX_ROW_LENGTH = 16384
"""A row is held in registers."""


@kernel
def _global_avg(
    x: Pointer, residual: Pointer, out: Pointer, pixels: Size, channels: Size,
    vec: tl.constexpr, tile_p: tl.constexpr, tile_c: tl.constexpr,
    act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    channels = multiple(channels, vec)
    c_tiles = tl.cdiv(channels, tile_c)
    image, channel = tl.program_id(0) // c_tiles, tl.program_id(0) % c_tiles * tile_c + tl.arange(0, tile_c)
    acc = tl.zeros((tile_p, tile_c), tl.float32)
    wait_for_inputs(hopper)
    for done in range(0, pixels, tile_p):
        pixel = done + tl.arange(0, tile_p)[:, None]
        offset = (image * pixels + pixel) * channels + channel[None, :]
        acc += tl.load(x + offset, (pixel < pixels) & (channel[None, :] < channels), 0.0).to(tl.float32)
    offset = image * channels + channel
    store_result(tl.sum(acc, 0) / pixels, out, residual, offset, channel < channels, act1, act2, hopper)


@dataclass(eq=False)
class GlobalAvgPool(FusedOp):
    shape: tuple[int, ...]

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        x, out = channels_last(x), x.new_empty(self.shape, dtype=self.epilogue.dtype)
        images, pixels, channels = len(x), math.prod(x.shape[1:-1]), x.shape[-1]
        operands = (x, None if residual is None else residual.contiguous(), out, pixels, channels)

        def launch(tile: Tile) -> Launch:
            arguments = (*operands, alignment(channels), *tile[:2], self.epilogue.act1, self.epilogue.act2)
            return Launch(
                _global_avg, images * math.ceil(channels / tile[1]), arguments, {"num_warps": tile[2]}
            )

        def tiles() -> list[Tile]:
            if pixels <= 256:
                return [(64, 16, 4), (64, 64, 4), (256, 16, 4)]
            return [(256, 32, 4), (1024, 8, 8), (4096, 8, 16), (512, 32, 8)]

        self.tuner.run(("mean", *x.shape, residual is None, *self.epilogue), tiles, launch)
        return out


@kernel
def _layer_norm(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer, rows: Size,
    length: tl.constexpr, eps: tl.constexpr, tile_r: tl.constexpr, tile_c: tl.constexpr,
    act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0) * tile_r + tl.arange(0, tile_r)[:, None], tl.arange(0, tile_c)[None, :]
    offset, valid = row * length + column, (row < rows) & (column < length)
    scale, shift = tl.load(weight + column, column < length), tl.load(bias + column, column < length)
    wait_for_inputs(hopper)
    value = tl.load(x + offset, valid, 0.0).to(tl.float32)
    centred = tl.where(valid, value - tl.sum(value, 1)[:, None] / length, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / length + eps)
    store_result(centred * rstd * scale + shift, out, residual, offset, valid, act1, act2, hopper)


@dataclass(eq=False)
class LayerNorm(FusedOp):
    weight: torch.Tensor
    bias: torch.Tensor
    eps: float

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        x, length = x.contiguous(), len(self.weight)
        out, rows = torch.empty_like(x, dtype=self.epilogue.dtype), x.numel() // length
        operands = (x, self.weight, self.bias, None if residual is None else residual.contiguous(), out, rows)
        padded = triton.next_power_of_2(length)

        def launch(tile: Tile) -> Launch:
            arguments = (*operands, length, self.eps, tile[0], padded, self.epilogue.act1, self.epilogue.act2)
            return Launch(_layer_norm, math.ceil(rows / tile[0]), arguments, {"num_warps": tile[1]})

        def tiles() -> list[Tile]:
            return [(max(1, size // padded), warps) for size, warps in ((1024, 4), (1024, 1), (4096, 4))]

        self.tuner.run(("normalise", rows, length, x.dtype, residual is None, *self.epilogue), tiles, launch)
        return out
