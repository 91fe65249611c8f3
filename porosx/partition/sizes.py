"""Sizes belong to no segment: each segment computes those it needs, from tensors that it can see."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing

aten = torch.ops.aten
_SIZE_OF_TENSOR = (aten.sym_size.int, aten.size.int, aten.sym_numel.default)

Dimension = tuple[fx.Node, int]


def symbolic_dimensions(node: fx.Node) -> dict[Any, int]:
    """The axis of each symbolic size of a tensor, by its expression."""
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor):
        return {}
    shape: Any = tensor.shape
    return {size.node.expr: axis for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)}


class SizeArithmetic:
    """The nodes of a graph that are arithmetic on sizes, and the tensors that they are read from."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._definitions: dict[Any, Dimension] = {}
        self._sources: dict[fx.Node, tuple[fx.Node, ...]] = {}
        for node in graph.graph.nodes:
            for expression, axis in symbolic_dimensions(node).items():
                self._definitions.setdefault(expression, (node, axis))
            if node.op != "call_function" or not ir.is_scalar(node) or aliasing.has_effect(node):
                continue
            if node.target in _SIZE_OF_TENSOR:
                self._sources[node] = tuple(dict.fromkeys(tensor for tensor, _ in self._dimensions(node)))
            elif all(used in self for used in node.all_input_nodes):
                sources = (source for used in node.all_input_nodes for source in self._sources[used])
                self._sources[node] = tuple(dict.fromkeys(sources))

    def __contains__(self, node: fx.Node) -> bool:
        return node in self._sources

    def sources(self, node: fx.Node) -> tuple[fx.Node, ...]:
        """For each size that goes into `node`, the first tensor in the graph that has it."""
        return self._sources[node]

    def _factors(self, node: fx.Node) -> list[Any]:
        tensor: Any = ir.value(node.args[0])
        return list(tensor.shape) if node.target is aten.sym_numel.default else [tensor.shape[node.args[1]]]

    def _dimensions(self, node: fx.Node) -> list[Dimension]:
        return [self._definitions[size.node.expr] for size in self._factors(node) if _varies(size)]

    def rebuild(
        self, node: fx.Node, into: fx.Graph, made: dict[fx.Node, Any], read: Callable[[Dimension], fx.Node]
    ) -> Any:
        """The size `node` in another graph. `read` gives one dimension there; `made` holds results."""
        pending = [node]
        while pending:
            current = pending[-1]
            if current in made:
                pending.pop()
            elif current.target in _SIZE_OF_TENSOR:
                made[current] = self._product(current, into, read)
            elif missing := [used for used in current.all_input_nodes if used not in made]:
                pending += missing
            else:
                made[current] = into.node_copy(current, made.__getitem__)
        return made[node]

    def _product(self, node: fx.Node, into: fx.Graph, read: Callable[[Dimension], fx.Node]) -> Any:
        product: Any = None
        for size in self._factors(node):
            factor = read(self._definitions[size.node.expr]) if _varies(size) else int(size)
            if product is None:
                product = factor
            elif isinstance(product, int) and isinstance(factor, int):
                product *= factor
            else:
                value = ir.value(product) * ir.value(factor)
                product = into.call_function(operator.mul, (product, factor))
                product.meta["val"] = value
        return 1 if product is None else product


def read_size(into: fx.Graph, tensor: fx.Node, axis: int) -> fx.Node:
    size = into.call_function(aten.sym_size.int, (tensor, axis))
    size.meta["val"] = tensor.meta["val"].shape[axis]
    return size


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number
