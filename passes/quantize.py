"""Convolutions and linear layers → the ops of `porosx.ir.quantization`, each by its `Recipe`.

It changes results, so it is no part of the pipeline: `lowering/quantization/` chooses the recipes, and holds
the outcome to a budget. Where kernels are chained, a convolution's result stays in 8 bits through ReLU, max
pooling, additions and concatenations, up to the next convolution.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR, Kernels, Rounding
from porosx.passes.aligned_channels import aligned
from porosx.passes.editing import (
    RESHAPES,
    aten,
    drop_constants,
    names,
    replace,
    same_sizes,
    set_arguments,
    source,
)
from porosx.passes.memory import Memory
from porosx.passes.quantizable import Quantizable, after_clamp, find_layers

POOLS = names("max_pool1d max_pool2d max_pool3d")
_JOINS = names("add cat concat concatenate")


@dataclass(frozen=True, eq=False)
class Recipe:
    """One layer in 8 bits."""

    weight: Tensor
    weight_scale: Tensor
    bias: Tensor | None
    input: Rounding
    smoothing: Tensor | None = None
    """What each input channel of a linear layer is multiplied by first. `weight` makes up for it."""
    output: Rounding | None = None
    """For a convolution whose result stays in 8 bits."""

    def bias_for(self, rounding: Rounding) -> Tensor | None:
        """Integer kernels with a static scale add the bias to their sums, in whole steps."""
        if self.bias is None or (rounding.format, rounding.scaling) != ("int8", "static"):
            return self.bias
        step = self.weight_scale.flatten() * rounding.scale
        return (self.bias / step).round() * step

    def run(self, layer: Quantizable, x: Tensor) -> Tensor:
        """What the layer gives with this recipe, and all others as they were."""
        x = x if self.smoothing is None else x * self.smoothing
        op = CONV if layer.is_convolution else LINEAR
        result = op(x, self.weight, self.weight_scale, self.bias_for(self.input), *self.input, *layer.window)
        return result if self.output is None else FAKE_QUANTIZE(result, *self.output)


def quantize(graph: fx.GraphModule, recipes: Mapping[str, Recipe], kernels: Kernels) -> None:
    """`recipes` go by the layers' keys."""
    layers = {layer.node: layer for layer in find_layers(graph)}
    chosen = {
        node: recipes[one.key] for node, one in layers.items() if not one.obstacle and one.key in recipes
    }
    memory, writer = Memory(graph), LayerWriter(graph)
    narrow: dict[fx.Node, Rounding] = {}
    due: dict[fx.Node, Rounding] = {}
    copies: dict[fx.Node, fx.Node] = {}
    """The values that come in floats, rounded once for all that read them in 8 bits."""
    summed: set[fx.Node] = set()
    """The convolutions whose kernel adds an 8-bit value to their sums, which so need no rounding."""

    def takes_the_sum(node: fx.Node) -> bool:
        user = next(iter(node.users), node)
        if len(node.users) != 1 or user.target is not aten.add.Tensor or len(user.all_input_nodes) != 2:
            return False
        (other,) = set(user.all_input_nodes) - {node}
        later = other in chosen and chosen[other].output  # One that is written already is another node.
        return bool(other in narrow or other in copies or later)

    def round_(node: fx.Node, rounding: Rounding) -> fx.Node:
        with graph.graph.inserting_after(node):
            rounded = ir.add_call(graph, FAKE_QUANTIZE, node, *rounding, like=node)
        narrow[rounded] = rounding
        return rounded

    for node in list(ir.calls(graph)):
        name = ir.op_name(node)
        if recipe := chosen.get(node):
            x = layers[node].input
            if recipe.output and x not in narrow and len(x.users) > 1 and memory.is_plain(x):
                copies[x] = copies.get(x) or round_(x, recipe.input)
                node.replace_input_with(x, copies[x])
            held = narrow.get(layers[node].input) if layers[node].is_convolution else None
            node = writer.write(layers[node], recipe, held or recipe.input, 1 if held else kernels.channels)
            if recipe.output and kernels.fused and takes_the_sum(node):
                summed.add(node)
            elif recipe.output:
                due[after_clamp(node)] = recipe.output
        elif name in POOLS and source(node) in narrow:
            due[node] = narrow[source(node)]
        elif name in _JOINS and all(
            one in narrow or one in copies or one in summed for one in node.all_input_nodes
        ):
            readers = [chosen.get(user) for user in after_clamp(node).users if user in layers]
            if readers and readers[0] and all(one and one.output for one in readers):
                due[after_clamp(node)] = readers[0].input
                for used in filter(copies.__contains__, node.all_input_nodes):
                    node.replace_input_with(used, copies[used])
        if node in due and memory.is_plain(node):
            users, rounded = list(node.users), round_(node, due[node])
            for user in users:
                user.replace_input_with(node, rounded)
    for product in writer.smoothed.values():
        _fold_into_norm(graph, product)


