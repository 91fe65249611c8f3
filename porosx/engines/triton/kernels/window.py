"""Windows that slide over each channel by itself: depthwise convolution and max pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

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

MAX_TAPS = 49
"""The loops over a window are unrolled."""
Pair = tuple[int, ...]
Blocks: TypeAlias = tl.tuple


class Window(NamedTuple):
    taps: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    out: Pair

    @property
    def is_pointwise(self) -> bool:
        return self.taps == self.stride == (1, 1) and self.padding == (0, 0)


@triton.constexpr_function
def _is_tap(row: int, dilation: int, taps: int) -> bool:
    return row in range(0, taps * dilation, dilation)


@kernel
def _slide(
    x: Pointer, weight: Pointer, bias: Pointer, residual: Pointer, out: Pointer,
    count: Size, channels: Size, height: Size, width: Size, out_height: Size, out_width: Size,
    pad_y: Size, pad_x: Size,
    taps_y: tl.constexpr, taps_x: tl.constexpr, stride_y: tl.constexpr, stride_x: tl.constexpr,
    dilation_y: tl.constexpr, dilation_x: tl.constexpr, wide: tl.constexpr,
    lanes: tl.constexpr, tall: tl.constexpr, first: tl.constexpr, second: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane makes `tall` results, one above the other, which share most of what they read."""
    channels, count = multiple(channels, wide), multiple(count, wide)
    lane = tl.program_id(0) * lanes + tl.arange(0, lanes)
    channel, pixel, real = lane % channels, lane // channels, lane < count
    bands = tl.cdiv(out_height, tall)
    image, row, column = pixel // out_width // bands, pixel // out_width % bands * tall, pixel % out_width
    top, left = row * stride_y - pad_y, column * stride_x - pad_x
    corner = ((image * height + top) * width + left) * channels + channel
    empty: tl.constexpr = 0.0 if weight is not None else -float("inf")
    initial = tl.load(bias + channel) if weight is not None else tl.full((lanes,), empty, x.dtype.element_ty)
    totals: Blocks = ()
    for _ in tl.static_range(tall):
        totals += (initial,)
    wait_for_inputs(hopper)

    for dx in tl.static_range(taps_x):
        factors: Blocks = ()
        if weight is not None:
            for dy in tl.static_range(taps_y):
                factors += (tl.load(weight + ((dy * taps_x + dx) * channels + channel)).to(tl.float32),)
        seen = real & ((left + dx * dilation_x).to(tl.uint32) < width)
        for y in tl.static_range((tall - 1) * stride_y + (taps_y - 1) * dilation_y + 1):
            at = corner + (y * width + dx * dilation_x) * channels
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
        store(totals[index].to(tl.float32), out, residual, at, inside, first, second, hopper)


@dataclass(eq=False)
class Slide(Step):
    """A depthwise convolution, or with no `weight` the maximum of each window."""

    weight: torch.Tensor | None
    bias: torch.Tensor | None
    window: Window

    def __post_init__(self) -> None:
        if self.weight is not None:
            self.weight = self.weight.flatten(1).t().contiguous()

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        window, x = self.window, channels_last(x)
        images, height, width, channels = x.shape
        out = x.new_empty((images, *window.out, channels), dtype=self.ending.dtype)
        operands = (x, self.weight, self.bias, None if residual is None else channels_last(residual), out)
        sizes = (channels, height, width, *window.out, *window.padding)
        constants = (*window.taps, *window.stride, *window.dilation, alignment(channels))

        def launch(tile: Tile) -> Launch:
            lanes, tall, warps = tile
            count = images * math.ceil(window.out[0] / tall) * window.out[1] * channels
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
            return [(256, 2, 4), (512, 2, 2)] if out.numel() < 2**19 else [(512, 7, 4), (512, 4, 4)]

        problem = ("slide", *x.shape, window, self.weight is None, residual is None, *self.ending)
        self.tuner.run(problem, tiles, launch)
        return out.permute(0, 3, 1, 2)
