"""Which ops may go to the engine, and why the others may not."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.aliasing import PinnedMemory
from porosx.options import parse_op
from porosx.partition.sizes import SizeArithmetic

_LISTED = "listed in unsupport_op_list"
_CONVOLUTIONS = {f"aten::conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)}
# What tracing, or an older release, calls the same op.
_ALIASES = {
    "aten::_convolution": _CONVOLUTIONS,
    "aten::convolution": _CONVOLUTIONS,
    **{f"aten::max_pool{n}d_with_indices": {f"aten::max_pool{n}d"} for n in (1, 2, 3)},
}


class Fallback(NamedTuple):
    """Why an op stays in PyTorch, and what would change that."""

    reason: str
    advice: str | None = None


def mark_unsupported(graph: fx.GraphModule, op_list: Iterable[Any]) -> None:
    """Set `keep` on the ops of `unsupport_op_list`, before any pass can rename or fuse them."""
    listed = set()
    for name, overload in map(parse_op, op_list):
        listed.add((ir.out_of_place(name), overload))
        listed.update((other, None) for other in _ALIASES.get(name, ()))
    for node in ir.calls(graph):
        if not isinstance(node.target, ir.OpOverload) or ir.is_scalar(node):
            continue
        name, origin = ir.op_name(node), ir.origin(node)
        aliases = {(name, None), (name, node.target._schema.overload_name)}
        if origin is not None and origin.op != name:  # Capture rewrote it, so its overload is not known.
            aliases.update(entry for entry in listed if entry[0] == origin.op)
        if aliases & listed:
            node.meta["keep"] = _LISTED


def why_not(
    node: fx.Node, supports: Callable[[fx.Node], str | None], sizes: SizeArithmetic, memory: PinnedMemory
) -> Fallback | None:
    """The reason that an op cannot join a segment, whatever its neighbours."""
    if keep := node.meta.get("keep"):
        return Fallback(keep, "remove it from unsupport_op_list" if keep == _LISTED else None)
    if aliasing.written(node):
        return Fallback(
            "writes to an input, to the model's state or to shared memory", "return the new value instead"
        )
    if aliasing.is_random(node):
        return Fallback("draws random numbers from PyTorch's generator", "pass the random values as an input")
    if aliasing.has_effect(node):
        return Fallback("has a side effect")
    if not ir.tensors(node):
        return Fallback("makes a Python value from a tensor's data", "keep the value in a tensor")
    if memory.is_pinned_view(node):
        return Fallback(
            "is a view of memory that is written in place or read by strides", "clone before writing"
        )
    if declined := supports(node):
        return Fallback(declined, "use another op or form; for TensorRT, see porosx.register_converter")
    for used in node.all_input_nodes:
        if used not in sizes and not isinstance(used.meta.get("val"), torch.Tensor):
            return Fallback("takes a number that depends on a tensor's data", "keep the value in a tensor")
        for source in sizes.sources(used) if used in sizes else (used,):
            if ir.shape_range(source) is None:
                return Fallback(
                    "has a size that depends on data and has no bound", "use a mask or a fixed top-k"
                )
    return None
