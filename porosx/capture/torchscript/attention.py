"""The fused fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, as ordinary ops."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from porosx.capture.torchscript.symbolic import SymbolicWorld

aten = torch.ops.aten
_KEY_PADDING = 1


def multi_head_attention(
    world: SymbolicWorld,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    op = world.op

    def thirds(tensor: Tensor, dim: int) -> list[Tensor]:
        return [op(aten.slice.Tensor, tensor, dim, start, start + width) for start in (0, width, 2 * width)]

    def by_head(x: Tensor) -> Tensor:
        split = op(aten.reshape.default, x, [*x.shape[:2], heads, width // heads])
        return op(aten.transpose.int, split, 1, 2)

    if query is key and key is value:
        projected = thirds(op(aten.linear.default, query, qkv_weight, qkv_bias), 2)
    else:
        parts = zip((query, key, value), thirds(qkv_weight, 0), thirds(qkv_bias, 0), strict=True)
        projected = [op(aten.linear.default, *part) for part in parts]
    q, k, v = map(by_head, projected)
    if mask is not None:
        # The fused kernel hides a position wherever the mask is not zero, even a mask of floats.
        mask = mask if mask.dtype == torch.bool else op(aten.ne.Scalar, mask, 0)
        if mask_type == _KEY_PADDING and mask.ndim == 2:
            mask = op(aten.reshape.default, mask, [mask.shape[0], 1, 1, mask.shape[1]])
    weights = None
    if need_weights:
        scores = op(aten.matmul.default, q, op(aten.transpose.int, k, 2, 3))
        scores = op(aten.mul.Tensor, scores, 1 / math.sqrt(width // heads))
        if mask is not None:
            scores = op(aten.masked_fill.Scalar, scores, mask, -math.inf)
        weights = op(aten.softmax.int, scores, -1)
        mixed = op(aten.matmul.default, weights, v)
        weights = op(aten.mean.dim, weights, [1]) if average_weights else weights
    else:
        allowed = None if mask is None else op(aten.logical_not.default, mask)
        mixed = op(aten.scaled_dot_product_attention.default, q, k, v, allowed)
    merged = op(aten.reshape.default, op(aten.transpose.int, mixed, 1, 2), [*query.shape[:2], width])
    return op(aten.linear.default, merged, out_weight, out_bias), weights


def encoder_layer(
    world: SymbolicWorld,
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    op = world.op

    def attend(y: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(
            world, y, y, y, width, heads, *projections, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = op(
            aten.gelu.default if use_gelu else aten.relu.default,
            op(aten.linear.default, y, up_weight, up_bias),
        )
        return op(aten.linear.default, y, down_weight, down_bias)

    for block, *norm in ((attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        if norm_first:
            x = op(aten.add.Tensor, x, block(op(aten.layer_norm.default, x, [width], *norm, eps)))
        else:
            x = op(aten.layer_norm.default, op(aten.add.Tensor, x, block(x)), [width], *norm, eps)
    return x
