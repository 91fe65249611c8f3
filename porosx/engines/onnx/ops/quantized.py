"""The ops of `porosx.ir.quantization` as Q/DQ pairs, which both runtimes fuse into integer kernels."""

from __future__ import annotations

from typing import Any

import onnx_ir
import onnxscript
import torch
from onnx_ir import DataType, Value
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from porosx.engines.onnx.ops.values import Unsupported, cast, constant, op, sizes, translation, vector
from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR, Rounding

_WHOLE_STEPS = Rounding(scaling="static", zero_point=128)
"""For values that are already divided by a scale that only the call knows."""


def _float(number: float) -> Value:
    return cast(number, DataType.FLOAT)


def _static(x: Value, rounding: Rounding) -> Value:
    if rounding.format != "int8" or rounding.scaling != "static":
        raise Unsupported(
            f"ONNX engines have no kernel for it in {rounding.format} with {rounding.scaling} scaling"
        )
    if x.meta.get("rounding") == rounding:  # It never left 8 bits.
        return x
    step, zero = _float(rounding.scale), cast(rounding.zero_point, DataType.UINT8)
    steps = op.QuantizeLinear(x, step, zero)
    if rounding.top < 255:
        steps = op.Clip(steps, None, cast(rounding.top, DataType.UINT8))
    result = op.DequantizeLinear(steps, step, zero)
    result.meta["rounding"] = rounding
    return result


def _dequantized(weight: Value, weight_scale: Value) -> Value:
    zeros = constant(torch.zeros(sizes(weight)[:1], dtype=torch.int8))  # type: ignore[arg-type]
    return op.DequantizeLinear(weight, op.Reshape(weight_scale, [-1]), zeros, axis=0)


def _whole_bias(bias: Value | None, weight_scale: Value, rounding: Rounding) -> Value | None:
    """The kernels add it to their integer sums."""
    if bias is None:
        return None
    step = op.Mul(op.Reshape(weight_scale, [-1]), _float(rounding.scale))
    return op.DequantizeLinear(op.Cast(op.Round(op.Div(bias, step)), to=DataType.INT32), step, axis=0)


def _in_steps(x: Value, rounding: Rounding) -> tuple[Value, Value]:
    """Rows divided by their dynamic scale, and that scale."""
    if rounding.scaling == "token":
        step = op.Div(op.Max(op.ReduceMax(op.Abs(x), [-1]), _float(1e-30)), _float(127))
        return op.Div(x, step), step
    if rounding.top > 127:
        raise Unsupported("ONNX engines scale a whole tensor by its range in 7 bits only")
    least, most = (
        op.Min(op.ReduceMin(x, keepdims=0), _float(0)),
        op.Max(op.ReduceMax(x, keepdims=0), _float(0)),
    )
    step = op.Div(op.Max(op.Sub(most, least), _float(1e-30)), _float(rounding.top))
    low = op.Round(op.Div(least, step))
    return op.Min(op.Max(op.Div(x, step), low), op.Add(low, _float(rounding.top))), step


def _by_groups(x: Value, weight: Value, weight_scale: Value, bias: Value | None, group: int) -> Value:
    """ONNX Runtime's kernel for compressed weights, which takes them unsigned and in groups."""
    rows, columns = (int(size or 0) for size in sizes(weight))
    count = -(-columns // group)
    unsigned = op.Cast(
        op.Add(op.Cast(weight, to=DataType.INT32), cast(128, DataType.INT32)), to=DataType.UINT8
    )
    padded = op.Pad(unsigned, vector([0, 0, 0, -columns % group]), cast(128, DataType.UINT8))
    packed = op.Reshape(padded, vector([rows, count, group]))
    scales = op.Expand(weight_scale, vector([rows, count]))
    settings = {"K": columns, "N": rows, "bits": 8, "block_size": group, "accuracy_level": 4}
    attributes = [onnx_ir.AttrInt64(*item) for item in settings.items()]
    inputs, result = [x, packed, scales, *([] if bias is None else [None, None, bias])], SymbolicTensor(op)
    recorder: Any = onnxscript.evaluator.default()  # type: ignore[attr-defined]
    recorder.nodes.append(onnx_ir.Node("com.microsoft", "MatMulNBits", inputs, attributes, outputs=[result]))
    return result


@translation(FAKE_QUANTIZE)
def fake_quantize(x: Value, *rounding: Any) -> Value:
    return _static(x, Rounding(*rounding))


@translation(CONV)
def quantized_conv(x: Value, weight: Value, weight_scale: Value, bias: Value | None, *rest: Any) -> Value:
    *given, stride, padding, dilation, groups = rest
    rounding = Rounding(*given)
    operands = (
        _static(x, rounding),
        _dequantized(weight, weight_scale),
        _whole_bias(bias, weight_scale, rounding),
    )
    return op.Conv(*operands, strides=stride, pads=padding * 2, dilations=dilation, group=groups)


@translation(LINEAR)
def quantized_linear(x: Value, weight: Value, weight_scale: Value, bias: Value | None, *given: Any) -> Value:
    rounding = Rounding(*given)
    if rounding.group:
        return _by_groups(x, weight, weight_scale, bias, rounding.group)
    if rounding.scaling == "none":
        result = op.MatMul(x, op.Transpose(op.Mul(op.Cast(weight, to=DataType.FLOAT), weight_scale)))
        return result if bias is None else op.Add(result, bias)
    # With a bias, ONNX Runtime finds its integer kernel only for a product of two matrices.
    channels, width = sizes(weight)
    rows, wide = op.Reshape(x, vector([-1, width])), _dequantized(weight, weight_scale)
    shape = op.Concat(op.Shape(x, end=-1), vector([channels]), axis=0)
    if rounding.scaling == "static":
        result = op.Gemm(_static(rows, rounding), wide, _whole_bias(bias, weight_scale, rounding), transB=1)
        # Nor does it before a ReLU, so a matrix gets a reshape that is not taken for needless.
        is_matrix = len(sizes(x)) == 2
        return (
            op.Reshape(result, vector([-1, channels]))
            if is_matrix
            else op.Reshape(result, shape, allowzero=1)
        )
    steps, step = _in_steps(rows, rounding)
    result = op.Gemm(_static(steps, _WHOLE_STEPS._replace(format=rounding.format)), wide, transB=1)
    result = op.Reshape(op.Mul(result, step), shape, allowzero=1)
    return result if bias is None else op.Add(result, bias)
