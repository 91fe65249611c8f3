"""Convolution, pooling, resizing and batch norm, with PyTorch's own window and coordinate rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType, Value

from porosx.engines.onnx.ops.values import (
    TRANSLATIONS,
    Unsupported,
    cast,
    constant,
    op,
    sizes,
    translation,
    vector,
)

aten = torch.ops.aten


def _each(numbers: Sequence[Any] | int, count: int) -> list[int]:
    """One number for each spatial axis."""
    listed = [numbers] if isinstance(numbers, int) else list(numbers)
    if not all(isinstance(number, int) for number in listed):
        raise Unsupported("ONNX needs a window that does not depend on a dynamic size")
    return listed * count if len(listed) == 1 else listed


def _batched(x: Value, axes: int, apply: Callable[[Value], Value]) -> Value:
    """ONNX insists on a batch axis."""
    return apply(x) if len(sizes(x)) == axes + 2 else op.Squeeze(apply(op.Unsqueeze(x, [0])), [0])


@translation(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(x: Value, weight: Value, bias: Any, *settings: Any, form: Callable[..., Value] = op.Conv) -> Value:
    stride, padding, dilation, groups = settings
    axes = len(sizes(weight)) - 2
    dilation = _each(dilation, axes)
    if padding == "same":
        spans = [
            step * (size - 1) for step, size in zip(dilation, _each(sizes(weight)[2:], axes), strict=True)
        ]
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    else:
        pads = _each(0 if padding == "valid" else padding, axes) * 2
    window = {"strides": _each(stride, axes), "pads": pads, "dilations": dilation, "group": groups}
    return _batched(x, axes, lambda x: form(x, weight, bias, **window))


@translation(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Value, weight: Value, bias: Any, *settings: Any, form: Callable[..., Value] = op.ConvTranspose
) -> Value:
    stride, padding, extra, groups, dilation = settings
    axes = len(sizes(weight)) - 2
    if any(more >= step for more, step in zip(_each(extra, axes), _each(stride, axes), strict=True)):
        raise Unsupported("ONNX needs output_padding to be less than the stride")
    window = {
        "strides": _each(stride, axes),
        "pads": _each(padding, axes) * 2,
        "dilations": _each(dilation, axes),
        "output_padding": _each(extra, axes),
    }
    return _batched(x, axes, lambda x: form(x, weight, bias, group=groups, **window))


@translation(aten.convolution, aten._convolution)
def convolution(
    x: Value, weight: Value, bias: Any, *settings: Any, forms: Any = (op.Conv, op.ConvTranspose)
) -> Value:
    stride, padding, dilation, transposed, extra, groups = settings[:6]
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation, form=forms[1])
    return conv(x, weight, bias, stride, padding, dilation, groups, form=forms[0])


@translation(aten.batch_norm)
def batch_norm(x: Value, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Value:
    training, _, eps = settings[:3]
    if training:
        raise Unsupported("ONNX engines run batch norm on stored statistics only")
    weight = op.Expand(cast(1, x.dtype), op.Shape(mean)) if weight is None else weight
    bias = op.Expand(cast(0, x.dtype), op.Shape(mean)) if bias is None else bias
    return op.BatchNormalization(x, weight, bias, mean, variance, epsilon=eps)


def _window(x: Value, axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    """A pooling's attributes. ONNX's ceil_mode may start a window in the padding, unlike PyTorch's."""
    kernel, stride, padding = _each(kernel, axes), _each(stride or kernel, axes), _each(padding, axes)
    spans = [step * (size - 1) + 1 for step, size in zip(_each(dilation, axes), kernel, strict=True)]
    window = {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}
    if not ceil:
        return window
    if all(pad + step <= span for pad, step, span in zip(padding, stride, spans, strict=True)):
        return window | {"ceil_mode": 1}
    ends = []
    for size, span, step, pad in zip(sizes(x)[-axes:], spans, stride, padding, strict=True):
        if size is None:
            raise Unsupported("ONNX counts these ceil_mode windows differently at some dynamic sizes")
        last = math.ceil((size + 2 * pad - span) / step) * step
        last -= step if last >= size + pad else 0
        ends.append(max(last + span - size - pad, 0))
    return window | {"pads": padding + ends}


