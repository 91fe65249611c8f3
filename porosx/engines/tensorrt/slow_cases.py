"""The ops and sizes that TensorRT-RTX runs far slower than the Triton engine."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import fx

from porosx import ir
from porosx.cuda.hardware import Capability
from porosx.engines.tensorrt.value import HALVES

LONG_ATTENTION, SLOW_ATTENTION = 512, 1024  # keys
LARGE_GROUP_NORM = LARGE_CONVOLUTION = 2**21  # elements of the result
LARGE_WINDOW = 7 * 7
MANY_TOKENS = 4096  # in the whole batch
_HOPPER = (9, 0)


def is_long_attention(node: fx.Node) -> bool:
    """Whether TensorRT-RTX fuses it into its kernel for long sequences, which is wrong with a mask."""
    if "scaled_dot_product" not in ir.op_name(node):
        return False
    keys = ir.shape_range(node.args[1])  # type: ignore[arg-type]
    return keys is not None and keys.max[-2] > LONG_ATTENTION and ir.tensors(node)[0].dtype in HALVES


def _slow_convolution(node: fx.Node) -> str | None:
    elements, (_, per_group, *window) = node.meta["val"].numel(), ir.value(node.args[1]).shape
    channels = ir.value(node.args[0]).shape[-3]
    if not all(isinstance(one, int) for one in (elements, channels, per_group, *window)):
        return None
    if elements < LARGE_CONVOLUTION or channels == per_group:
        return None
    if per_group > 1:
        return "grouped convolution"
    return "depthwise convolution of 7×7 or more" if math.prod(window) >= LARGE_WINDOW else None


def reason(nodes: Sequence[fx.Node], card: Capability | None) -> str | None:
    products = (tensor for node in nodes if ir.is_product(node) for tensor in ir.tensors(node))
    if not any(tensor.dtype in HALVES for tensor in products):
        return None
    for node in nodes:
        name = ir.op_name(node)
        if name == "aten::scaled_dot_product_attention":
            keys = ir.value(node.args[1]).shape[-2]
            if isinstance(keys, int) and keys >= SLOW_ATTENTION:
                return f"TensorRT-RTX is slow on attention over {SLOW_ATTENTION} keys or more"
            shape = ir.value(node.args[0]).shape
            tokens = math.prod(shape[:-3]) * shape[-2]
            if card == _HOPPER and isinstance(tokens, int) and tokens >= MANY_TOKENS:
                return f"on Hopper, TensorRT-RTX is slow on a transformer with {MANY_TOKENS:,} tokens or more"
        elif name == "aten::conv2d" and card == _HOPPER and (kind := _slow_convolution(node)):
            return f"on Hopper, TensorRT-RTX is slow on a large {kind}"
        elif name == "aten::group_norm":
            elements = node.meta["val"].numel()
            if isinstance(elements, int) and elements >= LARGE_GROUP_NORM:
                return f"TensorRT-RTX is slow on a group norm of {LARGE_GROUP_NORM:,} elements or more"
    return None
