"""Resizing in one, two and three dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from porosx.engines.tensorrt import resampling
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    not_floating,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.resampling import Axis
from porosx.engines.tensorrt.shape_ops import is_static
from porosx.engines.tensorrt.sizes import scaled
from porosx.engines.tensorrt.spatial import per_axis
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten


def _axes(net: Network, x: Value, size: list[Size] | None, scales: Sequence[Any]) -> list[Axis]:
    """`scales` is one optional list in the `vec` overloads, else an optional float for each axis."""
    rank = x.ndim - 2
    factors = per_axis(scales[0] if len(scales) == 1 else scales, rank)
    if size is None:
        size = [scaled(net, old, factor) for old, factor in zip(x.shape[2:], factors, strict=True)]
    return list(map(Axis, range(2, x.ndim), x.shape[2:], per_axis(size, rank), factors))


def _is_plain(axis: Axis) -> bool:
    """Whether the coordinates follow from the two sizes, which is all that TensorRT's layer knows."""
    if not axis.factor:
        return True
    if isinstance(axis.old, int) and isinstance(axis.new, int):
        return axis.old * axis.factor == axis.new
    return float(axis.factor).is_integer()


def _is_repetition(axis: Axis) -> bool:
    """Whether each element is repeated a whole number of times, so that rounding cannot matter."""
    if isinstance(axis.old, int) and isinstance(axis.new, int):
        return axis.new % axis.old == 0 and _is_plain(axis)
    return bool(axis.factor) and _is_plain(axis)


def _layer(net: Network, x: Value, axes: Sequence[Axis], mode: str, align_corners: bool = False) -> Value:
    trt, shape = net.trt, [*x.shape[:2], *(axis.new for axis in axes)]
    coordinates = trt.ResizeCoordinateTransformation
    settings = {
        "resize_mode": getattr(trt.InterpolationMode, mode),
        "coordinate_transformation": coordinates.ALIGN_CORNERS if align_corners else coordinates.HALF_PIXEL,
        "selector_for_single_pixel": trt.ResizeSelector.UPPER
        if align_corners
        else trt.ResizeSelector.FORMULA,
        "nearest_rounding": trt.ResizeRoundMode.HALF_UP,
        "cubic_coeff": -0.75,
    }
    if is_static(shape):
        return net.add("resize", x, shape=shape, **settings)
    return net.add("resize", x, inputs={1: net.vector(shape)}, **settings)


def _steps(net: Network, axes: Sequence[Axis], align_corners: bool) -> list[Value]:
    """PyTorch copies a tensor whose size does not change, even where a scale factor says to stretch it."""
    steps = [resampling.step(net, axis, align_corners) for axis in axes]
    if is_static(axis.new for axis in axes) or not all(axis.factor and 1 <= axis.factor < 2 for axis in axes):
        return steps
    growth = sum(axis.new - axis.old for axis in axes)
    return [net.where(net.elementwise("EQUAL", growth, 0), 1.0, step) for step in steps]


def _nearest(net: Network, x: Value, axes: Sequence[Axis], exact: bool) -> Value:
    if all(axis.old == axis.new for axis in axes):
        return x
    if x.is_floating_point and all(map(_is_repetition, axes)):
        return _layer(net, x, axes, "NEAREST")
    for axis, step in zip(axes, _steps(net, axes, False), strict=True):
        x = resampling.nearest(net, x, axis, step, exact)
    return x


@converter(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def nearest(net: Network, x: Value, size: list[Size] | None, *scales: float | None) -> Value:
    return _nearest(net, x, _axes(net, x, size, scales), exact=False)


@converter(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d, aten._upsample_nearest_exact3d)
def nearest_exact(net: Network, x: Value, size: list[Size] | None, *scales: float | None) -> Value:
    return _nearest(net, x, _axes(net, x, size, scales), exact=True)


def _interpolated(net: Network, x: Value, axes: Sequence[Axis], align_corners: bool, cubic: bool) -> Value:
    if all(axis.old == axis.new for axis in axes):
        return x
    if align_corners or all(map(_is_plain, axes)):
        return _layer(net, x, axes, "CUBIC" if cubic else "LINEAR", align_corners)
    result = x.widened()
    for axis, step in zip(axes, _steps(net, axes, align_corners), strict=True):
        result = resampling.interpolated(net, result, axis, step, align_corners, cubic)
    return result.to(x.dtype)


@converter(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, unless=not_floating)
def linear(
    net: Network, x: Value, size: list[Size] | None, align_corners: bool, *scales: float | None
) -> Value:
    return _interpolated(net, x, _axes(net, x, size, scales), align_corners, cubic=False)


@converter(aten.upsample_bicubic2d, unless=not_floating)
def bicubic(
    net: Network, x: Value, size: list[Size] | None, align_corners: bool, *scales: float | None
) -> Value:
    return _interpolated(net, x, _axes(net, x, size, scales), align_corners, cubic=True)


def _antialiased(net: Network, x: Value, axes: Sequence[Axis], align_corners: bool, cubic: bool) -> Value:
    result = x.widened()
    for axis in reversed(axes):
        result = resampling.antialiased(net, result, axis, resampling.step(net, axis, align_corners), cubic)
    return result.to(x.dtype)


@converter(aten._upsample_bilinear2d_aa, unless=not_floating)
def bilinear_antialiased(
    net: Network, x: Value, size: list[Size] | None, align_corners: bool, *scales: float | None
) -> Value:
    return _antialiased(net, x, _axes(net, x, size, scales), align_corners, cubic=False)


@converter(aten._upsample_bicubic2d_aa, unless=not_floating)
def bicubic_antialiased(
    net: Network, x: Value, size: list[Size] | None, align_corners: bool, *scales: float | None
) -> Value:
    return _antialiased(net, x, _axes(net, x, size, scales), align_corners, cubic=True)
