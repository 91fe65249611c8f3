"""The kernel for depthwise convolution and pooling, which both treat each channel separately."""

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
    Tile,
    alignment,
    channels_last,
    kernel,
    multiple,
    wait_for_inputs,
)
from porosx.engines.triton.kernels.integers import maximum
from porosx.engines.triton.kernels.pointwise import pitched
from porosx.engines.triton.recorder import Recorder

MAX_TAPS = 49
"""The loops over a window are unrolled."""
Axes = tuple[int, ...]


class ConvGeometry(NamedTuple):
    taps: Axes
    stride: Axes
    padding: Axes
    dilation: Axes
    out: Axes

    @property
    def is_pointwise(self) -> bool:
        return {*self.taps, *self.stride} == {1} and not any(self.padding)

    def is_symmetric(self, extent: Sequence[int]) -> bool:
        """Whether `out` is what the same padding on both sides gives. A matrix's empty extent counts."""
        axes = zip(extent, *self, strict=False)
        return all(
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1 == out
            for size, taps, step, pad, gap, out in axes
        )

    def in_3d(self) -> ConvGeometry:
        """With frames, rows and columns, as the kernels count."""
        fills = (1, 1, 0, 1, 1)
        return ConvGeometry(*((n,) * (3 - len(axes)) + axes for n, axes in zip(fills, self, strict=True)))


def as_5d(x: torch.Tensor) -> torch.Tensor:
    """[batch, ..., channels] as [batch, frames, rows, columns, channels]."""
    return x[(slice(None), *[None] * (5 - x.ndim))]


@triton.constexpr_function
def _is_tap(row: int, dilation: int, taps: int) -> bool:
    return row in range(0, taps * dilation, dilation)


@kernel
def _depthwise(
    x: Pointer, weight: Pointer, bias: Pointer, scale: Pointer, operands: Blocks, epilogue: tl.constexpr,
    count: Size, channels: Size, pitch: Size, frames: Size, height: Size, width: Size,
    out_frames: Size, out_height: Size, out_width: Size, pad_z: Size, pad_y: Size, pad_x: Size,
    taps_z: tl.constexpr, taps_y: tl.constexpr, taps_x: tl.constexpr,
    stride_z: tl.constexpr, stride_y: tl.constexpr, stride_x: tl.constexpr,
    dilation_z: tl.constexpr, dilation_y: tl.constexpr, dilation_x: tl.constexpr, vec: tl.constexpr,
    block: tl.constexpr, tile_h: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    """Each item computes `tile_h` vertically adjacent outputs, which share most of their loads."""
    channels, pitch, count = multiple(channels, vec), multiple(pitch, vec), multiple(count, vec)
    item = tl.program_id(0) * block + tl.arange(0, block)
    channel, pixel, real = item % channels, item // channels, item < count
    strips = tl.cdiv(out_height, tile_h)
    image, row, column = pixel // out_width // strips, pixel // out_width % strips * tile_h, pixel % out_width
    front = image % out_frames * stride_z - pad_z
    top, left = row * stride_y - pad_y, column * stride_x - pad_x
    corner = (((image // out_frames * frames + front) * height + top) * width + left) * pitch + channel
    # Max pooling's -inf is loaded: as a float16 literal, ptxas can fold it into +inf.
    initial = tl.load(bias + channel)
    empty = 0.0 if weight is not None else initial
    accs: Blocks = ()
    for _ in tl.static_range(tile_h):
        accs += (initial,)
    wait_for_inputs(hopper)

    for tap in tl.static_range(taps_z * taps_x):
        dz, dx = tap // taps_x, tap % taps_x
        factors: Blocks = ()
        if weight is not None:
            for dy in tl.static_range(taps_y):
                place = (dz * taps_y + dy) * taps_x + dx
                factors += (tl.load(weight + (place * channels + channel)).to(tl.float32),)
        mask = real & ((left + dx * dilation_x).to(tl.uint32) < width)
        mask &= (front + dz * dilation_z).to(tl.uint32) < frames
        for y in tl.static_range((tile_h - 1) * stride_y + (taps_y - 1) * dilation_y + 1):
            offset = corner + ((dz * dilation_z * height + y) * width + dx * dilation_x) * pitch
            value = tl.load(x + offset, mask & ((top + y).to(tl.uint32) < height), empty)
            updated: Blocks = ()
            for index in tl.static_range(tile_h):
                acc = accs[index]
                if _is_tap(y - index * stride_y, dilation_y, taps_y):
                    if weight is not None:
                        acc += value.to(tl.float32) * factors[(y - index * stride_y) // dilation_y]
                    else:
                        acc = maximum(acc, value, hopper)
                updated += (acc,)
            accs = updated
    for index in tl.static_range(tile_h):
        pixel = (image * out_height + row + index) * out_width + column
        valid = real & (row + index < out_height)
        acc = accs[index].to(tl.float32)
        if scale is not None:
            acc *= tl.load(
                scale + ((image % out_frames * out_height + row + index) * out_width + column), valid
            )
        epilogue("store", acc, None, operands, pixel, channel, valid, valid, channels, hopper)


@dataclass(eq=False)
class Depthwise(FusedOp):
    """A depthwise convolution, or with no `weight` and a `bias` of -inf max pooling."""

    weight: torch.Tensor | None
    bias: torch.Tensor
    window: ConvGeometry
    scale: torch.Tensor | None = None
    """A factor for each output position: the inverse of average pooling's divisor."""

    def __post_init__(self) -> None:
        if self.weight is not None:
            self.weight = self.weight.flatten(1).t().contiguous()

    def __call__(
        self,
        recorder: Recorder,
        x: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        window, (images, *extent, channels) = self.window.in_3d(), as_5d(x.movedim(1, -1)).shape
        tensors = self.operands((images, channels, *self.window.out), channels_last(x.ndim), extras, out)
        views, x = [one.movedim(1, -1) for one in tensors], pitched(recorder, x.movedim(1, -1))
        pointers = (x, *map(recorder.constant, (self.weight, self.bias, self.scale)))
        sizes = (channels, x.stride(0), *extent, *window.out, *window.padding)
        vec = alignment(channels, x.stride(0), most=16 if x.itemsize == 1 else 8)
        constants = (*window.taps, *window.stride, *window.dilation, vec)

        def run(tile: Tile) -> None:
            block, tile_h, warps = tile
            count = images * window.out[0] * math.ceil(window.out[1] / tile_h) * window.out[2] * channels
            arguments = (*pointers, *self.epilogue.bind(views, 1, recorder.tuning), count, *sizes, *constants)
            recorder.launch(_depthwise, math.ceil(count / block), *arguments, block, tile_h, warps=warps)

        if window.out[1] == 1:
            tiles = [(512, 1, 2), (1024, 1, 4)]
        else:
            tiles = (
                [(256, 2, 4), (512, 2, 2)]
                if recorder.expected(tensors[0].numel()) < 2**19
                else [(512, 7, 4), (512, 4, 4)]
                if x.itemsize > 1
                else [(1024, 2, 4), (2048, 2, 4), (1024, 4, 4)]
            )
        recorder.choose(
            ("depthwise", *x.shape, x.dtype, window, self.weight is None, self.epilogue.cost(views)),
            tiles,
            run,
        )
        return tensors[0]
