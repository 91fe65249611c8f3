"""Reductions, scans and order statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from porosx.passes.decompositions.indexing import positions
from porosx.passes.decompositions.table import LARGE, MAX_INTERMEDIATE, decomposition, is_small

aten = torch.ops.aten


@decomposition(aten.aminmax)
def aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    dims = [] if dim is None else [dim]
    return x.amin(dims, keepdim), x.amax(dims, keepdim)


@decomposition(aten.var_mean.correction)
def var_mean(x: Tensor, dim: Any, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


@decomposition(aten.std_mean.correction)
def std_mean(x: Tensor, dim: Any, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return aten.std.correction(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


@decomposition(aten.nansum)
def nansum(x: Tensor, dim: Any, keepdim: bool, *, dtype: torch.dtype | None = None) -> Tensor:
    return aten.sum.dim_IntList(x.masked_fill(x.isnan(), 0), dim, keepdim, dtype=dtype)


@decomposition(aten.count_nonzero.default, aten.count_nonzero.dim_IntList)
def count_nonzero(x: Tensor, dim: Any) -> Tensor:
    return (x != 0).sum(dim)


@decomposition(
    aten.norm.Scalar, aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dtype, aten.norm.ScalarOpt_dim_dtype
)
def norm(x: Tensor, order: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim, dtype=dtype)


@decomposition(aten.dist, in_float=True)
def dist(x: Tensor, other: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(x - other, order)


@decomposition(aten.renorm, in_float=True)
def renorm(x: Tensor, order: float, dim: int, most: float) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim % x.ndim]
    size = torch.linalg.vector_norm(x, order, others, keepdim=True)
    return x * torch.where(size > most, most / (size + 1e-7), 1.0)


@decomposition(aten.trace)
def trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


def _scan(combine: Callable[..., list[Tensor]], dim: int, *parts: Tensor) -> list[Tensor]:
    """Running results of an associative `combine(*earlier, *later)`. Each step doubles their reach."""
    results, reach = list(parts), 1
    while parts[0].ndim and not statically_known_true(reach >= parts[0].shape[dim]):
        if reach > MAX_INTERMEDIATE:
            raise NotImplementedError("the length has no bound")
        source = torch.arange(parts[0].shape[dim], device=parts[0].device) - reach
        inside = (source >= 0).reshape(-1, *[1] * (parts[0].ndim - 1 - dim % parts[0].ndim))
        earlier = [result.index_select(dim, source.clamp(min=0)) for result in results]
        combined = combine(*earlier, *results)
        results = [torch.where(inside, new, old) for new, old in zip(combined, results, strict=True)]
        reach *= 2
    return results


@decomposition(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return _scan(lambda a, b: [a * b], dim, x.to(dtype).to(wide))[0].to(dtype)


@decomposition(aten.logcumsumexp.default, in_float=True)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _scan(lambda a, b: [torch.logaddexp(a, b)], dim, x)[0]


def _running_extreme(x: Tensor, dim: int, beats: Callable[[Tensor, Tensor], Tensor]) -> list[Tensor]:
    """A tie goes to the later element, and so does a NaN."""

    def combine(earlier: Tensor, earlier_at: Tensor, later: Tensor, later_at: Tensor) -> list[Tensor]:
        wins = beats(later, earlier) | later.isnan()
        return [torch.where(wins, later, earlier), torch.where(wins, later_at, earlier_at)]

    return _scan(combine, dim, x, positions(x, dim).expand(x.shape))


@decomposition(aten.cummax.default)
def cummax(x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, torch.ge)


@decomposition(aten.cummin.default)
def cummin(x: Tensor, dim: int) -> list[Tensor]:
    return _running_extreme(x, dim, torch.le)


@decomposition(aten.kthvalue.default)
def kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> list[Tensor]:
    if not x.ndim:
        return [x, positions(x, dim)]
    return [
        part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in x.topk(k, dim, False)
    ]


def _ranked(x: Tensor, rank: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """The value that would be at `rank` if `x` were sorted, and where it is."""
    if not x.ndim:
        return [x, positions(x, dim)]
    found = [part.gather(dim, rank) for part in x.sort(dim=dim, stable=True)]
    return found if keepdim else [part.squeeze(dim) for part in found]


@decomposition(aten.nanmedian.dim)
def nanmedian_along(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    return _ranked(x, (numbers - 1).clamp(min=0) // 2, dim, keepdim)


@decomposition(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    """NaNs sort last, so the first one's rank is the count of the other elements."""
    numbers = (~x.isnan()).sum(dim, keepdim=True)
    return _ranked(x, torch.where(x.isnan().any(dim, True), numbers, (numbers - 1) // 2), dim, keepdim)


@decomposition(aten.nanmedian.default)
def nanmedian(x: Tensor) -> Tensor:
    return nanmedian_along(x.flatten(), 0, False)[0]


@decomposition(aten.median.default)
def median(x: Tensor) -> Tensor:
    return median_along(x.flatten(), 0, False)[0]


def _count_below(edges: Tensor, x: Any, right: bool, out_int32: bool) -> Tensor:
    """Negated comparisons, so that NaN falls after every edge."""
    if isinstance(x, Tensor):
        if not is_small(x.numel(), edges.shape[-1]):
            return NotImplemented
        x, edges = x.unsqueeze(-1), edges.unsqueeze(-2) if edges.ndim > 1 else edges
    return (~(edges > x if right else edges >= x)).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposition(aten.bucketize.Tensor, declines=LARGE)
def bucketize(x: Tensor, edges: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    return _count_below(edges, x, right, out_int32)


@decomposition(aten.searchsorted.Tensor, aten.searchsorted.Scalar, declines=LARGE)
def searchsorted(
    edges: Tensor,
    x: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A count does not depend on the order of the edges, so `sorter` is not needed."""
    return _count_below(edges, x, right or side == "right", out_int32)
