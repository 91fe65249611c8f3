"""Shapes, copies, reductions and attention, where torch.onnx's functions cover only part of the op."""

from __future__ import annotations

import itertools
import math
import sys
from typing import Any

import torch
from onnx_ir import DataType, Value
from onnxscript.function_libs.torch_lib.ops.core import aten_slice_scatter
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from porosx.engines.onnx.ops.values import cast, is_float, op, sizes, translation, vector

aten = torch.ops.aten


@translation(aten.reshape, aten.view.default, aten._unsafe_view)
def reshape(x: Value, shape: list[Any]) -> Value:
    return op.Reshape(x, vector(shape), allowzero=1)


@translation(aten.squeeze)
def squeeze(x: Value, dims: int | list[int] | None = None) -> Value:
    shape = sizes(x)
    asked = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = [axis for axis in asked if shape and shape[axis] == 1]
    return op.Squeeze(x, vector(axes)) if axes else x


@translation(aten.cat, aten.concat, aten.concatenate)
def cat(parts: list[Value], dim: int) -> Value:
    # PyTorch lets an empty vector stand beside tensors of any rank.
    return op.Concat(*([part for part in parts if sizes(part) != [0]] or parts), axis=dim)


@translation(aten.copy)
def copy(target: Value, source: Any, non_blocking: bool) -> Value:
    return op.Expand(cast(source, target.dtype), op.Shape(target))


@translation(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(x: Value, share: float, train: bool) -> Value:
    """Only outside training: a random op never gets here."""
    return x


def never_negative(index: Value) -> Value:
    """A negative index becomes one past the end, which the runtime refuses."""
    past = cast(torch.iinfo(torch.int32).max, index.dtype)
    result = op.Where(op.Less(index, cast(0, index.dtype)), past, index)
    result.dtype, result.shape = index.dtype, index.shape
    return result


@translation(aten.index_copy.default)
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    rank = len(sizes(x))
    along = op.Reshape(never_negative(index), vector([-1 if n == dim % rank else 1 for n in range(rank)]))
    return op.ScatterElements(x, op.Expand(along, op.Shape(source)), source, axis=dim)


@translation(aten.slice_scatter.default)
def slice_scatter(x: Value, source: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    """torch.onnx's form transposes both tensors, and the result."""
    source, start, axis = cast(source, x.dtype), 0 if start is None else start, dim % len(sizes(x))
    if isinstance(step, Value) or step != 1:
        return aten_slice_scatter(x, source, dim, start, end, step)
    before = op.Slice(x, [0], vector([start]), [axis])
    past = op.Add(*(op.Shape(one, start=axis, end=axis + 1) for one in (before, source)))
    return op.Concat(before, source, op.Slice(x, past, [sys.maxsize], [axis]), axis=axis)


@translation(aten.amax)
def amax(x: Value, dims: list[int], keepdim: bool) -> Value:
    return op.ReduceMax(x, vector(dims) if dims else None, keepdims=int(keepdim))


@translation(aten.amin)
def amin(x: Value, dims: list[int], keepdim: bool) -> Value:
    return op.ReduceMin(x, vector(dims) if dims else None, keepdims=int(keepdim))


@translation(torch.ops.prims.var.default)
def var(x: Value, dims: list[int] | None, correction: float | None, output_dtype: Any) -> Value:
    axes = vector(dims or list(range(len(sizes(x)))))
    centred = op.Sub(x, op.ReduceMean(x, axes))
    result = op.ReduceMean(op.Mul(centred, centred), axes, keepdims=0)
    if correction == 0:
        return result
    count = op.ReduceProd(op.Cast(op.Gather(op.Shape(x), axes), to=x.dtype), keepdims=0)
    freedom = op.Sub(count, cast(1 if correction is None else correction, x.dtype))
    return op.Mul(result, op.Div(count, op.Max(freedom, cast(0, x.dtype))))


def pieces(x: Value, dim: int, lengths: list[Any]) -> list[Value]:
    """A split whose places vary. The last piece takes the rest."""
    ends = list(itertools.accumulate((cast(one, DataType.INT64) for one in lengths[:-1]), op.Add))
    bounds = [vector([one]) for one in (0, *ends, sys.maxsize)]
    return [op.Slice(x, start, end, [dim]) for start, end in itertools.pairwise(bounds)]


def split(x: Value, size: Any, dim: int, count: int) -> list[Value]:
    return pieces(x, dim, size if isinstance(size, list) else [size] * count)


def chunk(x: Value, chunks: int, dim: int, count: int) -> list[Value]:
    """It may give fewer pieces than `chunks`, which ONNX's own split cannot."""
    length = op.Add(op.Gather(op.Shape(x), dim), cast(chunks - 1, DataType.INT64))
    return split(x, op.Div(length, cast(chunks, DataType.INT64)), dim, count)


VARYING_SPLITS = {aten.split: split, aten.split_with_sizes: split, aten.chunk: chunk}


@translation(aten.scaled_dot_product_attention)
def attention(query: Value, key: Value, value: Value, mask: Value | None, *settings: Any) -> Value:
    _, is_causal, scale, enable_gqa = settings
    width = sizes(query)[-1]
    if mask is not None and not is_float(mask):  # The function would search all of the scores for NaN.
        shape, mask = mask.shape, op.Where(mask, cast(0, query.dtype), cast(-math.inf, query.dtype))
        mask.shape, mask.dtype = shape, query.dtype
    if width and not (is_causal or enable_gqa or isinstance(scale, Value)):
        # The function copies the keys to scale them. And it transposes by reshaping, which hides a dynamic
        # shape from `fused_attention`.
        *batch, rows, columns = range(len(sizes(key)))
        scaled = op.Mul(query, cast(width**-0.5 if scale is None else scale, query.dtype))
        scores = op.MatMul(scaled, op.Transpose(key, perm=[*batch, columns, rows]))
        result = op.MatMul(op.Softmax(scores if mask is None else op.Add(scores, mask), axis=-1), value)
    else:
        result = aten_scaled_dot_product_attention(query, key, value, mask, *settings)
    if mask is None:
        return result
    # PyTorch gives zeros for a row that is masked throughout, and a plain softmax gives NaN.
    infinite = op.Cast(op.IsInf(mask, detect_positive=0), to=DataType.FLOAT)
    hidden = op.Greater(op.ReduceMin(infinite, [-1]), 0.0)
    return op.Where(hidden, cast(0, query.dtype), result)
