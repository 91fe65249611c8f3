"""What goes around an op's plain ONNX form where a runtime's kernel is right only on tame values.

A repair takes the plain translation and the op's arguments. ONNX leaves NaN unspecified in most ops, and the
runtimes' vector kernels drop it. Plans with repairs are still standard ONNX, which either runtime can load.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from onnx_ir import DataType, Value
from torch import fx

from porosx import ir
from porosx.engines.onnx.ops.limits import bare_name
from porosx.engines.onnx.ops.values import cast, is_nan, op, vector

Plain = Callable[..., Any]
Repair = Callable[..., Any]

_POOLS = [f"max_pool{axes}d" for axes in (1, 2, 3)]
_CLAMPS = ["relu", "relu6", "hardtanh", "hardsigmoid", "clamp", "clamp_min", "clamp_max"]
FUSED_WITH_CONVOLUTIONS = frozenset(_POOLS + _CLAMPS)
"""Left plain after a convolution, where a repair would undo fusion and the blocked layout."""
_WIDE = (torch.int32, torch.int64)
_PART_BITS = 22


def _number(x: Value, number: float) -> Value:
    return cast(number, x.dtype)


def _flags(condition: Value) -> Value:
    return op.Cast(condition, to=DataType.FLOAT)


def _pointwise(plain: Plain, *args: Any) -> Value:
    result = plain(*args)
    for x in args:
        if isinstance(x, Value) and not _is_literal(x):
            result = op.Where(is_nan(x), x, result)
    return result


def _is_literal(x: Value) -> bool:
    producer = x.producer()
    return producer is not None and producer.op_type == "Constant"


def _classes(x: Value, sign: int) -> Value:
    """2 for NaN, 0 for the infinity that loses to everything, else 1; all times `sign`."""
    loses = op.Equal(x, _number(x, -sign * math.inf))
    classes = op.Where(is_nan(x), _number(x, 2 * sign), op.Where(loses, _number(x, 0), _number(x, sign)))
    classes.dtype, classes.shape = x.dtype, x.shape
    return classes


def _restored(best: Value, kind: Value, x: Value, sign: int) -> Value:
    """The extreme of `x`, given that of its `_classes`. Kernels start from the least finite number."""
    best = op.Where(op.Equal(kind, _number(x, 0)), _number(x, -sign * math.inf), best)
    return op.Where(op.Equal(kind, _number(x, 2 * sign)), _number(x, math.nan), best)


def _extreme(sign: int, plain: Plain, x: Value, *args: Any) -> Any:
    """A maximum for a `sign` of 1, or a minimum; with its position, if the op gives that."""
    found, classes = plain(x, *args), plain(_classes(x, sign), *args)
    if isinstance(found, Value):
        return _restored(found, classes, x, sign)
    is_number = op.Equal(classes[0], _number(x, sign))
    return _restored(found[0], classes[0], x, sign), op.Where(is_number, found[1], classes[1])


def _has_nan(x: Value, dims: Any, keepdim: bool) -> Value:
    axes = None if dims in (None, []) else vector([dims] if isinstance(dims, int) else dims)
    return op.Greater(op.ReduceMax(_flags(is_nan(x)), axes, keepdims=int(keepdim)), 0.0)


def _position(sign: int, plain: Plain, x: Value, dim: int | None, keepdim: bool) -> Value:
    first_nan = plain(_classes(x, sign), dim, keepdim)
    return op.Where(_has_nan(x, dim, keepdim), first_nan, plain(x, dim, keepdim))


def _vector_norm(plain: Plain, x: Value, order: float, dims: Any, keepdim: bool, dtype: Any) -> Value:
    if order == 0:
        x, order = cast(cast(x, DataType.BOOL), x.dtype), 1
    if not math.isinf(order):
        return plain(x, order, dims, keepdim, dtype)
    size = op.Abs(x)
    size.dtype, size.shape = x.dtype, x.shape
    reduce = op.ReduceMax if order > 0 else op.ReduceMin
    axes = vector(dims) if dims else None
    return _extreme(1 if order > 0 else -1, lambda x: reduce(x, axes, keepdims=int(keepdim)), size)


def _scatter_reduce(
    plain: Plain, x: Value, dim: int, index: Value, source: Value, how: str, own: bool
) -> Value:
    result, sign = plain(x, dim, index, source, how, own), {"amax": 1, "amin": -1}.get(how)
    if sign is None:
        return result
    return _restored(result, plain(_classes(x, sign), dim, index, _classes(source, sign), how, own), x, sign)


def _logsumexp(plain: Plain, x: Value, dims: list[int], keepdim: bool) -> Value:
    return op.Where(_has_nan(x, dims, keepdim), _number(x, math.nan), plain(x, dims, keepdim))


def _softmax(plain: Plain, x: Value, dim: int, *args: Any) -> Value:
    """The kernel gives NaN only in the place of one, and PyTorch all along its row."""
    result = plain(x, dim, *args)
    total = op.ReduceSum(result, vector([dim]))
    return op.Where(is_nan(total), total, result)


def _ordered(axis: int, plain: Plain, x: Value, *args: Any) -> tuple[Value, Value]:
    """By keys in PyTorch's order, where NaN is above infinity. `args[axis]` is the dimension."""
    keys = op.Where(is_nan(x), _number(x, math.inf), op.Min(x, _number(x, torch.finfo(torch.float32).max)))
    keys.dtype, keys.shape = x.dtype, x.shape
    indices = plain(keys, *args)[1]
    return op.GatherElements(x, indices, axis=args[axis]), indices


