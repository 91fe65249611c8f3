"""Casts and copies. A network's tensors are never written and have no strides, so a copy is its source."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    fakes,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Operand, Value

aten = torch.ops.aten


@converter(aten.to, aten._to_copy, aten.type_as)
def to(net: Network, x: Value, *target: Any) -> Value:
    return x.to(net.result.dtype)


@converter(
    aten.clone,
    aten.contiguous,
    aten.detach,
    aten.detach_copy,
    aten.alias,
    aten.alias_copy,
    aten.lift_fresh,
    aten.lift_fresh_copy,
    aten.resolve_conj,
    aten.resolve_neg,
    aten.conj,
    aten.conj_physical,
    aten.real,
)
def identity(net: Network, x: Value) -> Value:
    return x


@converter(aten.copy.default)
def copy(net: Network, destination: Value, source: Operand) -> Value:
    value = net.cast(source, destination.dtype)
    extra = range(value.ndim - destination.ndim)  # Assignment drops leading sizes of 1.
    return net.expand(net.squeeze(value, *extra), destination.shape)


def drops_at_random(node: fx.Node) -> str | None:
    _, probability, training = fakes(node).values()
    return "it is random in training mode" if training and probability != 0 else None


@converter(
    aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout, unless=drops_at_random
)
def dropout(net: Network, x: Value, probability: float, training: bool) -> Value:
    return x
