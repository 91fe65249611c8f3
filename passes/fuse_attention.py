"""Hand-written attention with constant biases → `scaled_dot_product_attention` with one mask.

Valid for static shapes, where only those biases, scales and reshapes of the leading axes lie between the
two products, and nothing else reads the scores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import aten, is_lowered_in_fp16, replace, source
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

_PRODUCTS = (aten.matmul.default, aten.bmm.default)


@dataclass
class _Scores:
    product: fx.Node
    scale: float = 1.0
    biases: list[torch.Tensor] = field(default_factory=list)
    """Each as [period, queries, keys]: it repeats along the flattened leading axes."""


def fuse_attention(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if node.target not in _PRODUCTS or not memory.is_free(node):
            continue
        softmax = source(node)
        if softmax.target is not aten.softmax.int or not _is_private(softmax, memory):
            continue
        _, axis, dtype = ir.arguments(softmax).values()
        rank = softmax.meta["val"].ndim
        if rank < 3 or axis % rank != rank - 1 or dtype is not None or len(node.all_input_nodes) != 2:
            continue
        scores = _trace(source(softmax), memory)
        if (
            scores
            and scores.biases
            and _is_batched(scores.product)
            and _is_batched(node)
            and is_lowered_in_fp16(node, context)
        ):
            with graph.graph.inserting_before(node):
                replace(node, _fused_attention(graph, scores, softmax, node))


def _is_private(node: fx.Node, memory: Memory) -> bool:
    return len(node.users) == 1 and memory.is_free(node) and ir.is_static(node.meta["val"])


def _is_batched(product: fx.Node) -> bool:
    """Whether a product is of two static stacks of matrices, with no broadcasting."""
    first, second = ir.value(product.args)
    return (
        ir.is_static(first)
        and ir.is_static(second)
        and first.ndim == second.ndim > 2
        and first.shape[:-2] == second.shape[:-2]
    )


def _trace(node: fx.Node, memory: Memory) -> _Scores | None:
    scores = _Scores(node)
    while _is_private(node, memory) and node.target not in _PRODUCTS and node.all_input_nodes:
        name, before, after = ir.op_name(node), source(node).meta["val"], node.meta["val"]
        if (
            not isinstance(before, torch.Tensor)
            or before.dtype != after.dtype
            or len(node.args) != 2
            or node.kwargs
        ):
            return None
        operand: Any = node.args[1]
        if before.shape[-2:] != after.shape[-2:] or before.numel() != after.numel():
            return None
        if name in ("aten::mul", "aten::div") and isinstance(operand, int | float) and operand > 0:
            scores.scale *= operand if name == "aten::mul" else 1 / operand
        elif name == "aten::add" and ir.is_constant(operand):
            scores.biases.append(_periodic(ir.attribute(operand), after) * scores.scale)
        elif name != "aten::reshape":
            return None
        node = scores.product = source(node)
    return scores if node.target in _PRODUCTS and _is_private(node, memory) else None


def _periodic(bias: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    while bias.ndim > 2 and bias.shape[0] == 1:
        bias = bias[0]
    shape = [int(size) for size in scores.shape[-max(bias.ndim, 2) :]]
    return bias.to(scores.device, scores.dtype).expand(shape).reshape(-1, *shape[-2:])


def _fused_attention(graph: fx.GraphModule, scores: _Scores, softmax: fx.Node, result: fx.Node) -> fx.Node:
    shape = [int(size) for size in result.meta["val"].shape]
    heads = math.lcm(*map(len, scores.biases))
    batch = math.prod(shape[:-2]) // heads

    def by_head(node: fx.Node) -> fx.Node:
        matrix = map(int, node.meta["val"].shape[-2:])
        return ir.add_call(graph, aten.reshape.default, node, [batch, heads, *matrix], like=scores.product)

    query, key = ir.arguments(scores.product).values()
    key = ir.add_call(graph, aten.transpose.int, key, -2, -1, like=scores.product)
    total = torch.stack([bias.repeat(heads // len(bias), 1, 1) for bias in scores.biases]).sum(0)
    mask = ir.add_constant(graph, total[None])
    operands = map(by_head, (query, key, result.all_input_nodes[1]))
    op = aten.scaled_dot_product_attention.default
    fused = ir.add_call(graph, op, *operands, mask, scale=scores.scale, like=softmax)
    return ir.add_call(graph, aten.reshape.default, fused, shape, like=result)
