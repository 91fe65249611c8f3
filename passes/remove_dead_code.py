"""Remove ops and constants whose results nothing uses, unless they have an effect."""

from __future__ import annotations

from torch import fx

from porosx.ir import aliasing
from porosx.passes.manager import PassContext


def remove_dead_code(graph: fx.GraphModule, context: PassContext) -> None:
    for node in reversed(graph.graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not aliasing.has_effect(node):
            graph.graph.erase_node(node)