def _sigmoid(plain: Plain, x: Value) -> Value:
    """The kernel's error is absolute, so that it gives 0 from -18 down."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), _number(x, 1)))


def _mean_of_none(plain: Plain, x: Value, *args: Any) -> Value:
    """The kernels give 0."""
    return op.Where(op.Equal(op.Size(x), cast(0, DataType.INT64)), _number(x, math.nan), plain(x, *args))


def _may_be_empty(node: fx.Node) -> bool:
    shapes = ir.shape_range(node)
    return shapes is None or 0 in shapes.min


def _whole_sum(plain: Plain, x: Value, *args: Any) -> Value:
    """The kernel adds in float64, which is exact on parts of few bits."""
    rest, base, sums = cast(x, DataType.INT64), cast(2**_PART_BITS, DataType.INT64), []
    for _ in range(math.ceil(64 / _PART_BITS)):
        higher = op.Div(rest, base)
        part = op.Sub(rest, op.Mul(higher, base))
        part.dtype, part.shape = DataType.INT64, x.shape
        sums.append(plain(part, *args))
        rest = higher
    total = functools.reduce(lambda high, low: op.Add(op.Mul(high, base), low), reversed(sums))
    return op.Cast(total, to=x.dtype)


_EVERYWHERE: dict[str, Repair] = {
    **dict.fromkeys(
        ["amax", "max", *_POOLS, *(f"{pool}_with_indices" for pool in _POOLS)], functools.partial(_extreme, 1)
    ),
    **dict.fromkeys(["amin", "min"], functools.partial(_extreme, -1)),
    "argmax": functools.partial(_position, 1),
    "argmin": functools.partial(_position, -1),
    "linalg_vector_norm": _vector_norm,
    "scatter_reduce": _scatter_reduce,
}
_ON_FLOATS: dict[str, dict[str, Repair]] = {
    "onnxruntime": _EVERYWHERE | {"sigmoid": _sigmoid},
    "openvino": {
        **_EVERYWHERE,
        **dict.fromkeys([*_CLAMPS, "celu", "exp", "maximum", "minimum"], _pointwise),
        **dict.fromkeys(["softmax", "_softmax", "special_softmax"], _softmax),
        **dict.fromkeys(["log_softmax", "_log_softmax", "special_log_softmax"], _softmax),
        "logsumexp": _logsumexp,
        "sort": functools.partial(_ordered, 0),
        "topk": functools.partial(_ordered, 1),
    },
}


def repair_of(node: fx.Node, runtime: str) -> Repair | None:
    name = bare_name(node)
    read = [tensor for used in node.all_input_nodes for tensor in ir.tensors(used)]
    if not any(tensor.is_floating_point() for tensor in read):
        wide = name == "sum" and ir.tensors(node)[0].dtype in _WIDE and read[0].dtype in _WIDE
        return _whole_sum if wide and runtime == "onnxruntime" else None
    if name in ("mean", "var") and _may_be_empty(node.all_input_nodes[0]):
        return _mean_of_none
    repair = _ON_FLOATS[runtime].get(name)
    # A gate needs no relative precision near 0, and a product spreads a NaN along its row by itself.
    if repair is _sigmoid and node.users and all(bare_name(user) == "mul" for user in node.users):
        return None
    return None if repair is _softmax and _only_multiplied(node) else repair


def _only_multiplied(node: fx.Node) -> bool:
    return bool(node.users) and all(ir.is_product(user) for user in node.users)
