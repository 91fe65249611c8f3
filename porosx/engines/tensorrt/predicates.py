"""The `unless` predicates that several converters share, and helpers for writing them."""

from __future__ import annotations

from typing import Any

from torch import fx

from porosx import ir
from porosx.engines.tensorrt.sizes import static_number


def fakes(node: fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the schema, with fake values in place of nodes."""
    return dict(ir.value(ir.arguments(node)))


def uses_result(node: fx.Node, index: int) -> bool:
    """Whether one of an op's several results is used. A converter may return None for one that is not."""
    return any(not ir.is_getitem(user) or (user.args[1] == index and user.users) for user in node.users)


def not_floating(node: fx.Node) -> str | None:
    if ir.tensors(node)[0].is_floating_point():
        return None
    return "TensorRT computes it only on floating-point tensors"


def uses_extra_results(node: fx.Node) -> str | None:
    if any(uses_result(node, index) for index in range(1, len(node.meta["val"]))):
        return "TensorRT computes only its first result"
    return None


def size_bounds(node: Any, dim: int) -> tuple[int, int] | None:
    """The least and the greatest size of a tensor along `dim`, where they are known."""
    shapes = ir.shape_range(node)
    return None if shapes is None else (shapes.min[dim], shapes.max[dim])


def is_dynamic(size: Any) -> bool:
    """Whether a size of a fake tensor differs between calls."""
    return static_number(size) is None
