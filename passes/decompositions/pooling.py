"""Pooling that reports where its maxima are, and its inverse."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from porosx.passes.decompositions.table import decomposition

aten = torch.ops.aten


def _maxima(x: Tensor, windows: list[Tensor]) -> tuple[Tensor, Tensor]:
    """`windows` holds, for each pooled axis, a row of rising positions for each output.

    The last axis goes first, so that a tie goes to the first element in memory, as in PyTorch.
    """
    area = x.shape[-len(windows) :]
    indices = torch.arange(math.prod(area), device=x.device).reshape(area).expand(x.shape)
    for axis, window in zip(reversed(range(x.ndim)), reversed(windows), strict=False):
        where = [None] * axis + [window]
        x, winners = aten.index(x, where).max(axis + 1)
        indices = aten.index(indices, where).gather(axis + 1, winners.unsqueeze(axis + 1)).squeeze(axis + 1)
    return x, indices


def _each(values: list[int], count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def _max_pool(
    count: int,
    x: Tensor,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    windows = []
    options = (_each(values, count) for values in (kernel, stride or kernel, padding, dilation))
    for size, taps, step, pad, gap in zip(x.shape[-count:], *options, strict=True):
        last = (size + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil_mode) // step
        last = torch.sym_min(last, (size + pad - 1) // step) if ceil_mode else last
        starts = torch.arange(last + 1, device=x.device).unsqueeze(1) * step - pad
        # A tap in the padding repeats the nearest one that is not.
        tap = torch.arange(taps, device=x.device).clamp(-(starts // gap), (size - 1 - starts) // gap)
        windows.append(starts + tap * gap)
    return _maxima(x, windows)


@decomposition(aten.max_pool1d_with_indices)
def max_pool1d(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(1, x, *options)


@decomposition(aten.max_pool2d_with_indices)
def max_pool2d(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(2, x, *options)


@decomposition(aten.max_pool3d_with_indices)
def max_pool3d(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _max_pool(3, x, *options)


@decomposition(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    windows = []
    for size, count in zip(x.shape[-len(output_size) :], output_size, strict=True):
        steps = torch.arange(count, device=x.device).unsqueeze(1) * size
        widest = (size + count - 1) // count + 1
        last = (steps + (size - 1)) // count
        windows.append(torch.minimum(steps // count + torch.arange(widest, device=x.device), last))
    return _maxima(x, windows)


@decomposition(aten.max_unpool2d, aten.max_unpool3d)
def max_unpool(x: Tensor, indices: Tensor, output_size: list[int], *window: list[int]) -> Tensor:
    planes = x.shape[: -len(output_size)]
    result = x.new_zeros(*planes, math.prod(output_size))
    return result.scatter(-1, indices.flatten(len(planes)), x.flatten(len(planes))).unflatten(-1, output_size)
