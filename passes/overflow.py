"""How large the float32 values of a graph get on real inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.tape import decide
from porosx.passes.editing import PERMUTES, RESHAPES, aten, extremes, magnitude, source
from porosx.passes.manager import plain_arithmetic
from porosx.passes.precision_rules import ATTENTION
from porosx.process import preserved_generators
from porosx.utils.compat import tree_leaves

_REARRANGEMENTS = RESHAPES | PERMUTES
_Ends = list[tuple[fx.Node, Sequence[torch.Tensor]]]


def exceeding(
    graph: fx.GraphModule, samples: Sequence[Sequence[torch.Tensor]], limit: float
) -> dict[fx.Node, bool]:
    """Whether each input and op has a finite magnitude above `limit`. Samples, state and RNG stay intact."""
    exceeds: dict[fx.Node, bool] = {}
    draws = any(aliasing.is_random(node) or aliasing.is_unknown(node) for node in ir.calls(graph))
    views = _whole_views(graph)
    for sample in samples:
        with preserved_generators() if draws else contextlib.nullcontext(), plain_arithmetic():
            found = _run(graph, sample, views)
            verdicts = decide(functools.partial(_is_beyond, limit), [ends for _, ends in found])
        for (node, _), verdict in zip(found, verdicts, strict=True):
            exceeds[node] = exceeds.get(node, False) or verdict
    for view, base in views.items():
        if base in exceeds:
            exceeds[view] = exceeds[base]
    return exceeds


def _is_beyond(limit: float, *ends: float) -> bool:
    return any(abs(end) > limit for end in ends)


def _whole_views(graph: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """The ops that have just the values of another, and so need no measuring."""
    if any(aliasing.written(node) or aliasing.is_unknown(node) for node in ir.calls(graph)):
        return {}
    moves = (node for node in ir.calls(graph) if ir.op_name(node) in _REARRANGEMENTS)
    plain = (node for node in moves if node.target is not aten.view.dtype and source(node).op != "get_attr")
    return {node: source(node) for node in plain if ir.op_name(source(node)) != ATTENTION}


def _run(graph: fx.GraphModule, sample: Sequence[torch.Tensor], skipped: Container[fx.Node]) -> _Ends:
    found: _Ends = []
    state = [node for node in graph.graph.find_nodes(op="get_attr") if not ir.is_constant(node)]
    copies = {id(ir.attribute(node)): ir.attribute(node).clone() for node in state}

    def record(node: fx.Node, result: Any) -> None:
        for leaf in tree_leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and leaf.dtype == torch.float32
                and leaf.layout == torch.strided
            ):
                found.append((node, extremes(leaf.nan_to_num(0.0, 0.0, 0.0))))

    def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.meta["val"] is None and not aliasing.written(node):
            return None  # it only prints or asserts
        if copies:
            args, kwargs = fx.node.map_aggregate((args, kwargs), lambda one: copies.get(id(one), one))
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        if node not in skipped:
            record(node, result)
        if ir.op_name(node) == ATTENTION and result.dtype == torch.float32:
            # No score exceeds this. A sixteenth of it, since queries and keys are seldom aligned.
            query, key = (magnitude(one.norm(dim=-1)) for one in args[:2])
            found.append((node, [query * key / 16]))
        return result

    for node, tensor in (
        *zip(ir.placeholders(graph), sample, strict=True),
        *((n, ir.attribute(n)) for n in state),
    ):
        record(node, tensor)
    ir.execute(
        graph, [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in sample], step
    )
    return found
