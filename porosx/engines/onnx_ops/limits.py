"""Ops, and uses of ops, that torch.onnx translates without complaint into something else than PyTorch computes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from porosx import ir

_NEVER = {
    "depends on strides, which ONNX tensors do not have": "as_strided empty_strided new_empty_strided",
    "ONNX's antialiasing differs from PyTorch's": "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    "its ONNX form loses precision or overflows": "expm1 special_expm1 log1p erfc special_erfc special_erfcx "
    "logaddexp logaddexp2 logcumsumexp logdet",
}
_REASONS = {f"aten::{name}": reason for reason, names in _NEVER.items() for name in names.split()}


def limit(node: fx.Node) -> str | None:
    """Why no ONNX engine may run an op, or None."""
    if not isinstance(node.target, ir.OpOverload):
        return "it is not an operator that ONNX knows"
    if node.target._schema.is_mutable and node.target is not torch.ops.aten.detach_.default:
        return "it writes to a tensor, which ONNX cannot"
    arguments = ir.value(ir.arguments(node))
    if torch.Tag.nondeterministic_seeded in node.target.tags and _draws(arguments):
        return "it draws from PyTorch's random number generator"
    given = {symbol for used in node.all_input_nodes for symbol in free_unbacked_symbols(used.meta["val"])}
    if set(free_unbacked_symbols(ir.tensors(node))) - given:
        return "the shape of its result depends on the data"
    return _REASONS.get(ir.op_name(node))


def _draws(arguments: dict[str, Any]) -> bool:
    """Whether an op that can be random is so with these arguments."""
    switches = [
        arguments[name] for name in ("train", "training", "dropout", "dropout_p") if name in arguments
    ]
    return all(switches)
