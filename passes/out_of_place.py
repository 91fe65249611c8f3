"""The value that an in-place or `out=` op leaves in its destination, computed without writing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.editing import add_like, aten, same_sizes, sizes
from porosx.utils.compat import enable_python_dispatcher

_COPIES = (aten.copy_.default, aten.fill_.Tensor)
_FILLS = (aten.fill_.Scalar, aten.zero_.default)


@functools.cache
def functional_variant(op: ir.OpOverload) -> ir.OpOverload | None:
    """The overload that takes the same arguments, `out` aside, and writes to none."""

    def parameters(overload: ir.OpOverload) -> list[tuple[str, bool]]:
        return [(str(one.type), one.kwarg_only) for one in overload._schema.arguments if not one.is_out]

    packet = getattr(aten, ir.out_of_place(op._schema.name).removeprefix("aten::"), None)
    overloads = (getattr(packet, name) for name in (packet.overloads() if packet else ()))
    return next((o for o in overloads if not o._schema.is_mutable and parameters(o) == parameters(op)), None)


def is_computable(graph: fx.GraphModule, node: fx.Node) -> bool:
    """Whether `compute` is exact for a write."""
    destinations = aliasing.written(node)
    # The numbers that a random op draws depend on its destination's strides.
    if len(destinations) != 1 or not aliasing.is_aten(node) or aliasing.is_random(node):
        return False
    if node.target in _COPIES or node.target in _FILLS:
        return True
    if node.target is aten.fill_diagonal_.default:
        return node.meta["val"].ndim == 2 and not ir.arguments(node)["wrap"]
    op, destination = functional_variant(node.target), destinations[0].meta["val"]
    if op is None or not isinstance(node.meta["val"], torch.Tensor) or aliasing.aliased(node) != destinations:
        return False
    try:
        with ir.fake_mode(graph), enable_python_dispatcher():
            result = op(*ir.value(node.args), **ir.value(_without_out(node)))
    except (RuntimeError, TypeError, ValueError):
        return False
    # An `out` of another shape is resized, and one of another type can set the type to compute in.
    has_out = len(_without_out(node)) < len(node.kwargs)
    return same_sizes(result.shape, destination.shape) and not (has_out and result.dtype != destination.dtype)


def compute(graph: fx.GraphModule, node: fx.Node, read: Callable[[fx.Node], fx.Node]) -> fx.Node:
    """A new tensor with the destination's shape, type and contents after the write."""
    destination = aliasing.written(node)[0].meta["val"]
    args: Any = fx.node.map_arg(node.args, read)
    if node.target in _FILLS:
        filling = args[1] if len(args) > 1 else 0
        return add_like(graph, node, aten.full_like.default, args[0], filling)
    if node.target is aten.fill_diagonal_.default:
        diagonal = add_like(graph, node, aten.diagonal.default, args[0])
        filled = add_like(graph, node, aten.full_like.default, diagonal, args[1])
        return add_like(graph, node, aten.diagonal_scatter.default, args[0], filled)
    if node.target in _COPIES:
        if not isinstance(args[1], fx.Node) or ir.is_scalar(args[1]):
            return add_like(graph, node, aten.full_like.default, args[0], args[1])
        result = _converted(graph, node, args[1], destination)
        if not same_sizes(result.meta["val"].shape, destination.shape):
            result = add_like(graph, node, aten.expand.default, result, sizes(graph, args[0]))
        return add_like(graph, node, aten.clone.default, result)
    kwargs: Any = fx.node.map_arg(_without_out(node), read)
    result = add_like(graph, node, functional_variant(node.target), *args, **kwargs)
    if aliasing.aliased(result):
        result = add_like(graph, node, aten.clone.default, result)
    return _converted(graph, node, result, destination)


def _converted(graph: fx.GraphModule, write: fx.Node, node: fx.Node, destination: torch.Tensor) -> fx.Node:
    changes = {
        name: getattr(destination, name)
        for name in ("dtype", "device")
        if getattr(destination, name) != getattr(node.meta["val"], name)
    }
    return add_like(graph, write, aten._to_copy.default, node, **changes) if changes else node


def _without_out(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, ir.OpOverload)
    outs = {argument.name for argument in node.target._schema.arguments if argument.is_out}
    return {name: argument for name, argument in node.kwargs.items() if name not in outs}
