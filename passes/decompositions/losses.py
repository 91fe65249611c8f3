"""Loss functions, which some models compute beside their predictions."""

from __future__ import annotations

import torch
from torch import Tensor

from porosx.passes.decompositions.table import decomposition

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)


def _reduced(loss: Tensor, reduction: int) -> Tensor:
    return loss.mean() if reduction == MEAN else loss.sum() if reduction == SUM else loss


@decomposition(aten.mse_loss, in_float=True)
def mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((x - target) ** 2, reduction)


@decomposition(aten.huber_loss, in_float=True)
def huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    error = (x - target).abs()
    return _reduced(torch.where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta)), reduction)


@decomposition(aten.smooth_l1_loss, in_float=True)
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return huber_loss(x, target, reduction, beta) / beta if beta else _reduced((x - target).abs(), reduction)


@decomposition(aten.soft_margin_loss, in_float=True)
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((-x * target).exp().log1p(), reduction)


@decomposition(aten.binary_cross_entropy, in_float=True)
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    loss = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    return _reduced(loss if weight is None else loss * weight, reduction)


@decomposition(aten.binary_cross_entropy_with_logits, in_float=True)
def binary_cross_entropy_with_logits(
    x: Tensor, target: Tensor, weight: Tensor | None, positive: Tensor | None, reduction: int
) -> Tensor:
    likelihood = torch.nn.functional.logsigmoid(x)
    loss = (1 - target) * x - (likelihood if positive is None else likelihood * ((positive - 1) * target + 1))
    return _reduced(loss if weight is None else loss * weight, reduction)


@decomposition(aten.nll_loss_nd, aten.nll_loss, aten.nll_loss2d, in_float=True)
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Tensor:
    axis = min(x.ndim - 1, 1)
    skipped = target == ignored
    classes = target.masked_fill(skipped, 0).long()
    loss = -x.gather(axis, classes.unsqueeze(axis)).squeeze(axis)
    share = torch.ones_like(loss) if weight is None else weight.take(classes)
    loss = (loss * share).masked_fill(skipped, 0)
    return (
        loss.sum() / share.masked_fill(skipped, 0).sum() if reduction == MEAN else _reduced(loss, reduction)
    )
