"""The ops of a model that PyTorch has quantised, as ops that engines know.

These are frozen fake quantisers, from quantisation-aware training, and the linear layers of
`quantize_dynamic`. Only on a CPU: TensorRT, the first choice on a GPU, has none of these ops.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from porosx.errors import CaptureError
from porosx.ir.fake_evaluator import PACKED, FakeEvaluator
from porosx.ir.quantization import FAKE_QUANTIZE, LINEAR, Rounding

aten = torch.ops.aten
_FUSED = "fused_moving_avg_obs_fake_quant"
_LINEARS = ("linear_dynamic", "linear_relu_dynamic", "linear_dynamic_fp16", "linear_relu_dynamic_fp16")
NAMES = (_FUSED, "fake_quantize_per_tensor_affine", "fake_quantize_per_channel_affine", *_LINEARS)


def rewrite(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], fakes: FakeEvaluator, state: set[int]
) -> Any:
    """The result of one of `NAMES`, or `NotImplemented`. `state` has the storages that calls write."""

    def call(op: Any, *given: Any) -> Tensor:
        return fakes.call(op, given, {})

    x, *rest = args or [None]
    if not isinstance(x, Tensor) or x.device.type != "cpu" or x.dtype != torch.float32:
        return NotImplemented
    if name in _LINEARS:
        with fakes.suspended():
            op, *operands = _unpacked(name, *rest, **kwargs)
        fakes.read.add(PACKED)
        result = call(op, x, *operands)
        return call(aten.relu.default, result) if "relu" in name else result
    # With its observer off, the fused op writes only what it has written before.
    rewritten = range(2, 6) if name == _FUSED else ()
    rest = [
        fakes.real(one, set() if index in rewritten else state) if isinstance(one, Tensor) else one
        for index, one in enumerate(rest)
    ]
    if kwargs or any(one is None for one in rest):
        return NotImplemented
    with fakes.suspended():
        if name == _FUSED and rest[0].item():
            return NotImplemented
        grid = _frozen(*rest) if name == _FUSED else rest if "channel" in name else [*rest[:2], 0, *rest[2:]]
        steps = _rounding_steps(x.ndim, *grid) if grid else [(aten.clone.default,)]
    for op, *operands in steps:
        x = call(op, x, *operands)
    return x


def _frozen(
    observing: Tensor, rounding: Tensor, least: Tensor, most: Tensor, scale: Tensor, zero: Tensor, *rest: Any
) -> list[Any] | None:
    """The op works out its scale in each call, from the range that it has observed."""
    if not rounding.item():
        return None
    _, low, high, axis, *flags = rest
    least, most, scale, zero = (one.clone() for one in (least, most, scale, zero))
    sample = scale.new_zeros(least.numel(), 1)
    torch.fused_moving_avg_obs_fake_quant(
        sample, observing, rounding, least, most, scale, zero, 0.0, low, high, 0, *flags
    )
    return [scale, zero, axis, low, high]


def _rounding_steps(
    rank: int, scale: Any, zero: Any, axis: int, low: int, high: int
) -> list[tuple[Any, ...]]:
    scale, zero = (torch.as_tensor(one, dtype=torch.float32) for one in (scale, zero))
    if scale.numel() == 1 and high - low <= 255 and not zero.frac() and low <= zero <= high:
        return [(FAKE_QUANTIZE, *Rounding("int8", "static", float(scale), int(zero) - low, high - low))]
    shape = [-1 if n == axis % rank else 1 for n in range(rank)]
    scale, zero = scale.reshape(shape).clone(), zero.reshape(shape).clone()
    return [
        (aten.mul.Tensor, 1 / scale),
        (aten.add.Tensor, zero.frac()),
        (aten.round.default,),
        (aten.clamp.Tensor, low - zero.trunc(), high - zero.trunc()),
        (aten.sub.Tensor, zero.frac()),
        (aten.mul.Tensor, scale),
    ]


def _unpacked(name: str, packed: Any, reduce_range: bool = False) -> tuple[Any, ...]:
    """An op, and its arguments after the input."""
    if name.endswith("fp16"):
        return aten.linear.default, *torch.ops.quantized.linear_unpack_fp16(packed)
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
    else:
        scale, zero = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    steps = weight.int_repr() - zero[:, None]
    if steps.numel() and not -128 <= steps.min() <= steps.max() <= 127:
        raise CaptureError("a dynamically quantised layer has weights that are not symmetric")
    top = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    scale = scale.float().expand(len(steps))[:, None].contiguous()
    return LINEAR, steps.to(torch.int8), scale, bias, *Rounding("int8", "tensor", top=top)
