"""Tensors made from sizes and numbers. The result's type is PyTorch's, so `dtype` is never looked at."""

from __future__ import annotations

from typing import Any

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import is_static
from porosx.engines.tensorrt.value import Operand, Size, Value

aten = torch.ops.aten


@converter(aten.full.default)
def full(net: Network, shape: list[Size], fill: Operand, *, dtype: Any = None) -> Value:
    return net.full(shape, fill, net.result.dtype)


@converter(aten.zeros.default, aten.empty.memory_format)
def zeros(net: Network, shape: list[Size], *, dtype: Any = None) -> Value:
    return full(net, shape, 0)


@converter(aten.ones.default)
def ones(net: Network, shape: list[Size], *, dtype: Any = None) -> Value:
    return full(net, shape, 1)


@converter(aten.scalar_tensor)
def scalar_tensor(net: Network, number: Operand, *, dtype: Any = None) -> Value:
    return full(net, [], number)


@converter(aten.full_like, aten.fill)
def full_like(net: Network, x: Value, fill: Operand, *, dtype: Any = None) -> Value:
    return full(net, list(x.shape), fill)


@converter(aten.zeros_like, aten.empty_like, aten.zero)
def zeros_like(net: Network, x: Value, *, dtype: Any = None) -> Value:
    return full_like(net, x, 0)


@converter(aten.ones_like)
def ones_like(net: Network, x: Value, *, dtype: Any = None) -> Value:
    return full_like(net, x, 1)


@converter(aten.new_full)
def new_full(net: Network, x: Value, shape: list[Size], fill: Operand, *, dtype: Any = None) -> Value:
    return full(net, shape, fill)


@converter(aten.new_zeros, aten.new_empty)
def new_zeros(net: Network, x: Value, shape: list[Size], *, dtype: Any = None) -> Value:
    return full(net, shape, 0)


@converter(aten.new_ones)
def new_ones(net: Network, x: Value, shape: list[Size], *, dtype: Any = None) -> Value:
    return full(net, shape, 1)


@converter(aten.arange.default)
def arange_to(net: Network, end: Operand, *, dtype: Any = None) -> Value:
    return arange(net, 0, end)


@converter(aten.arange.start, aten.arange.start_step)
def arange(net: Network, start: Any, end: Any, *, step: Any = 1, dtype: Any = None) -> Value:
    dtype = net.result.dtype
    if is_static([start, end, step]):
        return net.constant(torch.arange(start, end, step, dtype=dtype, device="cpu"))
    if net.result_type(start, end, step).is_floating_point:
        length = net.unary("CEIL", net.divide(end - start, step)).to(torch.int64)
    else:
        length = end - start if step == 1 else -((start - end) // step)
    return (net.arange(length) * step + start).to(dtype)


@converter(aten.eye)
def eye(net: Network, rows: Size, *, m: Size | None = None, dtype: Any = None) -> Value:
    columns = net.arange(rows if m is None else m)
    return net.unsqueeze(net.arange(rows), 1).eq(columns).to(net.result.dtype)
