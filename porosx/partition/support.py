"""Which ops may go to the engine, and why the others may not."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.aliasing import PinnedMemory
from porosx.options import parse_op
from porosx.partition.sizes import SizeArithmetic
from porosx.report.records import TORCH

_LISTED = "listed in unsupport_op_list"
_OTHER_OPS = "write it with other ops or types"
_REAL_PARTS = "keep the real and imaginary parts in real tensors"
_FIXED_SIZE = "use a mask or a fixed top-k"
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

    def advice_for(self, engine: str) -> str | None:
        """The advice, with what else this engine offers for an op that it has declined."""
        if self.advice != _OTHER_OPS or engine == "inductor":
            return self.advice
        if engine == TORCH:  # There is no engine, and the reason says how to get one.
            return None
        if engine == "tensorrt" and "no converter" in self.reason:
            return "write it with other ops, or add a converter with porosx.register_converter"
        return f'{self.advice}, or try engine="inductor"'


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
        return _pinned(node, memory)
    if declined := supports(node):
        return Fallback(declined, _advice_when_declined(node))
    for used in node.all_input_nodes:
        if used not in sizes and not isinstance(used.meta.get("val"), torch.Tensor):
            return Fallback("takes a number that depends on a tensor's data", "keep the value in a tensor")
        for source in sizes.sources(used) if used in sizes else (used,):
            if ir.shape_range(source) is None:
                return Fallback("has a size that depends on data and has no bound", _FIXED_SIZE)
    return None


def _pinned(node: fx.Node, memory: PinnedMemory) -> Fallback:
    """Why a view must stay one. An engine would return a copy."""
    groups = {memory.groups.get(one) for one in (node, *node.all_input_nodes)}
    reader = next((memory.readers[group] for group in groups if group in memory.readers), None)
    if reader is None or groups & memory.written:
        return Fallback("is a view of memory that is written in place", "clone before writing")
    name = ir.op_name(reader)
    reason = (
        "depends on how its input lies in memory"
        if reader is node
        else f"is a view whose strides {name} reads"
    )
    if name == "aten::view_as_complex":
        return Fallback(reason, _REAL_PARTS)
    if reader.target is torch.ops.aten.view.dtype:
        return Fallback(reason, "convert with .to(dtype), if the values are wanted rather than their bits")
    return Fallback(reason, f"use slices, reshape or unfold in place of {name}")


def _advice_when_declined(node: fx.Node) -> str:
    read = [tensor for used in node.all_input_nodes for tensor in ir.tensors(used)]
    if any(tensor.is_complex() for tensor in (*read, *ir.tensors(node))):
        return "compute it outside the compiled model" if "fft" in ir.op_name(node) else _REAL_PARTS
    if free_unbacked_symbols(ir.tensors(node)) and not free_unbacked_symbols(read):
        return _FIXED_SIZE
    return _OTHER_OPS
