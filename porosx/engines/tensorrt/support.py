"""The operator support check: why an op cannot run in TensorRT. It needs neither TensorRT nor a GPU."""

from __future__ import annotations

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import dtype_name
from porosx.cuda.hardware import Capability, capability, has_tf32
from porosx.engines.tensorrt import hardware, library, registry, sizes
from porosx.engines.tensorrt.layers import MAX_DIMS, TYPES
from porosx.options import PorosOptions

_CASTS = ("aten::to", "aten::_to_copy", "aten::type_as")


def reason(node: fx.Node, options: PorosOptions, device: torch.device) -> str | None:
    converter = registry.find(node.target)
    if converter is None:
        return f"TensorRT has no converter for {ir.op_name(node)}"
    if node.target._schema.is_mutable:  # type: ignore[union-attr]
        return "it writes to a tensor in place"
    if not ir.tensors(node):
        return "its result is not a tensor"
    for holder in (*node.all_input_nodes, node):
        if found := _number_reason(holder) if ir.is_scalar(holder) else _tensor_reason(node, holder, device):
            return found
    if any(isinstance(argument, complex) for argument in node.args):
        return "TensorRT has no complex numbers"
    card = capability(device)
    if card == hardware.TURING and (found := card_reason(node, card, rtx=library.is_rtx())):
        return found
    strict = converter.tf32 and not options.use_nvidia_tf32 and _is_float32(node)
    if strict and has_tf32(card) and library.is_rtx():
        return "use_nvidia_tf32 is off, and TensorRT-RTX multiplies float32 matrices in TF32 regardless"
    return converter.declines(node)


def card_reason(node: fx.Node, card: Capability, *, rtx: bool) -> str | None:
    """Why a card of this compute capability cannot run an op that has a converter."""
    name, results = ir.op_name(node), ir.tensors(node)
    convolves = "conv" in name and ir.is_product(node)
    gemm = ir.is_product(node) and not convolves
    conv3d = convolves and "transpose" not in name and not ir.arguments(node).get("transposed")
    conv3d = conv3d and ir.tensors(ir.arguments(node)["weight"])[0].ndim == 5
    operands = (tensor.dtype for used in node.all_input_nodes for tensor in ir.tensors(used))
    dtypes = {results[0].dtype, *(dtype for dtype in operands if dtype == torch.bfloat16)}
    return hardware.op_reason(card, dtypes, rtx=rtx, gemm=gemm, conv3d=conv3d)


def _is_float32(node: fx.Node) -> bool:
    return ir.tensors(node)[0].dtype == torch.float32


def _number_reason(number: fx.Node) -> str | None:
    """What keeps an engine from computing a number out of the sizes of its tensors."""
    pending, seen = [number], {number}
    while pending:
        node = pending.pop()
        if sizes.static_number(node.meta["val"]) is not None:
            continue
        if node.target not in sizes.RULES:
            return f"it takes a number from {ir.op_name(node)}, which an engine cannot compute"
        fresh = [used for used in node.all_input_nodes if ir.is_scalar(used) and used not in seen]
        pending += fresh
        seen.update(fresh)
    return None


def _tensor_reason(node: fx.Node, holder: fx.Node, device: torch.device) -> str | None:
    """What rules out the tensors of `holder`, which is `node` or one of its inputs."""
    for tensor in ir.tensors(holder):
        if tensor.dtype not in TYPES and not _is_converted_on_entry(node, holder):
            return f"TensorRT does not compute in {dtype_name(tensor.dtype)}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "TensorRT takes only dense tensors"
        if tensor.ndim > MAX_DIMS:
            return f"a tensor has {tensor.ndim} dimensions, and TensorRT takes at most {MAX_DIMS}"
        if not ir.is_constant(holder) and _is_elsewhere(tensor.device, device):
            return f"a tensor is on {tensor.device}, and the engine on {device}"
        single = isinstance(holder.meta["val"], torch.Tensor)
        if single and holder.meta.get("range", True) is None and not ir.is_static(tensor):
            return "the size of a tensor depends on the data, and has no bound"
    return None


def _is_elsewhere(found: torch.device, device: torch.device) -> bool:
    return found.type != device.type or (None not in (found.index, device.index) and found != device)


def _is_converted_on_entry(node: fx.Node, holder: fx.Node) -> bool:
    """Whether an input of a type that TensorRT lacks is cast before anything is computed with it."""
    if holder is node:
        return False
    tensor = ir.tensors(holder)[0]
    if ir.op_name(node) in _CASTS:
        return tensor.dtype == torch.uint8
    # A trace stores each Python float as a 0-d float64 constant, which takes the type of the other operand.
    others = (other for used in node.all_input_nodes for other in ir.tensors(used))
    is_number = ir.is_constant(holder) and tensor.dtype == torch.float64 and not tensor.ndim
    return is_number and any(other.ndim and other.is_floating_point() for other in others)
