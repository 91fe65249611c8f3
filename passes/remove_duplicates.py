"""Compute each expression once. Valid for pure ops whose arguments and results nothing writes to."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import fx

from porosx import ir
from porosx.passes.editing import new_symbols, replace
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory


def remove_duplicates(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    seen: dict[Hashable, fx.Node] = {}
    for node in graph.graph.nodes:
        if ir.is_constant(node) and memory.is_plain(node):
            key: Hashable = id(ir.attribute(node))
        # Later shapes refer by name to the symbol of a data-dependent size, so its op has to stay.
        elif memory.is_pure(node) and not new_symbols(node):
            key = (node.target, _key(node.args), _key(sorted(node.kwargs.items())), node.meta.get("keep"))
        else:
            continue
        first = seen.setdefault(key, node)
        if first is node:
            continue
        # A reshape that copies is in its argument's alias group, and yet two of them are two tensors.
        if memory.is_returned(node) and memory.is_returned(first) and not ir.is_scalar(node):
            continue
        if memory.merge(node, into=first):
            replace(node, first)


def _key(argument: Any) -> Hashable:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    # By `repr`, since 1 == 1.0 == True and 0.0 == -0.0.
    return argument if isinstance(argument, fx.Node) else repr(argument)
