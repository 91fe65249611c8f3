"""The Core ATen ops of a decomposed `ExportedProgram` → the ops that they came from, which other passes know.

Valid where nothing reads their statistics or indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import fx

from porosx import ir
from porosx.passes.editing import aten, replace, same_sizes, source
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

_FIRST_RESULTS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    aten.native_layer_norm.default: lambda *given: (aten.layer_norm.default, *given),
    aten.native_group_norm.default: lambda x, weight, bias, *rest: (
        aten.group_norm.default, x, rest[-2], weight, bias, rest[-1]
    ),
    aten._native_batch_norm_legit_no_training.default: lambda *given: (
        aten.batch_norm.default, *given[:5], False, *given[5:], False
    ),
    aten.max_pool2d_with_indices.default: lambda *given: (aten.max_pool2d.default, *given),
    aten.max_pool3d_with_indices.default: lambda *given: (aten.max_pool3d.default, *given),
}  # fmt: skip


def recompose(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if not memory.is_free(node):
            continue
        if rule := _FIRST_RESULTS.get(node.target):
            read = [user for user in node.users if user.users]
            if (
                len(read) == 1
                and ir.is_getitem(read[0])
                and read[0].args[1] == 0
                and memory.is_plain(read[0])
            ):
                with graph.graph.inserting_before(node):
                    replace(read[0], ir.add_call(graph, *rule(*ir.arguments(node).values()), like=node))
        elif node.target is aten._softmax.default and not node.args[2]:
            node.target, node.args = aten.softmax.int, node.args[:2]
        elif softmax := _guarded_softmax(node):
            with graph.graph.inserting_before(node):
                replace(node, ir.add_call(graph, aten._safe_softmax.default, *softmax.args, like=softmax))
        elif node.target is aten.bmm.default and (matrix := _repeated_matrix(node.args[1])):
            node.target, node.args = aten.matmul.default, (node.args[0], matrix)


def _repeated_matrix(node: Any) -> fx.Node | None:
    """The matrix that a stack is `matrix.expand(...)` of."""
    if node.target is aten.view.default and same_sizes(ir.value(node).shape, ir.value(source(node)).shape):
        node = source(node)
    repeats = node.target is aten.expand.default
    return (
        source(node)
        if repeats and same_sizes(ir.value(source(node)).shape, ir.value(node).shape[1:])
        else None
    )


def _guarded_softmax(node: fx.Node) -> fx.Node | None:
    """The softmax of `where(all(x == -inf), 0, softmax(x))`, as `scaled_dot_product_attention` leaves it."""
    if node.target is not aten.where.self:
        return None
    test, zeros, softmax = ir.arguments(node).values()
    if softmax.target is not aten.softmax.int or len(softmax.args) != 2 or softmax.kwargs:
        return None
    (x, axis), negation = softmax.args, (aten.logical_not.default, ())
    for op, rest in (negation, (aten.any.dim, (axis, True)), negation, (aten.eq.Scalar, (-math.inf,))):
        if test.target is not op or test.args[1:] != rest:
            return None
        test = source(test)
    is_zero = zeros.target is aten.full_like.default and zeros.args[1] == 0 and "dtype" not in zeros.kwargs
    return softmax if test is x and is_zero and source(zeros) is softmax else None
