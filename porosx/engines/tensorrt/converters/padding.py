"""Padding, in every mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Size, Value

aten = torch.ops.aten


def _widths(padding: Sequence[Size]) -> list[tuple[Size, Size]]:
    """PyTorch lists the last dimension first."""
    return list(zip(padding[::2], padding[1::2], strict=True))[::-1]


@converter(aten.constant_pad_nd)
def constant_pad(net: Network, x: Value, padding: list[Size], value: Operand) -> Value:
    widths: list[Any] = _widths(padding)
    result = net.pad(x, widths, fill=value)
    if result is not x and value == 0 and all(isinstance(width, int) and width >= 0 for width in padding):
        result.unpadded = x, widths
    return result


@converter(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(net: Network, x: Value, padding: list[Size]) -> Value:
    return net.pad(x, _widths(padding), "REFLECT")


@converter(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(net: Network, x: Value, padding: list[Size]) -> Value:
    return net.pad(x, _widths(padding), "CLAMP")


@converter(aten._pad_circular)
def circular_pad(net: Network, x: Value, padding: list[Size]) -> Value:
    # What wraps around is the input after negative widths have cropped it.
    cropped = net.pad(x, _widths([net.minimum(width, 0) for width in padding]), "STRICT_BOUNDS")
    return net.pad(cropped, _widths([net.maximum(width, 0) for width in padding]), "WRAP")


@converter(aten.pad)
def pad(net: Network, x: Value, padding: list[Size], mode: str, value: Operand | None) -> Value:
    if mode == "constant":
        return constant_pad(net, x, padding, 0 if value is None else value)
    return {"reflect": reflection_pad, "replicate": replication_pad, "circular": circular_pad}[mode](
        net, x, padding
    )
