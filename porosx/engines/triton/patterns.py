"""Pattern matching for fusion: casts, layout ops, activations, epilogues and constant weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.common import Epilogue
from porosx.engines.triton.kernels.depthwise import ConvGeometry
from porosx.passes.editing import aten, names, source

HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*HALVES, torch.float32)
_ACTIVATIONS = names("relu relu6 hardsigmoid hardswish sigmoid tanh silu gelu")
_LAYOUT_OPS = names("""reshape flatten unflatten squeeze unsqueeze permute transpose t movedim slice select
    narrow expand roll flip pixel_shuffle pixel_unshuffle constant_pad_nd pad""")


def fake(node: fx.Node) -> torch.Tensor:
    return node.meta["val"]


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def is_float(node: fx.Node) -> bool:
    """Whether a value is a tensor that the kernels can read and write: they index in 32 bits."""
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.dtype in _FLOATS and 0 < value.numel() < 2**30


def is_cast(node: fx.Node) -> bool:
    plain = node.target is aten._to_copy.default and set(node.kwargs) == {"dtype"}
    return (plain or node.target is aten.to.dtype) and is_float(node) and is_float(source(node))


def without_casts(node: fx.Node, *, exact: bool = False) -> fx.Node:
    """What a value was cast from. With `exact`, only by a cast that rounds nothing."""
    return source(node) if is_cast(node) and (not exact or fake(node).dtype == torch.float32) else node


def is_layout_op(node: fx.Node) -> bool:
    """Whether each element of the result is zero, or one of the only input's."""
    if ir.op_name(node) not in _LAYOUT_OPS:
        return is_cast(node)
    if len(node.all_input_nodes) != 1 or not (is_float(node) and is_float(source(node))):
        return False
    given = ir.arguments(node)
    return not given.get("value") and given.get("mode", "constant") == "constant"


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


def _added_to(node: fx.Node, user: fx.Node | None) -> fx.Node | None:
    if user is None or user.target is not aten.add.Tensor or ir.arguments(user)["alpha"] != 1:
        return None
    others = [one for one in user.all_input_nodes if one is not node]
    alike = others and (fake(others[0]).shape, fake(others[0]).dtype) == (fake(node).shape, fake(node).dtype)
    return others[0] if alike else None


def match_epilogue(node: fx.Node) -> tuple[fx.Node, Epilogue, fx.Node | None]:
    """The last op of the epilogue that follows `node`, the epilogue, and the residual that it adds."""

    def take_activation() -> str:
        nonlocal node
        user = only_user(node)
        name = activation(user)
        node = user if user and name else node
        return name

    act1, act2 = take_activation(), ""
    if residual := _added_to(node, only_user(node)):
        node = next(iter(node.users))
        act2 = take_activation()
    if (user := only_user(node)) and is_cast(user):
        node = user
    return node, Epilogue(fake(node).dtype, act1, act2), residual


def is_constant_or_none(node: fx.Node | None) -> bool:
    return node is None or ir.is_constant(node)


def as_floats(node: fx.Node | None, default: torch.Tensor) -> torch.Tensor:
    return default if node is None else ir.attribute(node).float().expand_as(default).contiguous()


def constant_weights(given: dict[str, Any], filter_axis: int = 0) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A layer's weight and its bias in float32, if they are constants and the layer is a 16-bit one."""
    weight, bias = given["weight"], given["bias"]
    if not (is_constant_or_none(weight) and is_constant_or_none(bias)) or fake(weight).dtype not in HALVES:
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

    return ConvGeometry(*map(each, (taps, stride, given["padding"], given.get("dilation", 1), out)))
