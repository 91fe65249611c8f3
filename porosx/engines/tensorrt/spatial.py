"""Helpers for convolution and pooling, whose layers need a batch, and two or three spatial dimensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.value import Value


def per_axis(setting: Any, rank: int) -> list[Any]:
    """A setting such as a stride, which may be given once for all spatial dimensions."""
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * rank if len(values) == 1 else values


def planar(setting: Sequence[int], neutral: int) -> list[int]:
    """A setting for the tensor that `as_images` hands over."""
    return [neutral, *setting] if len(setting) == 1 else list(setting)


def as_images(net: Network, x: Value, rank: int, function: Callable[[Value], Value]) -> Value:
    """`function` on `x` with a batch dimension, and with a height of 1 if it has only a width."""
    added = ([0] if x.ndim == rank + 1 else []) + ([2] if rank == 1 else [])
    return net.squeeze(function(net.unsqueeze(x, *added)), *added)


def per_channel(net: Network, vector: Value, ndim: int) -> Value:
    """A vector shaped to broadcast along dimension 1."""
    return net.reshape(vector, [1, -1] + [1] * (ndim - 2))
