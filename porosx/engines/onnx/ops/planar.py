"""3-D and transposed convolutions as plain 2-D ones, the only kind for which ONNX Runtime has direct kernels.

In 3-D it copies every window out and multiplies matrices. Here each frame of the kernel is one convolution of
the frames that it meets, as a batch, and the runtime adds their results up as it goes.
"""

from __future__ import annotations

from typing import Any

from onnx_ir import DataType, Value

from porosx.engines.onnx.ops.values import op, sizes, vector

_END = 2**62
_LEAST_FILTERS = 8
"""The direct kernels compute a whole vector of output channels."""
_LEAST_FLIPPED = 32
"""With fewer filters, what a vector wastes can outweigh the gain over a transposed convolution."""


def conv(x: Value, weight: Value, bias: Any, **window: Any) -> Value:
    """ONNX's `Conv`. It stays as it is unless windows overlap within a frame, and so are dear to copy."""
    shape = [size or 0 for size in sizes(weight)]
    dense = len(shape) == 5 and all(shape) and window["group"] == 1 and shape[0] >= _LEAST_FILTERS
    overlap = dense and all(size > step for size, step in zip(shape[3:], window["strides"][1:], strict=True))
    if overlap and weight.dtype == DataType.FLOAT:
        return _by_frames(x, weight, bias, shape[2], window)
    return op.Conv(x, weight, bias, **window)


def conv_transpose(x: Value, weight: Value, bias: Any, **window: Any) -> Value:
    """ONNX's `ConvTranspose`. With strides of 1 it is a convolution by the flipped filter.

    That computes a window for each output, so it is taken only if there are no more of those than inputs.
    """
    shape = [size or 0 for size in sizes(weight)]
    if len(shape) == 4 and all(shape) and shape[1] >= _LEAST_FLIPPED and weight.dtype == DataType.FLOAT:
        spans = [gap * (size - 1) for gap, size in zip(window["dilations"], shape[2:], strict=True)] * 2
        pairs = list(zip(spans, window["pads"], strict=True))
        is_plain = window["group"] == 1 and window["strides"] == [1, 1]
        if is_plain and all(pad <= span <= 2 * pad for span, pad in pairs):
            flipped = op.Slice(weight, *(vector(n) for n in ([-1, -1], [-_END, -_END], [2, 3], [-1, -1])))
            filters, pads = op.Transpose(flipped, perm=[1, 0, 2, 3]), [span - pad for span, pad in pairs]
            return op.Conv(x, filters, bias, pads=pads, dilations=window["dilations"])
    return op.ConvTranspose(x, weight, bias, **window)


def _by_frames(x: Value, weight: Value, bias: Any, taps: int, window: dict[str, Any]) -> Value:
    (step, *strides), (gap, *dilations), pads = window["strides"], window["dilations"], window["pads"]
    flat = window | {"strides": strides, "dilations": dilations, "pads": [*pads[1:3], *pads[4:]]}
    frames = op.Transpose(x, perm=[0, 2, 1, 3, 4])
    if pads[0] or pads[3]:
        frames = op.Pad(frames, vector([0, pads[0], 0, 0, 0, 0, pads[3], 0, 0, 0]))
    total = None
    for tap in range(taps):
        ends = tap * gap, (tap + 1 - taps) * gap or _END
        met = frames if taps == step == 1 else op.Slice(frames, *(vector([n]) for n in (*ends, 1, step)))
        batch = op.Reshape(met, op.Concat(vector([-1]), op.Shape(met, start=2), axis=0))
        part = op.Conv(batch, op.Gather(weight, tap, axis=2), None if tap else bias, **flat)
        total = part if total is None else op.Add(total, part)
    shape = op.Concat(op.Shape(met, end=2), op.Shape(total, start=1), axis=0)
    return op.Transpose(op.Reshape(total, shape), perm=[0, 2, 1, 3, 4])
