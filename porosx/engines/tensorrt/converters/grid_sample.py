"""Sampling a tensor at the points of a grid."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten

_INTERPOLATIONS = ("LINEAR", "NEAREST", "CUBIC")
_PADDINGS = ("FILL", "CLAMP", "REFLECT")


@converter(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
def grid_sample(
    net: Network, x: Value, grid: Value, interpolation: int = 0, padding: int = 0, align_corners: bool = True
) -> Value:
    sample = _sample_images if x.ndim == 4 else _sample_volumes
    # In a half type, the coordinates of a large image would be whole pixels off.
    result = sample(
        net, x.widened(), grid.widened(), _INTERPOLATIONS[interpolation], _PADDINGS[padding], align_corners
    )
    return result.to(x.dtype)


def _sample_images(
    net: Network, x: Value, grid: Value, mode: str, padding: str, align_corners: bool
) -> Value:
    return net.add(
        "grid_sample",
        x,
        grid,
        interpolation_mode=getattr(net.trt.InterpolationMode, mode),
        sample_mode=getattr(net.trt.SampleMode, padding),
        align_corners=align_corners,
    )


def _sample_volumes(
    net: Network, x: Value, grid: Value, mode: str, padding: str, align_corners: bool
) -> Value:
    """The layer samples only images, so the corners around each point are gathered and weighted."""
    batch, channels, *extent = x.shape
    points = net.unsqueeze(net.flatten(grid, 1, 3), 1)
    axes = [
        _neighbours(
            net, _pixels(net, net.select(points, -1, 2 - axis), size, padding, align_corners), size, mode
        )
        for axis, size in enumerate(extent)
    ]
    voxels, terms = net.flatten(x, 2), []
    for (depth, front), (row, upper), (column, left) in itertools.product(*axes):
        index = net.expand((depth * extent[1] + row) * extent[2] + column, [-1, channels, -1])
        values = net.add("gather_v2", voxels, index, net.trt.GatherMode.ELEMENT, axis=2)
        weight = front * upper * left
        terms.append(net.where(weight.eq(0), 0, values * weight))
    return net.reshape(functools.reduce(operator.add, terms), [batch, channels, *grid.shape[1:4]])


def _pixels(net: Network, coordinate: Value, size: Size, padding: str, align_corners: bool) -> Value:
    """A coordinate from -1 to 1 as a position in pixels, brought inside as the padding says."""
    span, origin = (size - 1, 0.0) if align_corners else (size, -0.5)
    distance = (coordinate + 1) / 2 * span
    if padding == "REFLECT":
        period = net.maximum(span, 1) * 2
        phase = abs(distance) - net.unary("FLOOR", abs(distance) / period) * period
        distance = net.minimum(phase, period - phase)
    return distance + origin if padding == "FILL" else net.clamp(distance + origin, 0, size - 1)


def _neighbours(net: Network, position: Value, size: Size, mode: str) -> list[tuple[Value, Value]]:
    """The indices around a position with their weights, which are 0 outside the volume."""
    low = net.unary("ROUND" if mode == "NEAREST" else "FLOOR", position)
    taps: list[tuple[Value, Any]] = (
        [(low, 1.0)] if mode == "NEAREST" else [(low, low + 1 - position), (low + 1, position - low)]
    )
    return [
        (net.clamp(tap, 0, size - 1).to(torch.int32), net.where((tap > -1) & (tap < size), weight, 0))
        for tap, weight in taps
    ]
