"""Call ATen's ops through torch's Python bindings, which take half the host time that `torch.ops` does."""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir

aten = torch.ops.aten
_METHODS = {
    *(aten.select.int, aten.transpose.int, aten.squeeze.dim, aten.unsqueeze.default, aten.permute.default),
    *(aten.reshape.default, aten.expand.default, aten.contiguous.default, aten.flatten.using_ints),
}


def use_bindings(graph: fx.Graph) -> fx.Graph:
    """Rewrites in place the ops that launch nothing on a GPU. The graph is then good only for running."""
    for node in graph.nodes:
        if node.target in _METHODS and node.args:
            node.op, node.target = "call_method", ir.op_name(node).removeprefix("aten::")
        elif node.target is aten.rand.default and node.kwargs.get("device") == torch.device("cpu"):
            node.target = torch.rand
    return graph
