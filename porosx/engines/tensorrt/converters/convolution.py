"""Convolutions and transposed convolutions in one, two and three dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    fakes,
    is_dynamic,
    not_floating,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Value
from porosx.engines.tensorrt.windows import as_images, per_axis, per_channel, planar

aten = torch.ops.aten


def has_unfit_shape(node: fx.Node) -> str | None:
    x, weight, *_ = fakes(node).values()
    if any(map(is_dynamic, weight.shape)) or is_dynamic(x.shape[1 - weight.ndim]):
        return "its channels or its kernel have a dynamic size"
    return "TensorRT convolves in at most three dimensions" if weight.ndim > 5 else None


def spreads_a_volume(node: fx.Node) -> str | None:
    given = fakes(node)
    transposed = given.get("transposed", "output_padding" in given)
    if transposed and given["weight"].ndim == 5:
        strided, dilated = (max(per_axis(given[name], 3)) > 1 for name in ("stride", "dilation"))
        if strided and dilated:
            return "TensorRT can get a 3-D transposed convolution with both a stride and a dilation wrong"
    return None


convolution_converter = functools.partial(
    converter, unless=[not_floating, has_unfit_shape, spreads_a_volume], tf32=True
)


def _is_pointwise(node: fx.Node) -> bool:
    """Whether a node is a convolution whose constant kernel covers one position."""
    is_convolution = ir.is_product(node) and "conv" in ir.op_name(node) and ir.is_constant(node.args[1])
    return is_convolution and math.prod(ir.value(node.args[1]).shape[2:]) == 1


def _layer(
    net: Network, kind: str, x: Value, weight: Value, bias: Value | None, channels: int, **settings: Any
) -> Value:
    """A constant bias goes into the layer, where TensorRT fuses it with the activation that follows."""
    if net.sums_too_many(x, math.prod(cast(list[int], weight.sizes)) // channels):
        wide = None if bias is None else bias.widened()
        return _layer(net, kind, x.widened(), weight.widened(), wide, channels, **settings).to(x.dtype)
    weight = net.unsqueeze(weight, 2) if weight.ndim == 3 else weight
    fused = None if bias is None else bias.constant
    kernel, shift = net.weights(weight.constant, x.dtype), net.weights(fused, x.dtype)
    inputs = {1: weight} if weight.constant is None else {}
    result = net.add(kind, x, channels, weight.shape[2:], kernel, shift, inputs=inputs, **settings)
    return result if bias is None or fused is not None else result + per_channel(net, bias, x.ndim)


@convolution_converter(aten.conv1d, aten.conv2d, aten.conv3d, aten._convolution_mode)
def conv(
    net: Network,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
) -> Value:
    channels, _, *kernel = cast(list[int], weight.sizes)
    rank = len(kernel)
    source = net.node.all_input_nodes[0]
    if _is_pointwise(net.node) and _is_pointwise(source) and len(source.users) == 1:
        # TensorRT-RTX would multiply the two weights together: for a minute, and with a half type's rounding.
        x = net.fence(x)
    dilation = per_axis(dilation, rank)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
        before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        before = after = per_axis(0 if padding == "valid" else padding, rank)
    settings = {
        "stride_nd": planar(per_axis(stride, rank), 1),
        "dilation_nd": planar(dilation, 1),
        "pre_padding": planar(before, 0),
        "post_padding": planar(after, 0),
        "num_groups": groups,
    }
    return as_images(
        net, x, rank, lambda images: _layer(net, "convolution_nd", images, weight, bias, channels, **settings)
    )


def _spread(net: Network, weight: Value, dilation: Sequence[int]) -> Value:
    """A dilated kernel as a plain one, with zeros between its taps."""
    for axis, step in enumerate(dilation, 2):
        if step > 1:
            widths = [(0, step - 1)] + [(0, 0)] * (weight.ndim - axis - 1)
            spaced = net.flatten(net.pad(net.unsqueeze(weight, axis + 1), widths), axis, axis + 1)
            weight = net.narrow(spaced, axis, 0, spaced.size(axis) - (step - 1))
    return weight


@convolution_converter(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    net: Network,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    output_padding: list[int],
    groups: int,
    dilation: list[int],
) -> Value:
    rank, channels = weight.ndim - 2, cast(int, weight.size(1)) * groups
    before, extra = planar(per_axis(padding, rank), 0), planar(per_axis(output_padding, rank), 0)
    # Padding crops the result, and output padding crops less from its end.
    after = [crop - more for crop, more in zip(before, extra, strict=True)]
    if max(per_axis(stride, rank)) > 1:  # TensorRT takes a stride or a dilation, not both.
        weight, dilation = _spread(net, weight, per_axis(dilation, rank)), [1]
    settings = {
        "stride_nd": planar(per_axis(stride, rank), 1),
        "dilation_nd": planar(per_axis(dilation, rank), 1),
        "pre_padding": before,
        "post_padding": [max(crop, 0) for crop in after],
        "num_groups": groups,
    }

    def deconvolve(images: Value) -> Value:
        if min(after) >= 0:
            return _layer(net, "deconvolution_nd", images, weight, bias, channels, **settings)
        result = _layer(net, "deconvolution_nd", images, weight, None, channels, **settings)
        result = net.pad(result, [(0, max(-crop, 0)) for crop in after])
        return result if bias is None else result + per_channel(net, bias, result.ndim)

    return as_images(net, x, rank, deconvolve)


@convolution_converter(aten.convolution, aten._convolution)
def convolution(
    net: Network,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *cudnn_settings: bool,
) -> Value:
    if transposed:
        return conv_transpose(net, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(net, x, weight, bias, stride, padding, dilation, groups)
