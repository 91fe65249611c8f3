"""Element-wise ops."""

from __future__ import annotations

import torch
from torch import Tensor

from porosx.passes.decompositions.table import LARGE, decomposition, is_small

aten = torch.ops.aten


@decomposition(aten.heaviside)
def heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(values.dtype))


@decomposition(aten.isposinf)
def isposinf(x: Tensor) -> Tensor:
    return x == torch.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@decomposition(aten.isneginf)
def isneginf(x: Tensor) -> Tensor:
    return x == -torch.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)


@decomposition(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    """Only its reciprocal tells -0.0 from 0.0. NaN counts as positive."""
    return (x < 0) | ((x == 0) & (x.reciprocal() < 0)) if x.is_floating_point() else x < 0


@decomposition(aten.angle, in_float=True)
def angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * torch.pi)


@decomposition(aten.isclose)
def isclose(x: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    close = x == other
    if equal_nan:
        close = close | (x.isnan() & other.isnan())
    if not rtol and not atol:
        return close
    if not x.is_floating_point():
        x, other = x.float(), other.float()
    error = (x - other).abs()
    return close | (error.isfinite() & (error <= atol + (rtol * other).abs()))


@decomposition(aten.isin.Tensor_Tensor, declines=LARGE)
def isin(x: Tensor, tests: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    if not is_small(x.numel(), tests.numel()):
        return NotImplemented
    found = (x.unsqueeze(-1) == tests.flatten()).any(-1)
    return ~found if invert else found


@decomposition(aten.special_entr, in_float=True)
def entropy(x: Tensor) -> Tensor:
    x = x if x.is_floating_point() else x.float()
    return torch.where(x < 0, -torch.inf, torch.where(x == 0, 0.0, -x * x.log()))


@decomposition(aten.special_ndtr, in_float=True)
def normal_distribution(x: Tensor) -> Tensor:
    return (1 + torch.erf(x * 0.5**0.5)) * 0.5


@decomposition(aten.ldexp.Tensor, in_float=True)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * torch.pow(2.0, exponent)
