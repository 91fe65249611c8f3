"""Rewrites of views, splits and concatenations into the few forms that fusion matches."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.patterns import fake, is_dynamic, is_float
from porosx.engines.triton.symbolic import always, varies
from porosx.passes.editing import aten, names, replace, same_sizes, source

_SPLITS = names("split split_with_sizes chunk unbind")
_EXPANSIONS, _ARITHMETIC = names("expand expand_as"), names("add sub mul div")
_CONJUNCTIONS = names("__and__ bitwise_and logical_and")


def rewrite_views(graph: fx.GraphModule) -> None:
    for node in ir.calls(graph):  # Fused ops choose their layouts, and a segment mutates nothing.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.contiguous.default, aten.clone.default):
            replace(node, source(node))
        elif node.target is aten.type_as.default:
            node.target, node.args, node.kwargs = aten.to.dtype, (source(node), fake(node).dtype), {}
        elif ir.op_name(node) in _EXPANSIONS and _is_only_broadcast(node):
            replace(node, source(node))
        elif ir.op_name(node) in _CONJUNCTIONS and (other := _beside_truth(node)):
            node.target, node.args, node.kwargs = aten.expand.default, (other, list(fake(node).shape)), {}
        elif node.target is aten.expand_as.default and is_dynamic(node):
            node.target, node.args = aten.expand.default, (source(node), list(fake(node).shape))
        elif ir.op_name(node) in _SPLITS and all(map(ir.is_getitem, node.users)):
            _split_as_slices(graph, node)
        elif node.target is aten.cat.default and is_float(node):
            _join_slices(node)
            _rotation_as_roll(graph, node)


def _is_only_broadcast(node: fx.Node) -> bool:
    """Whether each reader is arithmetic whose other operand has the expanded shape already."""

    def has_shape(one: fx.Node) -> bool:
        whole = ir.op_name(one) not in _EXPANSIONS and isinstance(fake(one), torch.Tensor)
        return whole and same_sizes(fake(one).shape, fake(node).shape)

    users = (
        ir.op_name(one) in _ARITHMETIC and any(map(has_shape, one.all_input_nodes)) for one in node.users
    )
    return fake(source(node)).ndim > 0 and all(users)


def _beside_truth(node: fx.Node) -> fx.Node | None:
    """The mask in `mask & constant`, if the constant is true everywhere."""
    if len(node.all_input_nodes) == 2 and all(fake(one).dtype == torch.bool for one in node.all_input_nodes):
        for constant, other in (node.all_input_nodes, node.all_input_nodes[::-1]):
            if ir.is_constant(constant) and ir.attribute(constant).all():
                return other
    return None


def _split_as_slices(graph: fx.GraphModule, node: fx.Node) -> None:
    x, axis = source(node), ir.arguments(node)["dim"]
    parts = node.meta["val"]
    for user in list(node.users):
        index: Any = user.args[1]
        index %= len(parts)
        with graph.graph.inserting_before(user):
            if ir.op_name(node) == "aten::unbind":
                replace(user, ir.add_call(graph, aten.select.int, x, axis, index))
            else:
                ends = [0, *accumulate(part.shape[axis] for part in parts)][index : index + 2]
                replace(user, ir.add_call(graph, aten.slice.Tensor, x, axis, *ends))


def _slice_of(node: fx.Node, axis: int) -> tuple[fx.Node, int, int] | None:
    """The tensor that a node is a slice of along `axis`, with its start and end."""
    if node.target is not aten.slice.Tensor or len(node.all_input_nodes) != 1:
        return None
    x, along, start, end, step = ir.arguments(node).values()
    if step != 1 or (along - axis) % fake(x).ndim or varies(fake(x).shape[axis], start, end):
        return None
    return x, *slice(start, end).indices(fake(x).shape[axis])[:2]  # type: ignore[return-value]


def _join_slices(node: fx.Node) -> None:
    """Neighbouring slices that make up a tensor become that tensor, whose kernel can then write here."""
    parts, axis = ir.arguments(node).values()
    joined: list[fx.Node] = []
    whole, count, reached = None, 0, 0
    for part in (one for one in parts if not _adds_nothing(one, node)):
        joined.append(part)
        x, start, end = _slice_of(part, axis) or (None, 0, 0)
        count = count + 1 if count and x is whole and start == reached else int(x is not None and start == 0)
        whole, reached = x, end
        if x is not None and count and end == fake(x).shape[axis]:
            joined[-count:], count = [x], 0
    node.args, node.kwargs = (joined, axis), {}


def _adds_nothing(part: fx.Node, whole: fx.Node) -> bool:
    return fake(part).dtype == fake(whole).dtype and always(fake(part).numel() == 0)


def _rotation_as_roll(graph: fx.GraphModule, node: fx.Node) -> None:
    """RoPE's `cat([-x[..., n:], x[..., :n]])` is a roll and a sign, and so one gather with an epilogue."""
    parts, axis = ir.arguments(node).values()
    if len(parts) != 2 or parts[0].target is not aten.neg.default:
        return
    high, low = _slice_of(source(parts[0]), axis), _slice_of(parts[1], axis)
    length = fake(node).shape[axis]
    if high is None or low != (high[0], 0, high[1]) or high[2] != length:
        return
    signs = torch.ones(length, dtype=fake(node).dtype, device=fake(node).device)
    signs[: length - high[1]] = -1
    with graph.graph.inserting_before(node):
        rolled = ir.add_call(graph, aten.roll.default, high[0], [-high[1]], [axis])
        shaped = signs.view(-1, *[1] * ((-1 - axis) % fake(node).ndim))
        replace(node, ir.add_call(graph, aten.mul.Tensor, rolled, ir.add_constant(graph, shaped)))
