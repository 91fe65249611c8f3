"""Layers that read the same tensor in the same way, such as Q, K and V → one layer, and slices of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import aten, replace
from porosx.passes.layers import Layer, joined_bias
from porosx.passes.memory import Memory
from porosx.pipeline import PassContext


def merge_siblings(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    families: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in ir.calls(graph):
        layer = Layer.of(node, memory)
        if layer is None or not memory.is_pure(node) or memory.is_returned(node):
            continue
        if not memory.reaches_unknown_op(node) and (layer.is_linear or layer.is_dense_convolution):
            settings = repr(list(layer.given.values())[3:])
            families[node.target, layer.input, layer.weight.shape[1:], settings].append(node)
    for family in families.values():
        if len(family) > 1:
            _merge(graph, [Layer(node, ir.arguments(node)) for node in family])


def _merge(graph: fx.GraphModule, layers: list[Layer]) -> None:
    with graph.graph.inserting_before(layers[0].node):
        merged = layers[0].add_copy(torch.cat([layer.weight for layer in layers]), joined_bias(layers))
    start = 0
    for layer in layers:
        with graph.graph.inserting_before(layer.node):
            window = layer.axis, start, start + layer.channels
            replace(layer.node, ir.add_call(graph, aten.slice.Tensor, merged, *window, like=layer.node))
        start += layer.channels
