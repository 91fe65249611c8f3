"""Softmax and the norms. Statistics are taken in float32, as PyTorch's kernels take them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    fakes,
    uses_extra_results,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import is_static, product
from porosx.engines.tensorrt.spatial import per_channel
from porosx.engines.tensorrt.value import Size, Value

aten = torch.ops.aten


@converter(aten.softmax.int, aten._softmax, aten.special_softmax)
def softmax(net: Network, x: Value, dim: int, result_type: Any) -> Value:
    return net.softmax(x.to(net.result.dtype), dim)


@converter(aten._safe_softmax)
def safe_softmax(net: Network, x: Value, dim: int, dtype: torch.dtype | None) -> Value:
    masked = net.reduce("MAX", x, [dim], keepdim=True).eq(-math.inf)
    return net.where(masked, 0, softmax(net, x, dim, dtype))


@converter(aten.log_softmax.int, aten._log_softmax, aten.special_log_softmax)
def log_softmax(net: Network, x: Value, dim: int, result_type: Any) -> Value:
    wide = x.to(net.result.dtype).widened()
    shifted = wide - net.reduce("MAX", wide, [dim], keepdim=True)
    return (shifted - net.log(net.reduce("SUM", net.exp(shifted), [dim], keepdim=True))).to(net.result.dtype)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight.widened()
    return x if bias is None else x + bias.widened()


def _standardized(net: Network, x: Value, dims: Sequence[int], eps: float) -> Value:
    centered = x - net.reduce("AVG", x, dims, keepdim=True)
    return centered * net.rsqrt(net.reduce("AVG", centered * centered, dims, keepdim=True) + eps)


def _normalization_layer(
    net: Network,
    x: Value,
    first: int,
    shape: Sequence[Size],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    groups: int = 1,
) -> Value:
    """Normalised over the dimensions from `first` on. `shape` is that of the weight and the bias."""
    scale, shift = (
        net.constant(torch.full(shape, default, dtype=torch.float32, device="cpu"))  # type: ignore[arg-type]
        if given is None
        else net.reshape(given.to(torch.float32), shape)
        for given, default in ((weight, 1), (bias, 0))
    )
    kind = "normalization_v2" if _has_v2(net) else "normalization"
    axes = net.mask(x, range(first, x.ndim))
    return net.like(x, net.add(kind, x, scale, shift, axes, epsilon=eps, num_groups=groups))


def _has_v2(net: Network) -> bool:
    return hasattr(net.definition, "add_normalization_v2")


@converter(aten.layer_norm)
def layer_norm(
    net: Network, x: Value, shape: list[Size], weight: Value | None, bias: Value | None, eps: float
) -> Value:
    first = x.ndim - len(shape)
    if not is_static(shape) or first == 0 or net.is_unrolled(x, range(first, x.ndim)):
        return _affine(_standardized(net, x.widened(), range(first, x.ndim), eps), weight, bias).to(x.dtype)
    return _normalization_layer(net, x.widened(), first, [1] * first + shape, weight, bias, eps).to(x.dtype)


@converter(aten.native_layer_norm, unless=uses_extra_results)
def native_layer_norm(net: Network, *arguments: Any) -> list[Value | None]:
    return [layer_norm(net, *arguments), None, None]


@converter(aten.rms_norm)
def rms_norm(net: Network, x: Value, shape: list[Size], weight: Value | None, eps: float | None) -> Value:
    wide = x.widened()
    mean_square = net.reduce("AVG", wide * wide, range(-len(shape), 0), keepdim=True)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(wide * net.rsqrt(mean_square + eps), weight, None).to(x.dtype)


@converter(aten._fused_rms_norm, unless=uses_extra_results)
def fused_rms_norm(net: Network, *arguments: Any) -> list[Value | None]:
    return [rms_norm(net, *arguments), None]


def _channel_affine(net: Network, x: Value, weight: Value | None, bias: Value | None) -> Value:
    scale, shift = (None if vector is None else per_channel(net, vector, x.ndim) for vector in (weight, bias))
    return _affine(x, scale, shift)


@converter(aten.group_norm)
def group_norm(
    net: Network, x: Value, groups: Size, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    wide, channels = x.widened(), x.size(1)
    # To the layer, one group means one for each channel.
    count = 1 if groups == channels else groups
    fits = x.ndim > 2 and groups != 1 and _has_v2(net) and not net.is_unrolled(x, range(2, x.ndim))
    if isinstance(channels, int) and isinstance(count, int) and fits:
        shape = [1, channels] + [1] * (x.ndim - 2)
        return _normalization_layer(net, wide, 2, shape, weight, bias, eps, count).to(x.dtype)
    grouped = net.reshape(wide, [x.size(0), groups, product([channels // groups, *x.shape[2:]])])
    return _channel_affine(net, net.reshape(_standardized(net, grouped, [2], eps), x.shape), weight, bias).to(
        x.dtype
    )


@converter(aten.native_group_norm, unless=uses_extra_results)
def native_group_norm(
    net: Network,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    eps: float,
) -> list[Value | None]:
    return [group_norm(net, x, groups, weight, bias, eps), None, None]


def updates_statistics(node: fx.Node) -> str | None:
    _, _, _, mean, variance, training, *_ = fakes(node).values()
    updates = training and (mean is not None or variance is not None)
    return "it updates its running statistics" if updates else None


def _with_statistics(
    net: Network, x: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, eps: float
) -> Value:
    scale = _affine(net.rsqrt(variance.widened() + eps), weight, None)
    shift = _affine(-mean.widened(), scale, bias)
    return _channel_affine(net, x.widened(), scale, shift).to(x.dtype)


@converter(aten.batch_norm, unless=updates_statistics)
def batch_norm(
    net: Network,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> Value:
    if not training:
        return _with_statistics(net, x, weight, bias, mean, variance, eps)
    standard = _standardized(net, x.widened(), [0, *range(2, x.ndim)], eps)
    return _channel_affine(net, standard, weight, bias).to(x.dtype)


@converter(aten.native_batch_norm, unless=[updates_statistics, uses_extra_results])
def native_batch_norm(net: Network, *arguments: Any) -> list[Value | None]:
    return [batch_norm(net, *arguments), None, None]


@converter(aten._native_batch_norm_legit_no_training, unless=uses_extra_results)
def batch_norm_no_training(
    net: Network,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> list[Value | None]:
    return [_with_statistics(net, x, weight, bias, mean, variance, eps), None, None]


@converter(aten.instance_norm, unless=updates_statistics)
def instance_norm(
    net: Network,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Value:
    if use_input_stats:
        return group_norm(net, x, x.size(1), weight, bias, eps)
    return _with_statistics(net, x, weight, bias, mean, variance, eps)
