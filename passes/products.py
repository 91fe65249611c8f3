"""Each spelling of a product of two stacks of matrices, in one form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx

from porosx import ir
from porosx.passes.editing import aten, same_sizes


class Product(NamedTuple):
    """`added + scale * (left @ right)`, with no broadcasting. Each order permutes, unless it is empty."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    left_order: Sequence[int] = ()
    right_order: Sequence[int] = ()
    result_order: Sequence[int] = ()
    scale: float = 1.0
    added: fx.Node | None = None

    @property
    def is_permuted(self) -> bool:
        return bool(self.left_order or self.right_order)

    @property
    def shapes(self) -> list[list[Any]]:
        """Of the two operands, once they are permuted."""
        pairs = ((ir.value(self.left).shape, self.left_order), (ir.value(self.right).shape, self.right_order))
        return [[shape[axis] for axis in order or range(len(shape))] for shape, order in pairs]

    @property
    def depth(self) -> Any:
        return self.shapes[0][-1]

    def operands(self, add: Callable[..., fx.Node]) -> list[fx.Node]:
        pairs = ((self.left, self.left_order), (self.right, self.right_order))
        return [add(aten.permute.default, one, list(order)) if order else one for one, order in pairs]

    def result_from(self, add: Callable[..., fx.Node], result: fx.Node) -> fx.Node:
        """The op's own result, from one whose leading axes are grouped otherwise."""
        left, right = self.shapes
        if not same_sizes(ir.value(result).shape, shape := [*left[:-1], right[-1]]):
            if len(shape) == 3 and same_sizes(ir.value(result).shape[:2], [shape[0], 1]):
                result = add(aten.squeeze.dim, result, 1)
            else:
                result = add(aten.reshape.default, result, list(map(int, shape)))
        return add(aten.permute.default, result, list(self.result_order)) if self.result_order else result


def product_of(node: fx.Node) -> Product | None:
    found = None
    if node.target in (aten.matmul.default, aten.bmm.default):
        found = Product(node, *ir.arguments(node).values())
    elif node.target is aten.baddbmm.default:
        added, left, right, beta, alpha = ir.arguments(node).values()
        if beta in (0, 1) and isinstance(alpha, int | float) and alpha > 0:
            found = Product(node, left, right, scale=alpha, added=added if beta else None)
    elif node.target is aten.einsum.default:
        found = _einsum(node)
    if found is None:
        return None
    left, right = found.shapes
    alike = len(left) == len(right) > 2 and same_sizes([*left[:-2], left[-1]], right[:-1])
    return found if alike else None


def _einsum(node: fx.Node) -> Product | None:
    equation, operands, _ = ir.arguments(node).values()
    given, arrow, result = equation.replace(" ", "").partition("->")
    words = [*given.split(","), result]
    if (
        not arrow
        or len(words) != 3
        or not all(word.isalpha() and len(set(word)) == len(word) for word in words)
    ):
        return None
    left, right, _ = words
    batch = [one for one in left if one in right and one in result]
    inner = [one for one in left if one in right and one not in result]
    rows, columns = ([one for one in a if one not in b] for a, b in ((left, right), (right, left)))
    if not len(rows) == len(inner) == len(columns) == 1 or len(result) != len(batch) + 2:
        return None

    def order(has: Sequence[str], wanted: Sequence[str]) -> list[int]:
        return [] if list(has) == list(wanted) else [has.index(one) for one in wanted]

    orders = order(left, batch + rows + inner), order(right, batch + inner + columns)
    return Product(node, operands[0], operands[1], *orders, order(batch + rows + columns, result))
