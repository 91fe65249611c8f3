"""Make one draw of the CPU's random numbers that nothing uses, such as LayerDrop's in eval mode.

They stay because they advance the generator, and each would cost a call several microseconds.
"""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.manager import PassContext

aten = torch.ops.aten


def merge_draws(graph: fx.GraphModule, context: PassContext) -> None:
    runs: list[list[fx.Node]] = [[]]
    for node in ir.calls(graph):
        if _is_unused_draw(node):
            runs[-1].append(node)
        elif aliasing.is_random(node) or aliasing.is_unknown(node):
            runs.append([])
    for first, *others in (run for run in runs if len(run) > 1):
        first.args, first.meta["val"] = ([1 + len(others)],), first.meta["val"].new_empty(1 + len(others))
        for node in others:
            graph.graph.erase_node(node)


def _is_unused_draw(node: fx.Node) -> bool:
    if node.target is not aten.rand.default or node.users or node.all_input_nodes:
        return False
    drawn = node.meta["val"]
    return drawn.device.type == "cpu" and drawn.dtype == torch.float32 and drawn.numel() == 1
