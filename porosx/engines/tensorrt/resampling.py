"""Resizing along one axis by gathering, at exactly the coordinates of PyTorch's CUDA kernels."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import torch

from porosx.engines.tensorrt.network import Network, polynomial, rounded_quotient
from porosx.engines.tensorrt.value import Size, Value


class Axis(NamedTuple):
    """One spatial dimension of a resize."""

    dim: int
    old: Size
    new: Size
    factor: float | None
    """The scale factor, if one was given. It then sets the coordinates, in place of `new / old`."""


def step(net: Network, axis: Axis, align_corners: bool) -> Value:
    """The distance in the input between two neighbours of the output."""
    if axis.factor and not align_corners:
        return net.constant(1 / axis.factor)
    old, new = (axis.old - 1, net.maximum(axis.new - 1, 1)) if align_corners else (axis.old, axis.new)
    if isinstance(old, int) and isinstance(new, int):
        return net.constant(old / new)
    return rounded_quotient(net, net.cast(old, torch.float32), net.cast(new, torch.float32))


def _positions(net: Network, axis: Axis) -> Value:
    return net.arange(axis.new).to(torch.float32)


def _along(net: Network, weights: Value, x: Value, axis: Axis) -> Value:
    """Shaped to broadcast over the dimensions of `x` behind the axis."""
    return net.unsqueeze(weights, *range(weights.ndim, weights.ndim + x.ndim - 1 - axis.dim))


def _take(net: Network, x: Value, axis: Axis, positions: Value) -> Value:
    return net.gather(x, axis.dim, net.clamp(positions.to(torch.int32), 0, axis.old - 1))


def nearest(net: Network, x: Value, axis: Axis, distance: Value, exact: bool) -> Value:
    return _take(net, x, axis, (_positions(net, axis) + (0.5 if exact else 0)) * distance)


def _cubic(net: Network, offset: Value, a: float) -> Value:
    """Keys's kernel, at an offset of at least 0."""
    near, far = polynomial(offset, [1, 0, -a - 3, a + 2]), polynomial(offset, [-4 * a, 8 * a, -5 * a, a])
    return net.where(offset < 1, near, net.where(offset < 2, far, 0))


def interpolated(
    net: Network, x: Value, axis: Axis, distance: Value, align_corners: bool, cubic: bool
) -> Value:
    half = 0 if align_corners else 0.5
    source = (_positions(net, axis) + half) * distance - half
    source = source if cubic else net.maximum(source, 0)
    left = net.unary("FLOOR", source)
    terms = []
    for tap in (-1, 0, 1, 2) if cubic else (0, 1):
        offset = abs(source - left - tap)
        weights = _cubic(net, offset, -0.75) if cubic else 1 - offset
        terms.append(_take(net, x, axis, left + tap) * _along(net, weights, x, axis))
    return functools.reduce(operator.add, terms)


def antialiased(net: Network, x: Value, axis: Axis, distance: Value, cubic: bool) -> Value:
    """The kernel widens with the reduction, is cut off at the borders, and is normalised."""
    radius = 2 if cubic else 1
    width = net.maximum(distance, 1)
    # At least `distance`, whichever way that is defined, and static where the sizes are.
    bound = axis.old // net.maximum(axis.new - 1, 1) + 1
    center = net.unsqueeze((_positions(net, axis) + 0.5) * distance, 1)
    first = net.maximum(net.unary("FLOOR", center - width * radius + 0.5), 0)
    taps = first + net.arange(net.minimum(bound * (2 * radius) + 1, axis.old))
    offset = abs(taps + 0.5 - center) / width
    weights = net.where(
        taps < axis.old, _cubic(net, offset, -0.5) if cubic else net.maximum(1 - offset, 0), 0
    )
    weights = weights / net.reduce("SUM", weights, [1], keepdim=True)
    return net.reduce("SUM", _take(net, x, axis, taps) * _along(net, weights, x, axis), [axis.dim + 1])
