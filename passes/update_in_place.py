"""`x[..., index] = values`, written back to an input or to state → the `index_copy` that engines do in place.

Valid where nothing else reads the old `x`. The `copy_` that writes back stays, for an engine that returns a
new tensor. It does nothing once the engine has written to `x` itself, so the report leaves it out.
"""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir
from porosx.ir import donation
from porosx.passes.editing import add_like, aten, sizes
from porosx.passes.manager import PassContext


def update_in_place(graph: fx.GraphModule, context: PassContext) -> None:
    for write, update in donation.write_backs(graph):
        if update.target is aten.index_put.default and not update.meta.get("keep"):
            update = _as_index_copy(graph, update)
        if donation.is_update_of(update, write.args[0]):
            write.meta.pop("origin", None)


def _as_index_copy(graph: fx.GraphModule, node: fx.Node) -> fx.Node:
    x, indices, values, accumulate = ir.arguments(node).values()
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    (axis, index), whole, part = given[0], ir.value(x), ir.value(values)
    is_plain = len(given) == 1 and not accumulate and part.ndim <= whole.ndim and part.dtype == whole.dtype
    if not is_plain or ir.value(index).ndim != 1 or ir.value(index).dtype not in (torch.int32, torch.int64):
        return node
    with graph.graph.inserting_before(node):
        shape = sizes(graph, x)
        index = add_like(graph, node, aten.to.dtype, index, torch.int64)
        from_end = add_like(graph, node, aten.add.Tensor, index, shape[axis])
        is_negative = add_like(graph, node, aten.lt.Scalar, index, 0)
        index = add_like(graph, node, aten.where.self, is_negative, from_end, index)
        shape[axis] = sizes(graph, index)[0]
        values = add_like(graph, node, aten.expand.default, values, shape)
        update = add_like(graph, node, aten.index_copy.default, x, axis, index, values)
    node.replace_all_uses_with(update)
    graph.graph.erase_node(node)
    return update
