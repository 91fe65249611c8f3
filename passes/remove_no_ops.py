"""Remove ops that hand on their argument unchanged, and turn `view` into `reshape`, which takes any strides.

Valid where no write, custom op or caller can tell a copy from the original.
"""

from __future__ import annotations

import sys

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.editing import (
    PERMUTES,
    RESHAPES,
    aten,
    names,
    permutation,
    replace,
    same_layout,
    same_sizes,
    source,
)
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

STRIDE_FREE = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_IDENTITIES = names("alias detach lift_fresh positive") | aliasing.DROPOUTS
_COPIES = names("clone contiguous to _to_copy type_as lift_fresh_copy detach_copy alias_copy")
_NO_OPS_AT_SAME_SHAPE = RESHAPES | names("expand expand_as broadcast_to repeat tile")


def remove_no_ops(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if node.target is aten._assert_tensor_metadata.default:
            # It restates the type that the graph was traced with, which the guards of a call ensure.
            graph.graph.erase_node(node)
        elif memory.is_free(node) and _is_no_op(node, memory) and memory.merge(node, into=source(node)):
            replace(node, source(node))
        elif node.target in STRIDE_FREE and memory.is_plain(node):
            node.target = STRIDE_FREE[node.target]
            node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}


def _is_no_op(node: fx.Node, memory: Memory) -> bool:
    if not aliasing.is_aten(node) or not node.all_input_nodes:
        return False
    name, before, after = ir.op_name(node), source(node).meta["val"], node.meta["val"]
    if not isinstance(before, torch.Tensor) or not isinstance(after, torch.Tensor):
        return False
    if name in _IDENTITIES:
        return True
    if name in _COPIES:
        return same_layout(before, after) and not memory.reaches_unknown_op(node)
    if name in _NO_OPS_AT_SAME_SHAPE:
        return same_sizes(before.shape, after.shape)
    if name in PERMUTES:
        return permutation(node) == list(range(after.ndim))
    if node.target is aten.slice.Tensor:
        given = ir.arguments(node)
        whole = given["start"] in (None, 0) and given["end"] in (None, sys.maxsize) and given["step"] == 1
        return whole or same_sizes(before.shape, after.shape)
    if name in ("aten::pad", "aten::constant_pad_nd"):
        return all(amount == 0 for amount in ir.arguments(node)["pad"])
    return False
