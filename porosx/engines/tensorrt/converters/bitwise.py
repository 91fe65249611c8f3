"""Bitwise operations. TensorRT has them for booleans alone, so on integers they are exact arithmetic."""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.layers import MAX_DIMS
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten


def has_no_axis_for_bits(node: fx.Node) -> str | None:
    result = ir.tensors(node)[0]
    if result.dtype != torch.bool and result.ndim == MAX_DIMS:
        return f"the bits of an integer take one more dimension, and TensorRT has at most {MAX_DIMS}"
    return None


def shifts_floats(node: fx.Node) -> str | None:
    return "it shifts floating-point numbers" if ir.tensors(node)[0].is_floating_point() else None


@converter(aten.bitwise_not)
def bitwise_not(net: Network, x: Value) -> Value:
    return ~x


@converter(aten.bitwise_and, aten.__and__, unless=has_no_axis_for_bits)
def bitwise_and(net: Network, x: Operand, other: Operand) -> Value:
    a, b = net.promote(x, other)
    if a.dtype == torch.bool:
        return a & b
    if isinstance(other, int) and 0 <= other < torch.iinfo(a.dtype).max and other & (other + 1) == 0:
        return a % (other + 1)
    weights = _powers_of_two(net, a.dtype)
    return net.reduce("SUM", net.where(_bits(net, a) & _bits(net, b), weights, 0), [-1])


@converter(aten.bitwise_or, aten.__or__, unless=has_no_axis_for_bits)
def bitwise_or(net: Network, x: Operand, other: Operand) -> Value:
    a, b = net.promote(x, other)
    return a | b if a.dtype == torch.bool else a - bitwise_and(net, x, other) + b


@converter(aten.bitwise_xor, aten.__xor__, unless=has_no_axis_for_bits)
def bitwise_xor(net: Network, x: Operand, other: Operand) -> Value:
    a, b = net.promote(x, other)
    if a.dtype == torch.bool:
        return a ^ b
    both = bitwise_and(net, x, other)
    return (a - both) + (b - both)


@converter(aten.bitwise_left_shift, aten.__lshift__, unless=shifts_floats)
def left_shift(net: Network, x: Operand, other: Operand) -> Value:
    a, places = net.promote(x, other)
    last = torch.iinfo(a.dtype).bits - 1
    factor = net.gather(_powers_of_two(net, a.dtype), 0, net.clamp(places, 0, last))
    return net.where((places < 0) | (places > last), 0, a * factor)


@converter(aten.bitwise_right_shift, aten.__rshift__, unless=shifts_floats)
def right_shift(net: Network, x: Operand, other: Operand) -> Value:
    a, places = net.promote(x, other)
    last = torch.iinfo(a.dtype).bits - 2
    divisor = net.gather(_powers_of_two(net, a.dtype), 0, net.clamp(places, 0, last))
    return net.where((places < 0) | (places > last), -(a < 0).to(a.dtype), a // divisor)


def _powers_of_two(net: Network, dtype: torch.dtype) -> Value:
    """The weight of each bit in two's complement, where the last is negative."""
    info = torch.iinfo(dtype)
    return net.constant([1 << bit for bit in range(info.bits - 1)] + [info.min], dtype)


def _bits(net: Network, x: Value) -> Value:
    """The bits of `x` along a new last dimension, lowest first."""
    x = net.unsqueeze(x, -1)
    negative = x < 0
    # The complement of a negative number is not negative, and dividing it by the last weight gives 0.
    shifted = net.elementwise("DIV", net.where(negative, ~x, x), _powers_of_two(net, x.dtype))
    return shifted.ne(net.elementwise("DIV", shifted, 2) * 2) ^ negative
