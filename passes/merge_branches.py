"""Convolutions of one tensor whose results are concatenated → one convolution with the largest kernel.

Valid where their windows have the same centres, and the same activation, or none, follows each.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import fx

from porosx import ir
from porosx.passes.editing import ACTIVATIONS, aten, is_lowered_in_fp16, repeat_on, replace, source
from porosx.passes.layers import Layer, joined_bias
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

MAX_EXTRA_WORK = 2
"""How many times the arithmetic may grow as small kernels are padded with zeros."""
MAX_CHANNELS = 64
"""On so few input channels, launches and the concatenation cost more than that arithmetic."""


def merge_branches(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if node.target is not aten.cat.default or not memory.is_free(node):
            continue
        parts, axis = ir.arguments(node).values()
        if len(parts) < 2 or axis % node.meta["val"].ndim != 1:
            continue
        activation = parts[0] if ir.op_name(parts[0]) in ACTIVATIONS else None
        if activation is not None:
            if not all(_is_same_call(part, activation) and memory.is_free(part) for part in parts):
                continue
            parts = [source(part) for part in parts]
        layers = [layer for part in parts if (layer := Layer.of(part, memory)) and memory.is_pure(part)]
        if len(layers) == len(parts) and _are_mergeable(layers) and is_lowered_in_fp16(parts[0], context):
            with graph.graph.inserting_before(node):
                result = _merged(layers)
                if activation is not None:
                    result = repeat_on(graph, activation, result)
            replace(node, result)


def _is_same_call(node: fx.Node, other: fx.Node) -> bool:
    same = (node.target, node.args[1:], node.kwargs) == (other.target, other.args[1:], other.kwargs)
    return same and len(node.users) == 1


def _are_mergeable(layers: list[Layer]) -> bool:
    if not all(layer.is_dense_convolution and len(layer.node.users) == 1 for layer in layers):
        return False
    windows = {
        (
            one.input,
            *one.per_axis("stride"),
            *(k - 2 * p for k, p in zip(one.kernel, one.per_axis("padding"), strict=True)),
        )
        for one in layers
    }
    work = sum(layer.channels * math.prod(layer.kernel) for layer in layers)
    merged = sum(layer.channels for layer in layers) * math.prod(_largest(layers, "kernel"))
    return len(windows) == 1 and layers[0].weight.shape[1] <= MAX_CHANNELS and merged <= MAX_EXTRA_WORK * work


def _largest(layers: list[Layer], name: str) -> list[int]:
    each = (layer.kernel if name == "kernel" else layer.per_axis(name) for layer in layers)
    return [max(sizes) for sizes in zip(*each, strict=True)]


def _merged(layers: list[Layer]) -> fx.Node:
    padding, weights = _largest(layers, "padding"), []
    for layer in layers:
        margins = [most - own for most, own in zip(padding, layer.per_axis("padding"), strict=True)]
        weights.append(F.pad(layer.weight, [margin for margin in reversed(margins) for _ in range(2)]))
    return layers[0].add_copy(torch.cat(weights), joined_bias(layers), padding=padding)
