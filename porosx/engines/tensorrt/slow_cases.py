"""The ops and sizes that TensorRT-RTX runs several times slower than the Triton engine."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from porosx import ir
from porosx.engines.tensorrt.value import HALVES

LONG_ATTENTION = 1024  # keys
LARGE_GROUP_NORM = 2**21  # elements


def reason(nodes: Sequence[fx.Node]) -> str | None:
    products = (tensor for node in nodes if ir.is_product(node) for tensor in ir.tensors(node))
    if not any(tensor.dtype in HALVES for tensor in products):
        return None
    for node in nodes:
        name = ir.op_name(node)
        if name == "aten::scaled_dot_product_attention":
            keys = ir.value(node.args[1]).shape[-2]
            if isinstance(keys, int) and keys >= LONG_ATTENTION:
                return f"TensorRT-RTX is slow on attention over {LONG_ATTENTION} keys or more"
        elif name == "aten::group_norm":
            elements = node.meta["val"].numel()
            if isinstance(elements, int) and elements >= LARGE_GROUP_NORM:
                return f"TensorRT-RTX is slow on a group norm of {LARGE_GROUP_NORM:,} elements or more"
    return None
