"""Convolutions and linear layers with constant weights, which can absorb a scale and a shift."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from porosx import ir
from porosx.ir.tape import decide
from porosx.passes.editing import (
    CONVOLUTIONS,
    aten,
    compute_dtype,
    drop_constants,
    extremes,
    judge_peaks,
    set_arguments,
)
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory


@dataclass(frozen=True)
class Layer:
    node: fx.Node
    given: dict[str, Any]
    """The op's arguments by name."""

    @staticmethod
    def of(node: Any, memory: Memory) -> Layer | None:
        """The layer that a node is, if a pass may change its weights."""
        if not isinstance(node, fx.Node) or node.meta.get("keep"):
            return None
        if node.target is not aten.linear.default and ir.op_name(node) not in CONVOLUTIONS:
            return None
        given = ir.arguments(node)
        held = [given["weight"], *([] if given["bias"] is None else [given["bias"]])]
        if not all(ir.is_constant(one) and memory.is_plain(one) for one in held) or not memory.is_plain(node):
            return None
        layer = Layer(node, given)
        usable = layer.weight.is_floating_point() and layer.weight.layout == torch.strided
        usable = usable and layer.weight.ndim >= 2 and layer.weight.dtype == node.meta["val"].dtype
        return layer if usable and (layer.bias is None or layer.bias.shape == (layer.channels,)) else None

    @property
    def graph(self) -> fx.GraphModule:
        return cast(fx.GraphModule, self.node.graph.owning_module)

    @property
    def input(self) -> fx.Node:
        return self.given["input"]

    @property
    def weight(self) -> torch.Tensor:
        return ir.attribute(self.given["weight"])

    @property
    def bias(self) -> torch.Tensor | None:
        return None if self.given["bias"] is None else ir.attribute(self.given["bias"])

    @property
    def is_linear(self) -> bool:
        return self.node.target is aten.linear.default

    @property
    def is_transposed(self) -> bool:
        return bool(self.given.get("transposed")) or "transpose" in ir.op_name(self.node)

    @property
    def groups(self) -> int:
        return self.given.get("groups", 1)

    @property
    def axis(self) -> int:
        """The channel axis of the input and of the result, counted from the end."""
        return 1 - self.weight.ndim

    @property
    def channels(self) -> int:
        """How many the result has."""
        return self.weight.shape[1] * self.groups if self.is_transposed else self.weight.shape[0]

    @property
    def is_dense_convolution(self) -> bool:
        """Whether it is a forward convolution of a batch, with numeric padding, no groups and no dilation."""
        if self.is_linear or self.is_transposed or self.groups != 1 or isinstance(self.given["padding"], str):
            return False
        return set(self.per_axis("dilation")) == {1} and self.node.meta["val"].ndim == self.weight.ndim

    @property
    def kernel(self) -> list[int]:
        return list(self.weight.shape[2:])

    def per_axis(self, name: str) -> list[int]:
        """The stride, padding or dilation along each spatial axis."""
        given = self.given[name]
        given = [given] if isinstance(given, int) else list(given)
        return given * len(self.kernel) if len(given) == 1 else given

    def add_copy(self, weight: torch.Tensor, bias: torch.Tensor | None, **changes: Any) -> fx.Node:
        """The same op with other weights and arguments, at the graph's insertion point."""
        graph, op = self.graph, cast(ir.OpOverload, self.node.target)
        changes["weight"] = ir.add_constant(graph, weight)
        changes["bias"] = None if bias is None else ir.add_constant(graph, bias)
        return ir.add_call(graph, op, *(self.given | changes).values(), like=self.node)

    def absorb(self, scale: torch.Tensor, shift: torch.Tensor, context: PassContext) -> bool:
        """Make the layer compute `result * scale + shift`, for float64 vectors over its channels.

        Returns False, and changes nothing, if the new weights would not fit their type.
        """
        weight = self.weight
        factor = scale.to(torch.promote_types(weight.dtype, torch.float32))
        ones = [1] * (weight.ndim - 2)
        if self.is_transposed:  # its weight is [input channels, output channels of one group, ...]
            grouped = weight.unflatten(0, (self.groups, -1)) * factor.reshape(self.groups, 1, -1, *ones)
            weight = grouped.flatten(0, 1)
        else:
            weight = weight * factor.reshape(-1, 1, *ones)
        bias = shift if self.bias is None else self.bias * scale + shift
        (finite_factor, _), (finite_bias, shifts) = decide(
            _finite_and_nonzero, [extremes(factor), extremes(bias)]
        )
        if not (finite_factor and finite_bias and self.fits(weight, bias, context)):
            return False
        self.set(weight, bias if self.bias is not None or shifts else None)
        return True

    def fits(self, weight: torch.Tensor, bias: torch.Tensor, context: PassContext) -> bool:
        """Whether new weights neither overflow nor vanish in the type that the layer will run in."""
        rule = functools.partial(_overflows_and_vanishes, torch.finfo(compute_dtype(self.node, context)))
        (overflows, vanishes), (bias_overflows, _) = judge_peaks(rule, [weight, bias])
        return not (overflows or vanishes or bias_overflows)

    def set(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        """Give the layer new constants. The old ones, which others may share, are not written."""
        graph, dtype, old = self.graph, self.weight.dtype, self.node.all_input_nodes
        with graph.graph.inserting_before(self.node):
            new = [None if one is None else ir.add_constant(graph, one.to(dtype)) for one in (weight, bias)]
        set_arguments(self.node, weight=new[0], bias=new[1])
        drop_constants(graph, old)


def _finite_and_nonzero(low: float, high: float) -> tuple[bool, bool]:
    return math.isfinite(low) and math.isfinite(high), bool(low or high)


def _overflows_and_vanishes(limits: torch.finfo, peak: float) -> tuple[bool, bool]:
    return peak >= limits.max, 0 < peak < 16 * limits.tiny


def joined_bias(layers: list[Layer]) -> torch.Tensor | None:
    """The bias of one layer that computes the channels of several."""
    if all(layer.bias is None for layer in layers):
        return None
    return torch.cat([one.weight.new_zeros(one.channels) if one.bias is None else one.bias for one in layers])
