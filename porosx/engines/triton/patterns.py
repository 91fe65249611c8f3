"""Pattern matching for fusion: casts, layout ops, activations and constant weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.attention import MAX_HEAD
from porosx.engines.triton.kernels.depthwise import MAX_TAPS, ConvGeometry
from porosx.engines.triton.kernels.gemv import MAX_ROWS
from porosx.engines.triton.kernels.pointwise import FLOATS, is_addressable
from porosx.engines.triton.symbolic import largest, varies
from porosx.ir.donation import is_update_of
from porosx.ir.quantization import LINEAR
from porosx.passes.editing import aten, names, source
from porosx.utils.compat import tree_leaves

HALVES = (torch.float16, torch.bfloat16)
LINEARS = (aten.linear.default, LINEAR)
_ACTIVATIONS = names("relu relu6 hardsigmoid hardswish sigmoid tanh silu gelu")
_LAYOUT_OPS = names("""reshape flatten unflatten squeeze unsqueeze permute transpose t movedim slice select
    narrow expand roll flip pixel_shuffle pixel_unshuffle constant_pad_nd pad""")

_FIXED_LAYOUT_OPS = names("""pad reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d upsample_nearest3d repeat tile repeat_interleave""")
"""Only a table of offsets can follow these, so their sizes must be fixed."""
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
RESIZES = names("upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d")
_MAX_RESIZED = 4096


def fake(node: fx.Node) -> torch.Tensor:
    return node.meta["val"]


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def fits_kernels(node: fx.Node) -> bool:
    if not isinstance(value := node.meta.get("val"), torch.Tensor):
        return False
    if node.meta.get("addressable", [None])[0] is not value:  # Symbolic sizes are slow to ask.
        node.meta["addressable"] = value, is_addressable(value)
    return node.meta["addressable"][1]


def is_float(node: fx.Node) -> bool:
    """Whether a value is a tensor that all the kernels can read and write."""
    return fits_kernels(node) and fake(node).dtype in FLOATS


def is_dynamic(node: fx.Node) -> bool:
    """Whether an op's result, or any number or tensor that it takes, has a size that varies."""
    values = tree_leaves(ir.value((node, node.args, node.kwargs)))
    return any(varies(*one.shape) if isinstance(one, torch.Tensor) else varies(one) for one in values)


def is_cast(node: fx.Node) -> bool:
    plain = node.target is aten._to_copy.default and set(node.kwargs) == {"dtype"}
    return (plain or node.target is aten.to.dtype) and is_float(node) and is_float(source(node))


def without_casts(node: fx.Node, *, exact: bool = False) -> fx.Node:
    """What a value was cast from. With `exact`, only by a cast that rounds nothing."""
    return source(node) if is_cast(node) and (not exact or fake(node).dtype == torch.float32) else node


def is_layout_op(node: fx.Node) -> bool:
    """Whether each element of the result is zero, or one of the only input's."""
    if ir.op_name(node) not in _LAYOUT_OPS and ir.op_name(node) not in _FIXED_LAYOUT_OPS:
        return is_cast(node)
    if len(node.all_input_nodes) != 1 or not (is_float(node) and is_float(source(node))):
        return False
    fixed = "pixel" in ir.op_name(node) or repeats_elements(node)
    return not ir.arguments(node).get("value") and not (fixed and is_dynamic(node))


def repeats_elements(node: fx.Node) -> bool:
    return ir.op_name(node) in _FIXED_LAYOUT_OPS and ir.arguments(node).get("mode") != "constant"


def has_few_rows(node: fx.Node) -> bool:
    return largest(math.prod(fake(node).shape[:-1])) <= MAX_ROWS


def pooling_window(node: fx.Node) -> ConvGeometry | None:
    """Of a pooling that the depthwise kernel can do."""
    given = ir.arguments(node)
    if fake(node).ndim != 2 + int(ir.op_name(node)[-2]):
        return None
    window = geometry_of(node, given["kernel_size"], given["stride"] or given["kernel_size"], given)
    return window if math.prod(window.taps) <= MAX_TAPS else None


def has_attention_kernel(node: fx.Node, widest: float = MAX_HEAD) -> bool:
    given = ir.arguments(node)
    q, k, v = (fake(given[name]).shape for name in ("query", "key", "value"))
    plain = len(q) == 4 and k == v and (q[0], q[3:]) == (k[0], k[3:]) and fake(node).dtype in HALVES
    return plain and not (varies(q[3]) or q[1] % k[1] or given["dropout_p"] or q[3] % 8) and q[3] <= widest


