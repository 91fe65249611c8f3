"""The convolutions and linear layers of a graph, in one form whatever op they are written with."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import fx

from porosx import ir
from porosx.ir import aliasing, quantization
from porosx.passes.editing import CONVOLUTIONS, aten, names
from porosx.passes.layers import Layer
from porosx.passes.memory import Memory

CLAMPS = names("relu relu6 hardtanh")
"""The activations that rounding to a range absorbs."""
_MATRIX_OPERANDS: dict[Any, tuple[str, str, str | None]] = {
    aten.linear.default: ("input", "weight", "bias"),
    aten.addmm.default: ("mat1", "mat2", "self"),
    aten.mm.default: ("self", "mat2", None),
    aten.matmul.default: ("self", "other", None),
}
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Quantizable:
    """One use of a layer."""

    node: fx.Node
    operands: tuple[str, str, str | None]
    """The names, in the op's schema, of the input, the weight and the bias."""
    obstacle: str | None = None
    """Why it cannot be quantised. If set, only `name`, `key` and `node` are of use."""

    @property
    def is_convolution(self) -> bool:
        return self.node.target is quantization.CONV or ir.op_name(self.node) in CONVOLUTIONS

    @property
    def name(self) -> str:
        origin = ir.origin(self.node)
        return (origin and (origin.module or origin.op)) or ir.op_name(self.node)

    @property
    def key(self) -> str:
        """The same for every use of the layer, in any graph of the model. Copies of the node keep it."""
        if "layer" not in self.node.meta:
            digest = xxhash.xxh3_64(repr(self.obstacle or self.window).encode())
            for held in filter(_is_dense, map(self._operand, (1, 2))):
                digest.update(repr((self.operands[1], held.meta["val"].shape)).encode())
                digest.update(aliasing.as_bytes(ir.attribute(held).cpu()).numpy().data)
            self.node.meta["layer"] = f"{self.name} {digest.hexdigest()}"
        return self.node.meta["layer"]

    @property
    def input(self) -> fx.Node:
        return self._operand(0)

    @property
    def weight(self) -> torch.Tensor:
        """In float32, with the output channels first."""
        weight = ir.attribute(self._operand(1)).float()
        return weight if self.operands[1] == "weight" else weight.T

    @property
    def bias(self) -> torch.Tensor | None:
        return None if self._operand(2) is None else ir.attribute(self._operand(2)).float()

    @property
    def window(self) -> tuple[Any, ...]:
        """A convolution's stride, padding, dilation and groups; nothing for a linear layer."""
        if not self.is_convolution:
            return ()
        layer = Layer(self.node, ir.arguments(self.node))
        dilation, named = layer.per_axis("dilation"), layer.given["padding"]
        same = [
            gap * (size - 1) // 2 * (named == "same")
            for gap, size in zip(dilation, layer.kernel, strict=True)
        ]
        padding = same if isinstance(named, str) else layer.per_axis("padding")
        return layer.per_axis("stride"), padding, dilation, layer.groups

    def input_among(self, args: Any, kwargs: Any) -> torch.Tensor:
        """The input, from the real arguments of a call."""
        position = list(ir.arguments(self.node)).index(self.operands[0])
        return args[position] if position < len(args) else kwargs[self.operands[0]]

    def _operand(self, index: int) -> Any:
        return ir.arguments(self.node).get(self.operands[index] or "")


def find_layers(graph: fx.GraphModule) -> list[Quantizable]:
    """In execution order. A matrix product counts if its second operand is a constant matrix."""
    memory, found = Memory(graph), []
    for node in ir.calls(graph):
        if node.target in (quantization.LINEAR, quantization.CONV):
            found.append(Quantizable(node, ("input", "weight", "bias"), "the model has it quantised"))
        elif ir.op_name(node) in CONVOLUTIONS or node.target in _MATRIX_OPERANDS:
            layer = Quantizable(node, _MATRIX_OPERANDS.get(node.target, ("input", "weight", "bias")))
            weight = layer._operand(1)
            if layer.operands[1] == "weight" or (ir.is_constant(weight) and weight.meta["val"].ndim == 2):
                layer.obstacle = _obstacle(layer, memory)
                found.append(layer)
    return found


def distinct_names(layers: list[Quantizable]) -> dict[str, str]:
    """A name for each key. A module with several layers of its own has `name`, `name#2` and so on."""
    seen: Counter[str] = Counter()
    found = {}
    for layer in layers:
        if layer.key not in found:
            seen[layer.name] += 1
            found[layer.key] = layer.name + (f"#{seen[layer.name]}" if seen[layer.name] > 1 else "")
    return found


def after_clamp(node: fx.Node) -> fx.Node:
    """The ReLU or the like that alone reads a value, or else the value."""
    user = next(iter(node.users), node)
    return (
        user if len(node.users) == 1 and ir.op_name(user) in CLAMPS and not aliasing.written(user) else node
    )


def _is_dense(node: Any) -> bool:
    return ir.is_constant(node) and node.meta["val"].layout == torch.strided


def _obstacle(layer: Quantizable, memory: Memory) -> str | None:
    node, given = layer.node, ir.arguments(layer.node)
    held = [one for one in map(layer._operand, (1, 2)) if one is not None]
    if keep := node.meta.get("keep"):
        return f"it stays in PyTorch: {keep}"
    if not all(_is_dense(one) and memory.is_plain(one) for one in held):
        return "its weights are not constant"
    if not memory.is_plain(node) or not memory.is_plain(after_clamp(node)):
        return "its result is written in place, or read by its strides"
    if node.meta["val"].dtype not in _FLOATS:
        return "it computes in neither float32 nor 16-bit floats"
    weight, bias = layer.weight, layer.bias
    if not weight.numel() or not all(bool(one.isfinite().all()) for one in (weight, bias) if one is not None):
        return "its weights are empty or not finite"
    if layer.is_convolution:
        convolution = Layer(node, given)
        spans = zip(convolution.per_axis("dilation"), convolution.kernel, strict=True)
        if convolution.is_transposed or node.meta["val"].ndim != weight.ndim:
            return "there is no 8-bit form of a transposed convolution, or of one without a batch"
        if given["padding"] == "same" and any(gap * (size - 1) % 2 for gap, size in spans):
            return "there is no 8-bit form of uneven padding"
        if any(isinstance(one, fx.Node) for numbers in layer.window[:3] for one in numbers):
            return "its window depends on a dynamic size"
    plain = weight.ndim >= 2 and given.get("alpha", 1) == given.get("beta", 1) == 1
    return None if plain and (bias is None or bias.shape == weight.shape[:1]) else "it is no plain layer"
