"""`view_as_real(view_as_complex(x) * c)` → real arithmetic, since no engine has complex numbers.

It is how rotary position embeddings are often written. Valid where nothing writes to the operands.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.editing import aten, replace, source
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory


def complex_as_real(graph: fx.GraphModule, context: PassContext) -> None:
    views = graph.graph.find_nodes(op="call_function", target=aten.view_as_real.default)
    if not views:
        return
    memory, groups = Memory(graph), aliasing.alias_groups(graph)
    written = {groups.get(one) for node in ir.calls(graph) for one in aliasing.written(node)}
    for view in views:
        product = source(view)
        if not _is_complex_product(product) or not memory.is_plain(product):
            continue
        involved = (view, product, *product.all_input_nodes)
        if not any(node.meta.get("keep") or groups.get(node) in written for node in involved):
            with graph.graph.inserting_before(view):
                replace(view, _multiply(graph, product))


def _is_complex_product(node: fx.Node) -> bool:
    if node.target is not aten.mul.Tensor or len(node.users) > 1:
        return False
    operands = ir.value(node.args)
    return all(
        isinstance(x, torch.Tensor) and x.dtype == torch.complex64 and not x.is_conj() for x in operands
    )


def _multiply(graph: fx.GraphModule, product: fx.Node) -> fx.Node:
    def call(op: Any, *args: Any) -> fx.Node:
        return ir.add_call(graph, op, *args, like=product)

    def parts(number: Any) -> list[fx.Node]:
        is_view = number.target is aten.view_as_complex.default
        pairs = source(number) if is_view else call(aten.view_as_real.default, number)
        return [call(aten.select.int, pairs, -1, index) for index in (0, 1)]

    (a, b), (c, d) = map(parts, product.args)
    real = call(aten.sub.Tensor, call(aten.mul.Tensor, a, c), call(aten.mul.Tensor, b, d))
    imaginary = call(aten.add.Tensor, call(aten.mul.Tensor, a, d), call(aten.mul.Tensor, b, c))
    return call(aten.stack.default, [real, imaginary], -1)
