"""Uses of ops that OpenVINO would compute in a narrower type than the model's."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.onnx.ops.limits import bare_name
from porosx.utils.compat import tree_leaves

_INT32 = torch.iinfo(torch.int32)
_HEADROOM = 2**16
"""For booleans that are added to an int64 tensor."""
_WIDE_INTEGERS = (torch.int32, torch.int64)
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_EXACT_IN_INT32 = {"add", "sub", "rsub", "mul", "neg"}
_CASTS = {"to", "_to_copy", "type_as", "copy", "convert_element_type"}
_MOVES = {
    *("clone", "detach", "lift_fresh_copy", "cat", "stack", "repeat", "tile", "flip", "roll", "where"),
    *("gather", "index", "index_select", "slice_scatter", "select_scatter", "_unsafe_view"),
    *("zeros_like", "ones_like", "new_zeros", "new_ones"),
}
_NARROWED = "OpenVINO computes int64 in 32 bits; set long_to_int if the values fit"


def fits_int32(tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.int64 or not tensor.numel():
        return True
    low, high = map(int, torch.aminmax(tensor))
    return _INT32.min <= low and high <= _INT32.max - _HEADROOM


def inexact(node: fx.Node, long_to_int: bool) -> str | None:
    """OpenVINO computes in 32 bits whatever the model says, and takes most integer ops through float32."""
    target: Any = node.target
    name, result = bare_name(node), ir.tensors(node)[0].dtype
    read = [tensor.dtype for used in node.all_input_nodes for tensor in ir.tensors(used)]
    if torch.float64 in (*read, result):
        return "OpenVINO computes float64 in float32"
    if name in ("floor_divide", "fmod", "remainder") or node.kwargs.get("rounding_mode"):
        return "OpenVINO's remainder and rounded division are not exact"
    if _has_wide_constant(node):
        return "it has an integer constant beyond the 32 bits that OpenVINO computes in"
    if name in _CASTS:
        return _inexact_cast(read[-1] if name == "copy" else read[0], result, long_to_int)
    if not read or target.is_view or name in _MOVES or result.is_floating_point:
        return None
    if result in _NARROW_INTEGERS:
        return "OpenVINO's integers of 8 and 16 bits saturate where PyTorch's wrap"
    if not any(dtype in _WIDE_INTEGERS for dtype in (read if _is_pointwise(node) else read[:1])):
        return None
    if name in _EXACT_IN_INT32:
        by_flag = torch.bool in read and torch.int64 in read and node.kwargs.get("alpha", 1) == 1
        return _NARROWED if result == torch.int64 and not long_to_int and not by_flag else None
    other = ir.arguments(node).get("other")
    if result == torch.bool and isinstance(other, int | float) and abs(other) < 2**24:
        return None
    return "OpenVINO takes these integers through float32"


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]


def _inexact_cast(source: torch.dtype, result: torch.dtype, long_to_int: bool) -> str | None:
    if result in _NARROW_INTEGERS and source not in (result, torch.bool):
        return "OpenVINO's integers of 8 and 16 bits saturate where PyTorch's wrap"
    return _NARROWED if source.is_floating_point and result == torch.int64 and not long_to_int else None


def _has_wide_constant(node: fx.Node) -> bool:
    if not all(fits_int32(ir.attribute(used)) for used in node.all_input_nodes if used.op == "get_attr"):
        return True
    if ir.tensors(node)[0].dtype != torch.int64 or "slice" in bare_name(node):  # Its end may be any size.
        return False
    numbers = (one for one in tree_leaves((node.args, node.kwargs)) if isinstance(one, int | float))
    return any(not _INT32.min <= number <= _INT32.max for number in numbers)
