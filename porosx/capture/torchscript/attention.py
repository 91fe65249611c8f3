"""Decompositions of the fused fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from porosx.capture.torchscript.nodes import GraphBreak
from porosx.capture.torchscript.op_builder import OpBuilder
from porosx.utils.compat import tree_leaves

aten = torch.ops.aten
_KEY_PADDING = 1


def multi_head_attention(
    builder: OpBuilder,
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
    op = builder.op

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
    builder: OpBuilder,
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
    op = builder.op

    def attention(y: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return multi_head_attention(
            builder, y, y, y, width, heads, *projections, mask, False, False, mask_type
        )[0]

    def feed_forward(y: Tensor) -> Tensor:
        y = op(
            aten.gelu.default if use_gelu else aten.relu.default,
            op(aten.linear.default, y, up_weight, up_bias),
        )
        return op(aten.linear.default, y, down_weight, down_bias)

    for block, *norm in ((attention, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        if norm_first:
            x = op(aten.add.Tensor, x, block(op(aten.layer_norm.default, x, [width], *norm, eps)))
        else:
            x = op(aten.layer_norm.default, op(aten.add.Tensor, x, block(x)), [width], *norm, eps)
    return x


class NestedTensorRewriter:
    """`nn.TransformerEncoder` packs a batch whose padding is all at the end into a nested tensor.

    That gives the same as the masked, dense computation, except for zeros in the padding. So the batch
    is taken to be such a one, stays dense, and gets its zeros only if it really is.
    """

    def __init__(self, builder: OpBuilder) -> None:
        self._builder = builder
        self._checked = False
        self._packed: dict[int, tuple[Tensor, Tensor]] = {}

    def intercept(self, kind: str, args: list[Any]) -> Any:
        """The result of an op that makes or takes such a nested tensor; else `NotImplemented`."""
        op = self._builder.op
        if kind == "aten::_nested_tensor_from_mask_left_aligned":
            self._checked = True
            return True
        if kind == "aten::_nested_tensor_from_mask" and self._checked:
            self._checked = False
            return self._pack(op(aten.alias.default, args[0]), op(aten.logical_not.default, args[1]))
        if not self._packed or not any(id(leaf) in self._packed for leaf in tree_leaves(args)):
            return NotImplemented
        x, padded = self._packed.get(id(args[0]), (None, None))
        if kind == "aten::_transformer_encoder_layer_fwd" and padded is not None and args[-2] is None:
            masked: list[Any] = [*args[:-2], padded, _KEY_PADDING]
            return self._pack(encoder_layer(self._builder, *masked), padded)
        if kind == "aten::to_padded_tensor" and padded is not None and args[2] is not None:
            after_padding = op(aten.gt.Scalar, op(aten.cumsum.default, padded, 1), 0)
            at_end = op(aten.all.default, op(aten.eq.Tensor, after_padding, padded))
            blank = op(aten.unsqueeze.default, op(aten.logical_and.default, padded, at_end), 2)
            return op(aten.masked_fill.Scalar, x, blank, args[1])
        raise GraphBreak("it takes a nested tensor")

    def _pack(self, x: Tensor, padded: Tensor) -> Tensor:
        self._packed[id(x)] = x, padded
        return x