def updates(graph: fx.GraphModule) -> list[fx.Node]:
    """The outputs that can take an input's memory, since they only overwrite a part of it."""
    return [
        node
        for node in ir.outputs(graph)
        if node.target is aten.index_copy.default
        and (cache := source(node)).op == "placeholder"
        and is_update_of(node, cache)
        and len(cache.users) == 1
        and all(is_float(one) and fake(one).ndim for one in (node, node.args[3]))
    ]


def add_fused(graph: fx.Graph, op: Any, operands: Sequence[Any], value: Any, **named: Any) -> fx.Node:
    """A node for a `FusedOp`, at the graph's insertion point."""
    node = graph.create_node("call_function", op, tuple(operands), named, type(op).__name__.lower())
    node.meta["val"] = value
    return node


def erase_unused(node: fx.Node) -> None:
    """Erase a node that nothing reads, and all that only it needed."""
    pending = [node]
    while pending:
        unused = pending.pop()
        if unused.op == "call_function" and not unused.users and not unused._erased:
            pending += unused.all_input_nodes
            unused.graph.erase_node(unused)


def is_block_average(node: fx.Node) -> bool:
    """Whether an op averages blocks that tile an image, and so keeps the image's mean."""
    if node.target is not aten.avg_pool2d.default or len(node.args) != 2 or node.kwargs:
        return False
    image, block = ir.value(node.args)
    return not (image.shape[-2] % block[0] or image.shape[-1] % block[-1]) and is_float(source(node))


def activation(node: fx.Node | None) -> str:
    if node is None:
        return ""
    name = ir.op_name(node)
    if name == "aten::gelu" and ir.arguments(node)["approximate"] == "tanh":
        return "gelu_tanh"
    if name in ("aten::hardtanh", "aten::clamp"):
        return "relu6" if list(ir.arguments(node).values())[1:] == [0, 6] else ""
    return name.removeprefix("aten::") if name in _ACTIVATIONS else ""


def is_constant_or_none(node: fx.Node | None) -> bool:
    return node is None or ir.is_constant(node)


def as_floats(node: fx.Node | None, default: torch.Tensor) -> torch.Tensor:
    return default if node is None else ir.attribute(node).float().expand_as(default).contiguous()


def constant_weights(given: dict[str, Any], filter_axis: int = 0) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A layer's weight and its bias in float32, if they are constants."""
    weight, bias = given["weight"], given["bias"]
    if not (is_constant_or_none(weight) and is_constant_or_none(bias)) or not is_float(weight):
        return None
    if bias is not None and fake(bias).ndim > 1:
        return None
    zeros = torch.zeros(fake(weight).shape[filter_axis], device=fake(weight).device)
    return ir.attribute(weight), as_floats(bias, zeros)


def geometry_of(node: fx.Node, taps: Any, stride: Any, given: dict[str, Any]) -> ConvGeometry:
    out = fake(node).shape[2:]

    def each(numbers: Any) -> tuple[int, ...]:
        numbers = [numbers] if isinstance(numbers, int) else list(numbers)
        return tuple(map(int, numbers * (len(out) // len(numbers))))

    taps, stride, padding, dilation = map(each, (taps, stride, given["padding"], given.get("dilation", 1)))
    return ConvGeometry(taps, stride, padding, dilation, tuple(out))


def interpolation_matrices(node: fx.Node) -> list[torch.Tensor] | None:
    """A resize as a matrix [before, after] for each axis, found by having PyTorch resize the identity."""
    x, op = fake(source(node)), node.target
    if (
        len(node.all_input_nodes) != 1
        or varies(*x.shape[2:], *fake(node).shape[2:])
        or max(x.shape[2:]) > _MAX_RESIZED
    ):
        return None
    matrices = []
    for axis in (0, 1):
        _, *settings = ir.arguments(node).items()
        alone = {
            name: [n if at == axis else type(n)(1) for at, n in enumerate(one)]
            if isinstance(one, list | tuple)
            else one
            for name, one in settings
        }
        alone.pop("scales_h" if axis else "scales_w", None)
        identity = torch.eye(x.shape[2 + axis], dtype=torch.float32, device=x.device)[None].unsqueeze(
            3 - axis
        )
        matrices.append(op(identity, **alone)[0].flatten(1))  # type: ignore[operator]
    return matrices


def is_doubling(node: fx.Node) -> bool:
    """Whether an op repeats each pixel twice along both axes."""
    if (
        ir.op_name(node) not in RESIZES
        or not is_float(source(node))
        or not (matrices := interpolation_matrices(node))
    ):
        return False
    return all(torch.equal(one, torch.eye(len(one)).to(one).repeat_interleave(2, 1)) for one in matrices)
