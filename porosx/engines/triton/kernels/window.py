"""Windows that slide over each channel by itself: depthwise convolution and pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Blocks,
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

MAX_TAPS = 49
"""The loops over a window are unrolled."""
Axes = tuple[int, ...]


class Window(NamedTuple):
    taps: Axes
    stride: Axes
    padding: Axes
    dilation: Axes
    out: Axes

    @property
    def is_pointwise(self) -> bool:
        return {*self.taps, *self.stride} == {1} and not any(self.padding)

    def in_3d(self) -> Window:
        """With frames, rows and columns, as the kernels count."""
        fills = (1, 1, 0, 1, 1)
        return Window(*((fill,) * (3 - len(axes)) + axes for fill, axes in zip(fills, self, strict=True)))


def as_clips(x: torch.Tensor) -> torch.Tensor:
    """[batch, ..., channels] as [batch, frames, rows, columns, channels]."""
    return x[(slice(None), *[None] * (5 - x.ndim))]


@triton.constexpr_function
def _is_tap(row: int, dilation: int, taps: int) -> bool:
    return row in range(0, taps * dilation, dilation)


@kernel
def _slide(
    x: Pointer, weight: Pointer, bias: Pointer, scale: Pointer, residual: Pointer, out: Pointer,
    count: Size, channels: Size, frames: Size, height: Size, width: Size,
    out_frames: Size, out_height: Size, out_width: Size, pad_z: Size, pad_y: Size, pad_x: Size,
    taps_z: tl.constexpr, taps_y: tl.constexpr, taps_x: tl.constexpr,
    stride_z: tl.constexpr, stride_y: tl.constexpr, stride_x: tl.constexpr,
    dilation_z: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr, wide: tl.constexpr,
    lanes: tl.constexpr, tall: tl.constexpr, first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane makes `tall` results, one above the other, which share most of what they read."""
    channels, count = multiple(channels, wide), multiple(count, wide)
    lane = tl.program_id(0) * lanes + tl.arange(0, lanes)
    channel, pixel, real = lane % channels, lane // channels, lane < count
    bands = tl.cdiv(out_height, tall)
    image, row, column = pixel // out_width // bands, pixel // out_width % bands * tall, pixel % out_width
    front, top, left = (
        image % out_frames * stride_z - pad_z,
        row * stride_y - pad_y,
        column * stride_x - pad_x,
    )
    corner = (((image // out_frames * frames + front) * height + top) * width + left) * channels + channel
    empty: tl.constexpr = 0.0 if weight is not None else -float("inf")
    initial = tl.load(bias + channel) if weight is not None else tl.full((lanes,), empty, x.dtype.element_ty)
    totals: Blocks = ()
    for _ in tl.static_range(tall):
        totals += (initial,)
    wait_for_inputs(hopper)

    for tap in tl.static_range(taps_z * taps_x):
        dz, dx = tap // taps_x, tap % taps_x
        factors: Blocks = ()
        if weight is not None:
            for dy in tl.static_range(taps_y):
                place = (dz * taps_y + dy) * taps_x + dx
                factors += (tl.load(weight + (place * channels + channel)).to(tl.float32),)
        seen = real & ((left + dx * dilation_x).to(tl.uint32) < width)
        seen &= (front + dz * dilation_z).to(tl.uint32) < frames
        for y in tl.static_range((tall - 1) * stride_y + (taps_y - 1) * dilation_y + 1):
            at = corner + ((dz * dilation_z * height + y) * width + dx * dilation_x) * channels
            value = tl.load(x + at, seen & ((top + y).to(tl.uint32) < height), empty)
            updated: Blocks = ()
            for index in tl.static_range(tall):
                total = totals[index]
                if _is_tap(y - index * stride_y, dilation_y, taps_y):
                    if weight is not None:
                        total += value.to(tl.float32) * factors[(y - index * stride_y) // dilation_y]
                    else:
                        total = tl.maximum(total, value, tl.PropagateNan.ALL)
                updated += (total,)
            totals = updated
    for index in tl.static_range(tall):
        at = ((image * out_height + row + index) * out_width + column) * channels + channel
        inside = real & (row + index < out_height)
        total = totals[index].to(tl.float32)
        if scale is not None:
            total *= tl.load(
                scale + ((image % out_frames * out_height + row + index) * out_width + column), inside
            )
        store(total, out, residual, at, inside, first, second, hopper)


@dataclass(eq=False)
class Slide(Step):
    """A depthwise convolution, or with no `weight` the maximum of each window."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    window: Window
    scale: torch.Tensor | None = None
    """A factor for each place in the result."""

    def __post_init__(self) -> None:
        if self.weight is not None:
            self.weight = self.weight.flatten(1).t().contiguous()

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        window, x = self.window.in_3d(), channels_last(x)
        images, *extent, channels = as_clips(x).shape
        out = x.new_empty((images, *self.window.out, channels), dtype=self.ending.dtype)
        added = None if residual is None else channels_last(residual)
        operands = (x, self.weight, self.bias, self.scale, added, out)
        sizes = (channels, *extent, *window.out, *window.padding)
        constants = (*window.taps, *window.stride, *window.dilation, alignment(channels))

        def launch(tile: Tile) -> Launch:
            lanes, tall, warps = tile
            count = images * window.out[0] * math.ceil(window.out[1] / tall) * window.out[2] * channels
            arguments = (
                *operands,
                count,
                *sizes,
                *constants,
                lanes,
                tall,
                self.ending.first,
                self.ending.second,
            )
            return Launch(_slide, math.ceil(count / lanes), arguments, {"num_warps": warps})

        def tiles() -> list[Tile]:
            if window.out[1] == 1:
                return [(512, 1, 2), (1024, 1, 4)]
            return [(256, 2, 4), (512, 2, 2)] if out.numel() < 2**19 else [(512, 7, 4), (512, 4, 4)]

        problem = ("slide", *x.shape, self.window, self.weight is None, residual is None, *self.ending)
        self.tuner.run(problem, tiles, launch)
        return out.movedim(-1, 1)
