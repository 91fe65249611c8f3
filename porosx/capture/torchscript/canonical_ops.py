"""Canonicalisation: rewrites the ops peculiar to scripts and traces into those that the compiler knows.

A rule takes the op's arguments in the order of its schema, and returns `NotImplemented` to leave it as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from porosx import ir
from porosx.capture.torchscript import attention, nodes
from porosx.capture.torchscript.nodes import GraphBreak
from porosx.capture.torchscript.op_builder import OpBuilder
from porosx.capture.torchscript.primitives import plain
from porosx.utils.compat import tree_leaves

aten = torch.ops.aten
_VARYING_PIECES = "the number of its results depends on a size that varies"


def canonicalize(builder: OpBuilder, op: ir.OpOverload, args: list[Any]) -> Any:
    name = op._schema.name.removeprefix("aten::")
    rule = _RULES.get(f"{name}.{op._overloadname}") or _RULES.get(name)
    return rule(builder, *args) if rule else NotImplemented


def _convolution(
    builder: OpBuilder,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *backend_flags: bool,
) -> Tensor:
    rank = weight.ndim - 2
    if not transposed:
        op = getattr(aten, f"conv{rank}d").default
        return builder.op(op, x, weight, bias, stride, padding, dilation, groups)
    op = aten.conv_transpose1d.default if rank == 1 else getattr(aten, f"conv_transpose{rank}d").input
    return builder.op(op, x, weight, bias, stride, padding, output_padding, groups, dilation)


def _padded_convolution(builder: OpBuilder, x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return builder.op(getattr(aten, f"conv{weight.ndim - 2}d").padding, x, weight, *rest)


def _literal(builder: OpBuilder, data: Any, dtype: int | None, device: Any, *requires_grad: bool) -> Any:
    if isinstance(data, Tensor):
        return builder.op(aten.to.dtype_layout, data, dtype=dtype, device=device)
    leaves = tree_leaves(data)
    if any(isinstance(leaf, Tensor) for leaf in leaves):
        raise GraphBreak("it reads the value of a tensor")
    if not any(isinstance(leaf, ir.SYMBOLIC) for leaf in leaves):
        with builder.fakes.suspended():
            real = torch.tensor(data, dtype=None if dtype is None else nodes.dtype_of(dtype), device=device)
        # Each call makes a new tensor, which the model may write to.
        return builder.op(aten.clone.default, builder.lift(real))
    if dtype is None:
        is_float, is_bool = (
            isinstance(leaves[0], kind) for kind in (float | torch.SymFloat, bool | torch.SymBool)
        )
        dtype = nodes.dtype_code(
            torch.get_default_dtype() if is_float else torch.bool if is_bool else torch.int64
        )
    if isinstance(data, list):
        return builder.op(aten.stack.default, [_literal(builder, item, dtype, device) for item in data])
    tensor = builder.op(aten.scalar_tensor.default, data, dtype=dtype, device=device or torch.device("cpu"))
    if isinstance(data, torch.SymInt) and tensor.dtype == torch.int64:
        builder.constants.add_number(tensor, data)
    return tensor


def _slice(builder: OpBuilder, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Any:
    """Where a bound is inside the tensor at some sizes only, clamp it, so that one graph serves them all."""
    size = plain(x.shape[dim]) if x.ndim and isinstance(dim, int) else 0
    decide = builder.fakes.sizes.decide

    def clamped(bound: Any) -> Any:
        if bound is None or (isinstance(bound, int) and bound >= 2**62):
            return bound
        if decide(bound >= 0) and decide(bound <= size) is None:
            return torch.sym_min(bound, size)
        if decide(bound < 0) and decide(bound + size >= 0) is None:
            return torch.sym_max(bound + size, 0)
        return bound

    return builder.op(aten.slice.Tensor, x, dim, clamped(start), clamped(end), step)


def _unbind(builder: OpBuilder, x: Tensor, dim: int) -> Any:
    if not isinstance(plain(x.shape[dim]), int):
        raise GraphBreak(_VARYING_PIECES)
    return NotImplemented


def _split(builder: OpBuilder, x: Tensor, size: Any, dim: int) -> Any:
    if isinstance(size, list):
        return builder.op(aten.split_with_sizes.default, x, size, dim)
    pieces = builder.fakes.sizes.span(plain((x.shape[dim] + size - 1) // size))
    if pieces.min != pieces.max:
        raise GraphBreak(_VARYING_PIECES)
    return NotImplemented


def _is_global(builder: OpBuilder, x: Tensor, rank: int, kernel: list[Any], padding: list[Any]) -> bool:
    """`avg_pool2d(x, x.shape[2:])` takes only a fixed kernel, but means global pooling."""
    if all(isinstance(size, int) for size in kernel) or any(padding):
        return False
    sizes = zip(x.shape[-rank:], kernel * (rank // len(kernel)), strict=True)
    return all(builder.fakes.sizes.decide(size == window) for size, window in sizes)


def _average_pool(
    rank: int, builder: OpBuilder, x: Tensor, kernel: Any, _: Any, padding: Any, *rest: Any
) -> Any:
    divisor_override = rest[2:]
    if any(divisor_override) or not _is_global(builder, x, rank, kernel, padding):
        return NotImplemented
    return builder.op(getattr(aten, f"adaptive_avg_pool{rank}d").default, x, [1] * rank)


def _max_pool(
    rank: int,
    builder: OpBuilder,
    x: Tensor,
    kernel: Any,
    _: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Any:
    if set(dilation) != {1} or not _is_global(builder, x, rank, kernel, padding):
        return NotImplemented
    return builder.op(aten.amax.default, x, list(range(-rank, 0)), True)


def _as_strided(builder: OpBuilder, *args: Any) -> Any:
    raise GraphBreak("it relies on how its input lies in memory")


def _shape_as_tensor(builder: OpBuilder, x: Tensor) -> Tensor:
    return _literal(builder, [plain(size) for size in x.shape], nodes.dtype_code(torch.int64), None)


_RULES: dict[str, Callable[..., Any]] = {
    "_convolution": _convolution,
    "convolution": _convolution,
    "_convolution_mode": _padded_convolution,
    "tensor": _literal,
    "as_tensor": _literal,
    "slice.Tensor": _slice,
    "unbind.int": _unbind,
    "split": _split,
    "as_strided": _as_strided,
    "_shape_as_tensor": _shape_as_tensor,
    "_native_multi_head_attention": attention.multi_head_attention,
    "_transformer_encoder_layer_fwd": attention.encoder_layer,
    **{f"avg_pool{rank}d": functools.partial(_average_pool, rank) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": functools.partial(_max_pool, rank) for rank in (1, 2, 3)},
}
