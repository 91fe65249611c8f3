"""A float32 matrix product whose sums have one term → a broadcast multiplication.

It is how rotary angles are often written, and TF32 would leave a position above 2048 off by a radian.
"""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import add_like, aten, names, replace, same_layout, static
from porosx.passes.manager import PassContext

_PRODUCTS = names("matmul linalg_matmul mm bmm")


def outer_products(graph: fx.GraphModule, context: PassContext) -> None:
    for node in filter(is_outer_product, ir.calls(graph)):
        if node.meta.get("keep"):
            continue
        with graph.graph.inserting_before(node):
            product = add_like(graph, node, aten.mul.Tensor, *node.args)
            if not same_layout(product.meta["val"], node.meta["val"]):
                product = add_like(graph, node, aten.contiguous.default, product)
        replace(node, product)


def is_outer_product(node: fx.Node) -> bool:
    """Whether an op multiplies float32 columns by rows."""
    if ir.op_name(node) not in _PRODUCTS or node.kwargs or len(node.args) != 2:
        return False
    left, right = ir.value(node.args)
    return left.dtype == torch.float32 and min(left.ndim, right.ndim) > 1 and static(left.shape[-1]) == 1