class LayerWriter:
    """Replaces layers. Uses of one layer share its constants, and readers of one value its smoothing."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph, self._memory = graph, Memory(graph)
        self._constants: dict[Tensor, fx.Node] = {}
        self.smoothed: dict[tuple[fx.Node, Tensor], fx.Node] = {}

    def write(self, layer: Quantizable, recipe: Recipe, rounding: Rounding, channels: int = 1) -> fx.Node:
        """See `Kernels.channels`."""
        graph, old, x = self._graph, layer.node.all_input_nodes, layer.input
        with graph.graph.inserting_before(layer.node):
            weight, window = recipe.weight, layer.window
            if window and weight.shape[1] % channels:
                x, weight, window = aligned(graph, layer, weight, channels)
            if recipe.smoothing is not None:
                # Memory that is written may hold other values by the time of the next reader.
                key = (x if self._memory.is_plain(x) else layer.node, recipe.smoothing)
                if key not in self.smoothed:
                    factor = ir.add_constant(graph, recipe.smoothing.to(x.meta["val"].dtype))
                    self.smoothed[key] = ir.add_call(graph, aten.mul.Tensor, x, factor, like=layer.node)
                x = self.smoothed[key]
            held = map(self._constant, (weight, recipe.weight_scale, recipe.bias_for(rounding)))
            op = CONV if layer.is_convolution else LINEAR
            new = ir.add_call(graph, op, x, *held, *rounding, *window, like=layer.node)
        new.meta["val"] = layer.node.meta["val"]  # Its sizes may be the same in another formula.
        replace(layer.node, new)
        drop_constants(graph, old)
        return new

    def _constant(self, tensor: Tensor | None) -> fx.Node | None:
        if tensor is not None and tensor not in self._constants:
            self._constants[tensor] = ir.add_constant(self._graph, tensor)
        return None if tensor is None else self._constants[tensor]


def _fold_into_norm(graph: fx.GraphModule, product: fx.Node) -> None:
    """Smoothing is free where a layer norm that nothing else reads can take it into its weights."""
    norm, factor = product.all_input_nodes

    def has_one_reader(node: fx.Node) -> bool:
        return sum(not ir.is_scalar(user) for user in node.users) == 1

    while ir.op_name(norm) in RESHAPES and has_one_reader(norm):
        norm = source(norm)
    if norm.target is not aten.layer_norm.default or not has_one_reader(norm) or norm.meta.get("keep"):
        return
    held = {name: one for name, one in ir.arguments(norm).items() if name in ("weight", "bias") and one}
    fitting = (
        ir.is_constant(one) and same_sizes(*(n.meta["val"].shape for n in (one, factor)))
        for one in held.values()
    )
    if "weight" not in held or not all(fitting) or norm.meta["val"].dtype != torch.float32:
        return
    with graph.graph.inserting_before(norm):
        scaled = {name: ir.attribute(one) * ir.attribute(factor) for name, one in held.items()}
        set_arguments(norm, **{name: ir.add_constant(graph, one) for name, one in scaled.items()})
    replace(product, source(product))
    drop_constants(graph, {*held.values(), factor})
