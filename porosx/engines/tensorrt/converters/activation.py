"""Activation functions."""

from __future__ import annotations

import torch
from torch import fx

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import fakes, uses_extra_results
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten


@converter(aten.relu)
def relu(net: Network, x: Value) -> Value:
    return net.activation("RELU", x) if x.is_floating_point else net.maximum(x, 0)


@converter(aten.hardswish)
def hardswish(net: Network, x: Value) -> Value:
    return x * hardsigmoid(net, x)


@converter(aten.hardsigmoid)
def hardsigmoid(net: Network, x: Value) -> Value:
    return net.hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@converter(aten.hardtanh)
def hardtanh(net: Network, x: Value, low: float, high: float) -> Value:
    if not x.is_floating_point:
        return net.clamp(x, int(low), int(high))
    if low < high and max(abs(low), abs(high)) <= torch.finfo(x.dtype).max:
        return net.activation("CLIP", x, alpha=low, beta=high)
    return net.clamp(x, low, high)


@converter(aten.relu6)
def relu6(net: Network, x: Value) -> Value:
    return hardtanh(net, x, 0, 6)


@converter(aten.sigmoid, aten.special_expit)
def sigmoid(net: Network, x: Value) -> Value:
    return net.sigmoid(x)


@converter(aten.tanh)
def tanh(net: Network, x: Value) -> Value:
    return net.tanh(x)


@converter(aten.silu)
def silu(net: Network, x: Value) -> Value:
    return x * net.sigmoid(x)


@converter(aten.gelu)
def gelu(net: Network, x: Value, approximate: str) -> Value:
    return net.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF", x)


@converter(aten.leaky_relu)
def leaky_relu(net: Network, x: Value, slope: float) -> Value:
    if 0 <= slope <= 1:
        return net.activation("LEAKY_RELU", x, alpha=slope)
    return net.where(x > 0, x, x * slope)


def is_training(node: fx.Node) -> str | None:
    return "it is random in training mode" if fakes(node)["training"] else None


@converter(aten.rrelu, unless=is_training)
def rrelu(net: Network, x: Value, lower: float, upper: float, training: bool) -> Value:
    return leaky_relu(net, x, (lower + upper) / 2)


@converter(aten.prelu)
def prelu(net: Network, x: Value, weight: Value) -> Value:
    slope = net.reshape(weight, [-1 if axis == 1 else 1 for axis in range(x.ndim)])
    return prelu_kernel(net, x, slope)


@converter(aten._prelu_kernel)
def prelu_kernel(net: Network, x: Value, slope: Value) -> Value:
    return net.where(x > 0, x, x * slope)


@converter(aten.elu)
def elu(net: Network, x: Value, alpha: float, scale: float = 1, input_scale: float = 1) -> Value:
    if scale == input_scale == 1:
        return net.activation("ELU", x, alpha=alpha)
    wide = x.widened()
    return (net.where(wide > 0, wide, net.expm1(wide * input_scale) * alpha) * scale).to(x.dtype)


@converter(aten.selu)
def selu(net: Network, x: Value) -> Value:
    return net.activation("SELU", x, alpha=1.6732632423543772, beta=1.0507009873554805)


@converter(aten.celu)
def celu(net: Network, x: Value, alpha: float) -> Value:
    return elu(net, x, alpha, 1, 1 / alpha)


def _softplus(net: Network, x: Value) -> Value:
    """`log(1 + exp(x))`, in a form that cannot overflow."""
    return net.maximum(x, 0) + net.log1p(net.exp(-abs(x)))


@converter(aten.softplus)
def softplus(net: Network, x: Value, beta: float, threshold: float) -> Value:
    wide = x.widened()
    scaled = wide * beta
    return net.where(scaled > threshold, wide, _softplus(net, scaled) / beta).to(x.dtype)


@converter(aten.mish)
def mish(net: Network, x: Value) -> Value:
    wide = x.widened()
    return (wide * net.tanh(_softplus(net, wide))).to(x.dtype)


@converter(aten.log_sigmoid)
def log_sigmoid(net: Network, x: Value) -> Value:
    return (-_softplus(net, -x.widened())).to(x.dtype)


@converter(aten.log_sigmoid_forward, unless=uses_extra_results)
def log_sigmoid_forward(net: Network, x: Value) -> tuple[Value, None]:
    return log_sigmoid(net, x), None


@converter(aten.threshold)
def threshold(net: Network, x: Value, limit: Operand, value: Operand) -> Value:
    return net.where(x <= net.cast(limit, x.dtype), net.cast(value, x.dtype), x)


@converter(aten.hardshrink)
def hardshrink(net: Network, x: Value, limit: Operand) -> Value:
    return net.where(abs(x) <= limit, 0, x)


@converter(aten.softshrink)
def softshrink(net: Network, x: Value, limit: float) -> Value:
    return x - net.clamp(x, -limit, limit)


@converter(aten.glu)
def glu(net: Network, x: Value, dim: int) -> Value:
    half = x.size(dim) // 2
    return net.narrow(x, dim, 0, half) * net.sigmoid(net.narrow(x, dim, half, half))
