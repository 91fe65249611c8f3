"""Products and distances."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from porosx.passes.decompositions.table import LARGE, decomposition, is_small

aten = torch.ops.aten


@decomposition(aten.linalg_cross, in_float=True)
def cross(x: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return x.roll(-1, dim) * other.roll(1, dim) - x.roll(1, dim) * other.roll(-1, dim)


@decomposition(aten.addr, in_float=True)
def addr(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if x.dtype == left.dtype == right.dtype == torch.bool:
        alpha, beta = bool(alpha), bool(beta)
    product = left.unsqueeze(1) * right * alpha
    return product + x * beta if beta else product


@decomposition(aten.addbmm)
def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


@decomposition(aten.bilinear)
def bilinear(x: Tensor, other: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    partial = torch.nn.functional.linear(other, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (partial * x.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


@decomposition(aten.cdist, aten._cdist_forward, in_float=True, declines=LARGE)
def cdist(x: Tensor, other: Tensor, order: float, compute_mode: int | None) -> Tensor:
    differences = x.unsqueeze(-2) - other.unsqueeze(-3)
    return (
        torch.linalg.vector_norm(differences, order, differences.ndim - 1)
        if is_small(differences.numel())
        else NotImplemented
    )


@decomposition(aten.cosine_similarity, in_float=True)
def cosine_similarity(x: Tensor, other: Tensor, dim: int, eps: float) -> Tensor:
    x, other = (
        part / torch.linalg.vector_norm(part, 2, dim, keepdim=True).clamp(min=eps)
        for part in torch.broadcast_tensors(x, other)
    )
    return (x * other).sum(dim)
