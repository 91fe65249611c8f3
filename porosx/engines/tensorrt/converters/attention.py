"""Attention, as the two products around a softmax that TensorRT fuses into one kernel."""

from __future__ import annotations

import math

import torch
from torch import fx

from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import (
    fakes,
    uses_extra_results,
)
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.slow_cases import is_long_attention
from porosx.engines.tensorrt.value import Operand, Size, Value

aten = torch.ops.aten


def _log_softmax(net: Network, x: Value) -> Value:
    shifted = x - net.reduce("MAX", x, [-1], keepdim=True)
    return shifted - net.log(net.reduce("SUM", net.exp(shifted), [-1], keepdim=True))


def has_dropout(node: fx.Node) -> str | None:
    return "its dropout is random" if fakes(node)["dropout_p"] != 0 else None


def _shared_heads(net: Network, x: Value, heads: Size) -> Value:
    """Each key or value head repeated for the query heads of its group."""
    if x.size(-3) == heads:
        return x
    batch, matrix = x.shape[:-3], x.shape[-2:]
    repeated = net.expand(net.unsqueeze(x, -3), [*batch, x.size(-3), heads // x.size(-3), *matrix])
    return net.reshape(repeated, [*batch, heads, *matrix])


def _bias(net: Network, mask: Value, dtype: torch.dtype) -> Value:
    """A mask as a term to add. It is finite: a fused kernel takes the softmax block by block."""
    lowest = -3e4 if dtype == torch.float16 else -1e30
    if mask.dtype == torch.bool:
        return net.where(mask, net.cast(0, dtype), net.cast(lowest, dtype))
    if mask.constant is not None:
        return net.constant(mask.constant.clamp(min=lowest), dtype)
    return net.maximum(mask, lowest).to(dtype)


def _open_rows(net: Network, mask: Value) -> Value | None:
    """Which queries may attend to any key; None if all surely do."""
    if mask.constant is not None:
        allowed = mask.constant if mask.dtype == torch.bool else mask.constant != -math.inf
        if allowed.any(-1).all():
            return None
    keys = mask if mask.dtype == torch.bool else mask.ne(-math.inf)
    return net.reduce("MAX", keys.to(torch.float32), [-1], keepdim=True) > 0


@converter(aten.scaled_dot_product_attention, unless=has_dropout, tf32=True)
def attention(
    net: Network,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = (_shared_heads(net, x, query.size(-3)) for x in (key, value))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    # Scaling first keeps the scores within the range of float16.
    scores = net.matmul(query * scale, key, transpose_b=True)
    rows = None
    if is_causal:
        causal = net.unsqueeze(net.arange(query.size(-2)) + 1, 1) > net.arange(key.size(-2))
        if mask is not None:
            mask = net.where(causal, mask, False if mask.dtype == torch.bool else -math.inf)
        else:
            scores = scores + _bias(net, causal, scores.dtype)
    if mask is not None:
        scores, rows = scores + _bias(net, mask, scores.dtype), _open_rows(net, mask)
    if (is_causal or mask is not None) and library.is_rtx() and is_long_attention(net.node):
        # With no division in it, TensorRT does not take this for a softmax.
        result = net.exp(_log_softmax(net, net.fence(scores.widened()))).to(value.dtype) @ value
    else:
        result = net.softmax(scores, -1) @ value
    return result if rows is None else net.where(rows, result, 0)


@converter(
    aten._scaled_dot_product_flash_attention_for_cpu, unless=[has_dropout, uses_extra_results], tf32=True
)
def flash_attention_for_cpu(
    net: Network,
    query: Value,
    key: Value,
    value: Value,
    dropout: float,
    is_causal: bool,
    mask: Value | None,
    scale: Operand | None,
) -> list[Value | None]:
    return [attention(net, query, key, value, mask, dropout, is_causal, scale, enable_gqa=True), None]


@converter(aten._scaled_dot_product_efficient_attention, unless=[has_dropout, uses_extra_results], tf32=True)
def efficient_attention(
    net: Network,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    compute_log_sumexp: bool,
    dropout: float,
    is_causal: bool,
    scale: Operand | None,
) -> list[Value | None]:
    return [attention(net, query, key, value, mask, dropout, is_causal, scale), None, None, None]
