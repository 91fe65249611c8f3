"""Uses of ops to decline: torch.onnx translates them without error, but the result is not PyTorch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from porosx import ir

_NEVER = {
    "it depends on strides, which ONNX tensors do not have": "as_strided empty_strided new_empty_strided",
    "ONNX's antialiasing differs from PyTorch's": "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
    "its ONNX form loses precision or overflows": "expm1 special_expm1 log1p erfc special_erfc special_erfcx "
    "logaddexp logaddexp2 logcumsumexp logdet",
    "its ONNX form is wrong for some values": "atan2 angle logit diagonal diagonal_copy xlogy "
    "heaviside isclose signbit",
    "its ONNX form takes classes that PyTorch refuses": "cross_entropy_loss nll_loss nll_loss_forward",
    "its ONNX form crashes ONNX Runtime": "embedding_bag _embedding_bag _embedding_bag_forward_only",
    "its ONNX form leaves results out": "_scaled_dot_product_flash_attention "
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention",
}
_REASONS = {f"aten::{name}": reason for reason, names in _NEVER.items() for name in names.split()}
_ADD_AN_AXIS = ("aten::unsqueeze", "aten::stack")
_THROUGH_FLOATS = ("aten::prod", "aten::einsum", "prims::sum", "prims::pow")
_TAKE_EMPTY = {f"aten::{name}" for name in ("to", "_to_copy", "cat", "slice", "sum", "linear", "matmul")}


def bare_name(node: fx.Node) -> str:
    """Without the namespace, so that a primitive from a decomposition is treated like its ATen op."""
    return ir.op_name(node).rpartition("::")[2]


def limit(node: fx.Node) -> str | None:
    """Why no ONNX engine may run an op, or None."""
    if not isinstance(node.target, ir.OpOverload):
        return "it is not an operator that ONNX knows"
    if node.target._schema.is_mutable and node.target is not torch.ops.aten.detach_.default:
        return "it writes to a tensor, which ONNX cannot"
    name, arguments = ir.op_name(node), ir.value(ir.arguments(node))
    if torch.Tag.nondeterministic_seeded in node.target.tags and _draws(arguments):
        return "it draws from PyTorch's random number generator"
    read = [tensor for used in node.all_input_nodes for tensor in ir.tensors(used)]
    given = {symbol for used in node.all_input_nodes for symbol in free_unbacked_symbols(used.meta["val"])}
    if set(free_unbacked_symbols(ir.tensors(node))) - given:
        return "the shape of its result depends on the data"
    empty = any(isinstance(size, int) and not size for one in read + ir.tensors(node) for size in one.shape)
    if empty and name not in _TAKE_EMPTY and torch.Tag.pointwise not in node.target.tags:
        return "its ONNX form does not take empty tensors"
    if name in _THROUGH_FLOATS and not ir.tensors(node)[0].is_floating_point():
        return "ONNX engines reduce these integers through floats"
    return _REASONS.get(name) or _argument_limit(name, arguments, read)


def _argument_limit(name: str, arguments: dict[str, Any], read: list[torch.Tensor]) -> str | None:
    names_axis = arguments.get("dim") not in (None, []) and name not in _ADD_AN_AXIS
    if names_axis and read and not read[0].ndim:
        return "a 0-d tensor has no axis in ONNX"
    if arguments.get("training") and "batch_norm" in name:
        return "ONNX engines run batch norm on stored statistics only"
    if name == "aten::scatter_reduce" and (arguments["reduce"] == "mean" or read[0].dtype == torch.bool):
        return "ONNX scatters neither a mean nor booleans"
    index, source = arguments.get("index"), arguments.get("src")
    if isinstance(index, torch.Tensor) and source is not None and str(index.shape) != str(source.shape):
        return "ONNX scatters a source only if it has the shape of the index"
    if name.endswith("_with_indices") and arguments.get("ceil_mode") and not ir.is_static(read[0]):
        return "ONNX counts ceil_mode windows differently at some dynamic sizes"
    if name == "aten::arange" and any(isinstance(one, float) and one % 1 for one in arguments.values()):
        return "ONNX counts a fractional range differently"
    pads = arguments.get("pad") or (arguments.get("padding") if "_pad" in name else None) or ()
    copies_edge = name != "aten::constant_pad_nd" and arguments.get("mode") != "constant"
    if copies_edge and any(isinstance(pad, int) and pad < 0 for pad in pads):
        return "ONNX crops before it pads from the edge, and PyTorch after"
    return None


def _draws(arguments: dict[str, Any]) -> bool:
    """Whether an op that can be random is so with these arguments."""
    return all(arguments[name] for name in ("train", "training", "dropout", "dropout_p") if name in arguments)
