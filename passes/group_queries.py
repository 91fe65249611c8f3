"""Attention over repeated heads of a cache → attention of each group's queries over its one head.

Valid always, unless `is_causal` counts the queries. Repeating the heads would copy the cache at each step.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from porosx import ir
from porosx.ir import donation
from porosx.passes.editing import (
    PERMUTES,
    add_like,
    aten,
    permutation,
    same_sizes,
    set_arguments,
    sizes,
    source,
    static,
)
from porosx.passes.manager import PassContext
from porosx.passes.simplify_attention import before_repeating


def group_queries(graph: fx.GraphModule, context: PassContext) -> None:
    if not donation.write_backs(graph):
        return
    for node in ir.calls(graph):
        if node.meta.get("keep"):
            continue
        with graph.graph.inserting_before(node):
            if node.target is aten.scaled_dot_product_attention.default:
                grouped = _attention(graph, node, context.speed_passes)
            else:
                grouped = _product(graph, node) if node.target is aten.matmul.default else None
            if grouped is not None:
                shape = [*sizes(graph, source(node))[:3], sizes(graph, grouped)[3]]
                node.replace_all_uses_with(add_like(graph, node, aten.reshape.default, grouped, shape))
                graph.graph.erase_node(node)


def _attention(graph: fx.GraphModule, node: fx.Node, has_kernel: bool) -> fx.Node | None:
    given = ir.arguments(node)
    query, mask = given["query"], given["attn_mask"]
    key, value = (
        before_repeating(given[name]) or (given[name] if given["enable_gqa"] else None)
        for name in ("key", "value")
    )
    if key is None or value is None or given["is_causal"] or given["dropout_p"]:
        return None
    groups = _groups(query, key)
    if groups is None or groups != _groups(query, value):
        return None
    if has_kernel:  # A GPU's engine groups the heads itself, and needs no larger mask for it.
        set_arguments(node, key=key, value=value, enable_gqa=True)
        return None
    if mask is not None:
        _, heads, count, _ = sizes(graph, query)
        *outer, _, keys = [1] * (4 - ir.value(mask).ndim) + sizes(graph, mask)
        is_shared = outer[1] == 1
        shape = [outer[0], heads // groups if is_shared else heads, count, keys]
        mask = add_like(graph, node, aten.expand.default, mask, shape)
        mask = _grouped(graph, node, mask, 1 if is_shared else groups)
    query = _grouped(graph, node, query, groups)
    return add_like(graph, node, node.target, query, key, value, mask, scale=given["scale"])


def _product(graph: fx.GraphModule, node: fx.Node) -> fx.Node | None:
    """Of attention that is written by hand: the scores, or their sum over the values."""
    left, right = node.args[:2]
    assert isinstance(left, fx.Node) and isinstance(right, fx.Node)
    is_transposed = ir.op_name(right) in PERMUTES and permutation(right) == [0, 1, 3, 2]
    shared = before_repeating(source(right) if is_transposed else right)
    if shared is None or (groups := _groups(left, shared)) is None:
        return None
    shared = add_like(graph, node, aten.transpose.int, shared, 2, 3) if is_transposed else shared
    return add_like(graph, node, aten.matmul.default, _grouped(graph, node, left, groups), shared)


def _groups(query: fx.Node, shared: fx.Node) -> int | None:
    ours, theirs = ir.value(query).shape, ir.value(shared).shape
    if len(ours) != 4 or len(theirs) != 4 or not same_sizes(ours[:1], theirs[:1]):
        return None
    heads, groups = static(ours[1]), static(theirs[1])
    return groups if heads and groups and heads > groups and not heads % groups else None


def _grouped(graph: fx.GraphModule, node: fx.Node, tensor: fx.Node, groups: int) -> fx.Node:
    shape: list[Any] = sizes(graph, tensor)
    return add_like(graph, node, aten.reshape.default, tensor, [shape[0], groups, -1, shape[3]])
