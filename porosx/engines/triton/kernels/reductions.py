"""Reductions over an image: the mean of each channel, and the statistics of a group norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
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
from porosx.engines.triton.kernels.pointwise import dense, pitched
from porosx.engines.triton.recorder import Recorder, empty


@kernel
def _global_avg(
    x: Pointer, operands: Blocks, epilogue: tl.constexpr, pixels: Size, channels: Size,
    vec: tl.constexpr, tile_p: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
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
    real = channel < channels
    epilogue("store", tl.sum(acc, 0) / pixels, None, operands, image, channel, real, real, channels, hopper)


@dataclass(eq=False)
class GlobalAvgPool(FusedOp):
    shape: tuple[int, ...]

    def __call__(
        self,
        recorder: Recorder,
        x: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x, tensors = dense(recorder, x.movedim(1, -1)), self.operands(self.shape, None, extras, out)
        images, pixels, channels = x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]

        def run(tile: Tile) -> None:
            bound = self.epilogue.bind(tensors, len(self.shape) - 1, recorder.tuning)
            programs = images * math.ceil(channels / tile[1])
            recorder.launch(
                _global_avg,
                programs,
                x,
                *bound,
                pixels,
                channels,
                alignment(channels),
                *tile[:2],
                warps=tile[2],
            )

        few = [(64, 16, 4), (64, 64, 4), (256, 16, 4)]
        many = [(256, 32, 4), (1024, 8, 8), (4096, 8, 16), (512, 32, 8)]
        recorder.choose(("mean", *x.shape, x.dtype), few if recorder.expected(pixels) <= 256 else many, run)
        return tensors[0]


@kernel
def _channel_sums(
    x: Pointer, sums: Pointer, pixels: Size, channels: tl.constexpr, pitch: tl.constexpr,
    chunks: tl.constexpr, tile_p: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Over a chunk of an image, each channel's sum and sum of squares.

    They are taken about the image's first pixel, so that a large mean does not swamp the variance.
    """
    c_tiles: tl.constexpr = (channels + tile_c - 1) // tile_c
    part, channel = tl.program_id(0) // c_tiles, tl.program_id(0) % c_tiles * tile_c + tl.arange(0, tile_c)
    x += part // chunks * (pixels * pitch) + channel[None, :]
    real = channel[None, :] < channels
    total, squares = tl.zeros((tile_p, tile_c), tl.float32), tl.zeros((tile_p, tile_c), tl.float32)
    wait_for_inputs(hopper)
    first = tl.load(x, real, 0.0).to(tl.float32)
    for done in range(part % chunks * tile_p, pixels, chunks * tile_p):
        pixel = done + tl.arange(0, tile_p)[:, None]
        value = tl.load(x + pixel * pitch, real & (pixel < pixels), 0.0).to(tl.float32)
        value = tl.where(pixel < pixels, value - first, 0.0)
        total, squares = total + value, squares + value * value
    sums += part * (2 * channels) + channel
    tl.store(sums, tl.sum(total, 0), channel < channels)
    tl.store(sums + channels, tl.sum(squares, 0), channel < channels)


@kernel
def _group_affine(
    x: Pointer, sums: Pointer, weight: Pointer, bias: Pointer, out: Pointer, images: Size,
    pixels: Size, channels: tl.constexpr, pitch: tl.constexpr, chunks: tl.constexpr,
    size: tl.constexpr, eps: tl.constexpr, tile_k: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """From those sums, the mean, the scale and the shift of one group of `size` channels."""
    image, member = tl.program_id(0) // (channels // size), tl.arange(0, tile_c)
    channel, real = tl.program_id(0) % (channels // size) * size + member, member < size
    gain, shift = tl.load(weight + channel, real), tl.load(bias + channel, real)
    total, squares = tl.zeros((tile_k, tile_c), tl.float32), tl.zeros((tile_k, tile_c), tl.float32)
    wait_for_inputs(hopper)
    first = tl.load(x + (image * (pixels * pitch) + channel), real, 0.0).to(tl.float32)
    for done in range(0, chunks, tile_k):
        chunk = done + tl.arange(0, tile_k)[:, None]
        at, inside = (
            sums + ((image * chunks + chunk) * (2 * channels) + channel[None, :]),
            (chunk < chunks) & real[None, :],
        )
        total, squares = total + tl.load(at, inside, 0.0), squares + tl.load(at + channels, inside, 0.0)
    offset = tl.sum(total, 0) / pixels
    means, variances = first + offset, tl.sum(squares, 0) / pixels - offset * offset
    mean = tl.sum(means, 0) / size
    variance = tl.sum(tl.where(real, variances + (means - mean) * (means - mean), 0.0), 0) / size
    out += image * channels + channel
    tl.store(out, mean, real)
    tl.store(
        out + images * channels, gain * tl.rsqrt(tl.maximum(variance, 0.0, tl.PropagateNan.ALL) + eps), real
    )
    tl.store(out + 2 * images * channels, shift, real)


@dataclass(eq=False)
class GroupStatistics(FusedOp):
    """A group norm is `(x - mean) * scale + shift`. This gives the three, for each image and channel."""

    weight: torch.Tensor
    bias: torch.Tensor
    groups: int
    eps: float

    def __call__(self, recorder: Recorder, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        (images, channels, *extent), x = x.shape, pitched(recorder, x.movedim(1, -1))
        pixels, size = math.prod(extent), channels // self.groups
        tile_c = min(64, triton.next_power_of_2(channels))
        tile_p, parts = 4096 // tile_c, images * math.ceil(channels / tile_c)
        most = 4 * recorder.target.sm_count // recorder.expected(parts)
        chunks = max(1, min(math.ceil(recorder.expected(pixels) / (2 * tile_p)), most))
        sums, out = (
            empty((images, chunks, 2, channels), torch.float32),
            empty((3, images, channels), torch.float32),
        )
        sizes = (pixels, channels, x.stride(0), chunks)
        recorder.launch(_channel_sums, parts * chunks, x, sums, *sizes, tile_p, tile_c, warps=8)
        padded = triton.next_power_of_2(size)
        tile = (max(1, min(triton.next_power_of_2(chunks), 2048 // padded)), padded)
        pointers = (x, sums, *map(recorder.constant, (self.weight, self.bias)), out)
        recorder.launch(_group_affine, images * self.groups, *pointers, images, *sizes, size, self.eps, *tile)
        return out.view(3, images, channels, *[1] * len(extent))
