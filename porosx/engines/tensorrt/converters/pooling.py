"""Pooling in one, two and three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    fakes,
    not_floating,
    uses_extra_results,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import is_static
from porosx.engines.tensorrt.spatial import as_images, per_axis, planar
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten

_MAX_WINDOW, _MAX_SIDE = 4096, 64
"""The layer's kernel has read out of bounds on a window of 320, so it is given only modest ones."""


class Window(NamedTuple):
    """How a window moves along one axis."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int
    """The padding at the end, which `ceil_mode` lengthens."""

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def stops(self, length: Size) -> Size:
        """How many positions the window takes, which is the size of the result."""
        return (length + (self.before + self.after - self.reach)) // self.stride + 1


def _rank(net: Network) -> int:
    """The 2 of `max_pool2d`."""
    return next(int(letter) for letter in ir.op_name(net.node) if letter.isdigit())


def _windows(
    net: Network, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Window]:
    rank = _rank(net)
    settings = (per_axis(setting, rank) for setting in (kernel, stride or kernel, dilation, padding, padding))
    windows = [Window(*axis) for axis in zip(*settings, strict=True)]
    return list(map(_rounded_up, windows, x.sizes[-rank:])) if ceil_mode else windows


def _rounded_up(window: Window, length: Size | None) -> Window:
    """`ceil_mode` as padding: enough for one more window, which must start before the input ends."""
    longer = window._replace(after=min(window.before + window.stride, window.reach) - 1)
    return window if isinstance(length, int) and longer.stops(length) == window.stops(length) else longer


def _reduce_tiles(net: Network, kind: str, x: Value, windows: Sequence[Window]) -> Value:
    """Pooling by windows that lie side by side, as a reduction along each axis."""
    result = x.widened() if kind == "AVERAGE" else x
    for axis, window in enumerate(windows, x.ndim - len(windows)):
        count = window.stops(x.size(axis))
        whole = net.narrow(result, axis, 0, count * window.size)
        tiles = net.reshape(whole, [*whole.shape[:axis], count, window.size, *whole.shape[axis + 1 :]])
        result = net.reduce("AVG" if kind == "AVERAGE" else "MAX", tiles, [axis + 1])
    return result.to(x.dtype)


def has_unfit_window(node: fx.Node) -> str | None:
    given = fakes(node)
    rank = next(int(letter) for letter in ir.op_name(node) if letter.isdigit())
    kernel = per_axis(given["kernel_size"], rank)
    if not all(isinstance(size, int) for size in kernel):
        return "its window has a dynamic size"
    if math.prod(kernel) <= _MAX_WINDOW and max(kernel) <= _MAX_SIDE:
        return None
    steps = zip(kernel, per_axis(given["stride"] or kernel, rank), given["self"].shape[-rank:], strict=True)
    tiled = all(step == size or (isinstance(n, int) and n == size) for size, step, n in steps)
    plain = not given["ceil_mode"] and not any(per_axis(given["padding"], rank))
    return None if tiled and plain else "its window is large, and is padded or overlaps the next"


def _pool(net: Network, kind: str, x: Value, windows: Sequence[Window], count_padding: bool = False) -> Value:
    size, stride, _, before, after = zip(*windows, strict=True)
    if math.prod(size) > _MAX_WINDOW or max(size) > _MAX_SIDE:
        return _reduce_tiles(net, kind, x, windows)
    settings: dict[str, Any] = {
        "stride_nd": planar(stride, 1),
        "pre_padding": planar(before, 0),
        "post_padding": planar(after, 0),
        "average_count_excludes_padding": not count_padding,
    }
    operation = getattr(net.trt.PoolingType, kind)
    return as_images(
        net,
        x,
        len(windows),
        lambda images: net.add("pooling_nd", images, operation, planar(size, 1), **settings),
    )


@converter(aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, unless=[not_floating, has_unfit_window])
def max_pool(
    net: Network,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Value:
    windows = _windows(net, x, kernel, stride, padding, dilation, ceil_mode)
    if all(window.reach == window.size for window in windows):
        return _pool(net, "MAX", x, windows)
    # The layer has no dilation. A maximum can be taken axis by axis, over shifted slices.
    for dim, window in enumerate(windows, -len(windows)):
        count = window.stops(x.size(dim))
        padded = net.pad(x, [(window.before, window.after)] + [(0, 0)] * (-dim - 1), fill=-math.inf)
        starts = range(0, window.reach, window.dilation)
        x = functools.reduce(
            net.maximum, (net.narrow(padded, dim, start, count, window.stride) for start in starts)
        )
    return x


@converter(
    aten.max_pool1d_with_indices,
    aten.max_pool2d_with_indices,
    aten.max_pool3d_with_indices,
    unless=[not_floating, uses_extra_results, has_unfit_window],
)
def max_pool_with_indices(net: Network, x: Value, *settings: list[int]) -> list[Value | None]:
    return [max_pool(net, x, *settings), None]  # type: ignore[arg-type]


@converter(aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d, unless=[not_floating, has_unfit_window])
def avg_pool(
    net: Network,
    x: Value,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Value:
    windows = _windows(net, x, kernel, stride, padding, 1, ceil_mode)
    if divisor is not None:
        padded = net.pad(x, [(window.before, window.after) for window in windows])
        mean = _pool(net, "AVERAGE", padded, [window._replace(before=0, after=0) for window in windows])
        return mean * (math.prod(window.size for window in windows) / divisor)
    if not count_include_pad or all(window.before == window.after for window in windows):
        return _pool(net, "AVERAGE", x, windows, count_include_pad)
    # The padding that was asked for counts, and what `ceil_mode` adds does not.
    padded = net.pad(x, [(window.before, window.before) for window in windows])
    return _pool(net, "AVERAGE", padded, [w._replace(before=0, after=w.after - w.before) for w in windows])


def _adaptive(net: Network, x: Value, output_size: list[Size], average: bool) -> Value:
    targets = dict(enumerate(per_axis(output_size, _rank(net)), -_rank(net)))
    changed = {dim: count for dim, count in targets.items() if count != x.size(dim)}
    if not changed:
        return x
    whole = [dim for dim, count in changed.items() if count == 1]
    pairs = [(x.size(dim), count) for dim, count in targets.items()]
    if len(whole) < len(changed) and all(is_static(pair) and pair[0] % pair[1] == 0 for pair in pairs):
        sizes = [cast(int, length // count) for length, count in pairs]
        return _pool(net, "AVERAGE" if average else "MAX", x, [Window(n, n, 1, 0, 0) for n in sizes])
    result = net.reduce("AVG" if average else "MAX", x.widened() if average else x, whole, keepdim=True)
    for dim, count in changed.items():
        if dim not in whole:
            result = _adaptive_axis(net, result, x.axis(dim), count, average)
    return result.to(x.dtype)


def _adaptive_axis(net: Network, x: Value, axis: int, count: Size, average: bool) -> Value:
    """Window i is from floor(i * length / count) to ceil((i + 1) * length / count), so their sizes differ."""
    length = x.size(axis)
    index = net.unsqueeze(net.arange(count), 1)
    start, end = index * length // count, ((index + 1) * length + (count - 1)) // count
    positions = start + net.arange((length + (count - 1)) // count + 1)
    # A short window repeats its last element, which a maximum ignores and a sum must leave out.
    windows = net.gather(x, axis, net.minimum(positions, end - 1))
    if not average:
        return net.reduce("MAX", windows, [axis + 1])
    trailing = range(2, x.ndim - axis + 1)
    inside, size = net.unsqueeze(positions < end, *trailing), net.unsqueeze(end - start, *trailing)
    return net.reduce("SUM", net.where(inside, windows, 0) / size, [axis + 1])


@converter(
    aten.adaptive_avg_pool1d,
    aten.adaptive_avg_pool2d,
    aten.adaptive_avg_pool3d,
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool3d,
    unless=not_floating,
)
def adaptive_avg_pool(net: Network, x: Value, output_size: list[Size]) -> Value:
    return _adaptive(net, x, output_size, average=True)


@converter(
    aten.adaptive_max_pool1d,
    aten.adaptive_max_pool2d,
    aten.adaptive_max_pool3d,
    unless=[not_floating, uses_extra_results],
)
def adaptive_max_pool(net: Network, x: Value, output_size: list[Size]) -> list[Value | None]:
    return [_adaptive(net, x, output_size, average=False), None]