def max_pool(axes: int, x: Value, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Value:
    window = _window(x, axes, kernel, stride, padding, dilation, ceil)
    return _batched(x, axes, lambda x: op.MaxPool(x, dilations=_each(dilation, axes), **window)[0])


def avg_pool(
    axes: int,
    x: Value,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil: bool,
    count_pad: bool,
    divisor: Any = None,
) -> Value:
    if divisor is not None:
        raise Unsupported("ONNX's average pooling has no divisor_override")
    counted = count_pad and any(_each(padding, axes))
    window = _window(x, axes, kernel, stride, padding, 1, ceil)
    if not (ceil and counted):
        return _batched(x, axes, lambda x: op.AveragePool(x, count_include_pad=int(counted), **window))
    # The padding counts, but not the overhang of the last window, so the padding becomes real zeros.
    before = _each(padding, axes)
    pads = vector(([0, 0, *before]) * 2)
    window["pads"] = [max(pad - real, 0) for pad, real in zip(window["pads"], before * 2, strict=True)]
    return _batched(x, axes, lambda x: op.AveragePool(op.Pad(x, pads), **window))


def adaptive_avg_pool(axes: int, x: Value, output_size: Any) -> Value:
    wanted = _each(output_size, axes)
    if all(size == 1 for size in wanted):
        return _batched(x, axes, op.GlobalAveragePool)
    if None in sizes(x)[-axes:]:
        raise Unsupported("ONNX has no adaptive pooling of a dynamic size")
    pairs = list(zip(_each(sizes(x)[-axes:], axes), wanted, strict=True))
    if not any(size % count for size, count in pairs):
        kernel = [size // count for size, count in pairs]
        return _batched(x, axes, lambda x: op.AveragePool(x, kernel_shape=kernel, strides=kernel))
    dtype = x.dtype
    for axis, (size, count) in enumerate(pairs, start=-axes):
        steps = torch.arange(count)[:, None] * size
        first, last = steps // count, (steps + size - 1) // count
        places = first + torch.arange(int((last - first).max()) + 1)
        shares = ((places <= last).double() / (last - first + 1)).reshape(*places.shape, *[1] * (-axis - 1))
        windows = op.Gather(x, constant(places.minimum(last)), axis=axis)
        x = op.ReduceSum(op.Mul(windows, cast(constant(shares), dtype)), [axis], keepdims=0)
    return x


def _factors(axes: int, scales: Sequence[Any]) -> list[Any] | None:
    """The scale factors of either overload: one list, or one argument for each axis."""
    listed = list(scales[0]) if isinstance(scales[0], list) else list(scales)
    if all(scale is None for scale in listed):
        return None
    if len(listed) != axes or not all(isinstance(scale, int | float) for scale in listed):
        raise Unsupported("ONNX needs a fixed scale factor on every axis or on none")
    return listed


def _scale(x: Value, factors: list[float], **how: Any) -> Value:
    return op.Resize(x, None, constant(torch.tensor([1, 1, *factors], dtype=torch.float32)), **how)


def nearest(axes: int, exact: bool, x: Value, size: Any, *scales: Any) -> Value:
    factors, known = _factors(axes, scales), sizes(x)[2:]
    if None not in known and not any(isinstance(one, Value) for one in size or ()):
        return _nearest_static(x, exact, _each(known, axes), size, factors)
    if size is None and factors and all(float(factor).is_integer() for factor in factors):
        return _scale(
            x, factors, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    if factors:
        raise Unsupported("ONNX rounds a fractional scale of a dynamic size differently")
    for axis, count in enumerate(size, start=2):
        length, count = op.Gather(op.Shape(x), axis), cast(count, DataType.FLOAT)
        step = op.Div(op.Cast(length, to=DataType.FLOAT), count)
        places = op.Mul(op.Add(op.Range(cast(0, count.dtype), count, cast(1, count.dtype)), exact / 2), step)
        x = op.Gather(x, op.Min(op.Cast(places, to=DataType.INT64), op.Sub(length, 1)), axis=axis)
    return x


def _nearest_static(x: Value, exact: bool, known: list[int], size: Any, factors: Any) -> Value:
    """PyTorch itself says which element each output takes, since runtimes round near a tie as they please."""
    resize = aten._upsample_nearest_exact1d if exact else aten.upsample_nearest1d
    picks, repeats = [], []
    for axis, length in enumerate(known):
        count = size[axis] if size else math.floor(length * factors[axis])
        places = torch.arange(length, dtype=torch.float32)
        picks.append(resize.default(places[None, None], [count], factors and factors[axis]).flatten().long())
        whole = torch.equal(picks[-1], places.long().repeat_interleave(count // length))
        repeats.append(count // length if whole else 0)
    if all(repeats):
        return _scale(
            x, repeats, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"
        )
    for axis, pick in enumerate(picks, start=2):
        x = op.Gather(x, constant(pick), axis=axis)
    return x


def interpolate(axes: int, mode: str, x: Value, size: Any, align_corners: bool, *scales: Any) -> Value:
    how = {"mode": mode, "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    factors, known = _factors(axes, scales), sizes(x)[2:]
    if factors and None not in known:
        scaled = [
            math.floor(length * factor) for length, factor in zip(_each(known, axes), factors, strict=True)
        ]
        if align_corners or all(n * factor == m for n, factor, m in zip(known, factors, scaled, strict=True)):
            size, factors = size or scaled, None
        elif any(n == m and factor != 1 for n, factor, m in zip(known, factors, scaled, strict=True)):
            raise Unsupported("ONNX resamples an axis whose size the scale factor leaves unchanged")
    if not factors:
        return op.Resize(x, None, None, op.Concat(op.Shape(x, end=2), vector(size), axis=0), **how)
    if None in known and (size or any(float(np.float32(factor)) != factor for factor in factors)):
        raise Unsupported("ONNX rounds this scale of a dynamic size differently")
    return _scale(x, factors, **how)


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), start=1):
    TRANSLATIONS[getattr(aten, f"max_pool{_axes}d")] = functools.partial(max_pool, _axes)
    TRANSLATIONS[getattr(aten, f"avg_pool{_axes}d")] = functools.partial(avg_pool, _axes)
    TRANSLATIONS[getattr(aten, f"adaptive_avg_pool{_axes}d")] = functools.partial(adaptive_avg_pool, _axes)
    TRANSLATIONS[getattr(aten, f"upsample_nearest{_axes}d")] = functools.partial(nearest, _axes, False)
    TRANSLATIONS[getattr(aten, f"_upsample_nearest_exact{_axes}d")] = functools.partial(nearest, _axes, True)
    TRANSLATIONS[getattr(aten, f"upsample_{_linear}{_axes}d")] = functools.partial(
        interpolate, _axes, "linear"
    )
TRANSLATIONS[aten._adaptive_avg_pool2d] = TRANSLATIONS[aten.adaptive_avg_pool2d]
TRANSLATIONS[aten._adaptive_avg_pool3d] = TRANSLATIONS[aten.adaptive_avg_pool3d]
TRANSLATIONS[aten.upsample_bicubic2d] = functools.partial(interpolate, 2, "cubic")
