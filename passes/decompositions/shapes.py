"""Ops that rearrange elements."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from porosx.passes.decompositions.table import decomposition

aten = torch.ops.aten


@decomposition(aten.diagonal.default)
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    matrices = x.movedim((first, second), (-2, -1))
    rows, columns = matrices.shape[-2:]
    top, left = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - top, columns - left), 0)
    places = torch.arange(length, device=x.device) * (columns + 1) + (top * columns + left)
    return matrices.flatten(-2).index_select(-1, places)


@decomposition(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    if source.shape[-1] == 0:
        return x
    matrices = x.movedim((first, second), (-2, -1))
    rows, columns = (torch.arange(size, device=x.device) for size in matrices.shape[-2:])
    by_row = source.to(x.dtype).index_select(-1, (rows + min(offset, 0)).clamp(0, source.shape[-1] - 1))
    result = torch.where(columns - rows.unsqueeze(1) == offset, by_row.unsqueeze(-1), matrices)
    return result.movedim((-2, -1), (first, second))


@decomposition(aten.diag_embed)
def diag_embed(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    size = x.shape[-1] + abs(offset)
    zeros = x.new_zeros(*x.shape[:-1], size, size)
    return diagonal_scatter(zeros, x, offset, -2, -1).movedim((-2, -1), (first, second))


@decomposition(aten.block_diag)
def block_diag(tensors: list[Tensor]) -> Tensor:
    blocks = [torch.atleast_2d(tensor) for tensor in tensors]
    widths = [block.shape[1] for block in blocks]
    return torch.cat(
        [functional.pad(b, (sum(widths[:n]), sum(widths[n + 1 :]))) for n, b in enumerate(blocks)]
    )


def _windows(length: int, size: int, step: int, dilation: int, device: torch.device) -> Tensor:
    """The positions that each sliding window covers, one window a row."""
    count = (length - dilation * (size - 1) - 1) // step + 1
    return (
        torch.arange(count, device=device).unsqueeze(1) * step + torch.arange(size, device=device) * dilation
    )


@decomposition(aten.unfold, aten.unfold_copy)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.expand(size)
    dim %= x.ndim
    windows = _windows(x.shape[dim], size, step, 1, x.device)
    return aten.index(x, [None] * dim + [windows]).movedim(dim + 1, -1)


@decomposition(aten.im2col)
def im2col(
    x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    rows, columns = (_windows(x.shape[a - 2], kernel[a], stride[a], dilation[a], x.device).T for a in (0, 1))
    return x[..., rows[:, None, :, None], columns[:, None, :]].flatten(-2).flatten(-4, -2)


@decomposition(aten.col2im, in_float=True)
def col2im(
    x: Tensor, size: list[int], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Tensor:
    """One axis at a time, each output adds up the few windows that cover it."""
    dtype = x.dtype
    counts = [(size[a] + 2 * padding[a] - dilation[a] * (kernel[a] - 1) - 1) // stride[a] + 1 for a in (0, 1)]
    x = x.reshape(*x.shape[:-2], x.shape[-2] // (kernel[0] * kernel[1]), *kernel, *counts).transpose(-3, -2)
    for axis in (1, 0):
        taps = torch.arange(kernel[axis], device=x.device)
        start = torch.arange(size[axis], device=x.device).unsqueeze(1) + padding[axis] - taps * dilation[axis]
        window = start // stride[axis]
        covers = (start % stride[axis] == 0) & (window >= 0) & (window < counts[axis])
        x = (
            x[..., taps, window.clamp(0, counts[axis] - 1)]
            .masked_fill(~covers, 0)
            .sum(-1)
            .movedim(-1, -2 - axis)
        )
    return x.to(dtype)


@decomposition(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: int, dim: int | None, *, output_size: Any = None) -> Tensor:
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.ndim)
    shape = [*x.shape[: dim + 1], repeats, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)


@decomposition(aten.meshgrid)
def meshgrid(tensors: list[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    axes = list(range(len(tensors)))
    if indexing == "xy" and len(axes) > 1:
        axes[:2] = 1, 0
    shape = [tensors[axis].numel() for axis in axes]
    return [
        tensor.reshape([size if axis == own else 1 for axis, size in enumerate(shape)]).expand(shape)
        for tensor, own in zip(tensors, axes, strict=True)
    ]


@decomposition(aten.linspace.default, declines="the result is integers")
def linspace(
    start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None, **storage: Any
) -> Tensor:
    """Each half counts from its own end, so that both ends are exact."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        return NotImplemented
    at = torch.arange(steps, dtype=torch.promote_types(dtype, torch.float32), device=device)
    last = at.new_full((), torch.sym_max(steps - 1, 1))
    step = at.new_full((), end - start) / last
    return torch.where(at < torch.sym_max(steps // 2, 1), at * step + start, (at - last) * step + end).to(
        dtype
    )
