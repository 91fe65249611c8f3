"""The resize kernel: any separable interpolation of an image, from tables of each axis's taps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Blocks,
    FusedOp,
    Pointer,
    Size,
    channels_last,
    kernel,
    wait_for_inputs,
)
from porosx.engines.triton.recorder import Recorder


class Taps(NamedTuple):
    """For each tap and each position of the result, which position it reads, and with what weight."""

    places: torch.Tensor
    weights: torch.Tensor

    @staticmethod
    def of(matrix: torch.Tensor) -> Taps:
        """From the interpolation of an axis as a matrix, [before, after]."""
        places = matrix.abs().topk(int((matrix != 0).sum(0).max()), 0).indices
        return Taps(places.int().contiguous(), matrix.gather(0, places).contiguous())


@kernel
def _resize(
    x: Pointer, y_places: Pointer, y_weights: Pointer, x_places: Pointer, x_weights: Pointer,
    operands: Blocks, epilogue: tl.constexpr, rows: Size, channels: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr, taps_y: tl.constexpr, taps_x: tl.constexpr,
    image_step: tl.constexpr, channel_step: tl.constexpr, row_step: tl.constexpr, pixel_step: tl.constexpr,
    tile_r: tl.constexpr, tile_c: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    c_tiles: tl.constexpr = (channels + tile_c - 1) // tile_c
    pixels = tl.program_id(0) // c_tiles * tile_r + tl.arange(0, tile_r)
    pixel, channel = pixels[:, None], tl.program_id(0) % c_tiles * tile_c + tl.arange(0, tile_c)[None, :]
    down, across = pixels // width % height, pixels % width
    x += pixel // (width * height) * image_step + channel * channel_step
    inside, acc = (pixel < rows) & (channel < channels), tl.zeros((tile_r, tile_c), tl.float32)
    wait_for_inputs(hopper)
    for i in tl.static_range(taps_y):
        top, vertical = tl.load(y_places + i * height + down), tl.load(y_weights + i * height + down)
        for j in tl.static_range(taps_x):
            offset = (top * row_step + tl.load(x_places + j * width + across) * pixel_step)[:, None]
            weight = (tl.load(x_weights + j * width + across) * vertical)[:, None]
            acc += weight * tl.load(x + offset, inside & (weight != 0), 0.0).to(tl.float32)
    epilogue("store", acc, None, operands, pixel, channel, pixel < rows, channel < channels, channels, hopper)


@dataclass(eq=False)
class Resize(FusedOp):
    vertical: Taps
    horizontal: Taps

    def __call__(
        self,
        recorder: Recorder,
        x: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        (taps_y, height), (taps_x, width) = self.vertical.places.shape, self.horizontal.places.shape
        tensors = self.operands((*x.shape[:2], height, width), channels_last(4), extras, out)
        rows, channels = x.shape[0] * height * width, x.shape[1]
        tile_c = min(128 if tensors[0].stride(1) == 1 else 8, triton.next_power_of_2(channels))
        tile_r = 2048 // tile_c
        tables = map(recorder.constant, (*self.vertical, *self.horizontal))
        pointers = (x, *tables, *self.epilogue.bind([one.movedim(1, -1) for one in tensors], 1))
        sizes = (rows, channels, height, width, taps_y, taps_x, *x.stride(), tile_r, tile_c)
        recorder.launch(_resize, math.ceil(rows / tile_r) * math.ceil(channels / tile_c), *pointers, *sizes)
        return tensors[0]
