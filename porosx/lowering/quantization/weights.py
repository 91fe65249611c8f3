"""Round a layer's weights, with a scale for each output channel."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from porosx.ir.quantization import PAIR_TOP, Kernels, Rounding, pair_sums
from porosx.lowering.quantization.statistics import Inputs
from porosx.passes.quantize import Recipe

_LARGEST_BIAS = 2.0**26
"""In steps. It leaves room in 32 bits for the sum, and for a neighbour's scale."""
_DAMPING = 0.01
_COLUMNS_AT_ONCE = 16


def rounded(
    weight: Tensor,
    bias: Tensor | None,
    rounding: Rounding,
    kernels: Kernels,
    inputs: Inputs | None = None,
    smoothing: Tensor | None = None,
) -> Recipe:
    """Each to the nearest; or with `inputs`, so that the errors cancel on such inputs."""
    weight = weight if smoothing is None else weight / smoothing
    dtype, top = (torch.float8_e4m3fn, 448) if rounding.format == "fp8" else (torch.int8, kernels.weight_top)
    scale = weight.flatten(1).abs().amax(1) / top
    if kernels.paired:
        scale = scale.maximum(pair_sums(weight).abs().amax(1) / PAIR_TOP)
    if bias is not None and rounding.scaling == "static" and dtype == torch.int8:
        scale = scale.maximum(bias.abs() / rounding.scale / _LARGEST_BIAS)
    scale = scale.clamp(min=1e-15).reshape(-1, *[1] * (weight.ndim - 1))

    def nearest(steps: Tensor) -> Tensor:
        steps = steps.clamp(-top, top)
        return steps.round() if dtype == torch.int8 else steps.to(dtype).float()

    steps = weight / scale
    if inputs is None:
        whole = nearest(steps)
    else:
        sums, products = inputs.moments(smoothing)
        exact = inputs.in_blocks(steps.reshape(inputs.groups, len(weight) // inputs.groups, -1))
        # The bias takes up the mean of what error is left, so only how the inputs vary counts.
        products = products - (bias is not None) * sums.unsqueeze(2) * (sums / inputs.count).unsqueeze(1)
        whole = _with_feedback(exact, products, inputs.count, nearest)
        if bias is not None:
            lost = (sums.unsqueeze(1) @ (exact - whole)).reshape(inputs.groups, -1, exact.shape[2]).sum(1)
            bias = bias + lost.flatten() / inputs.count * scale.flatten()
        whole = whole.reshape(inputs.groups, -1, exact.shape[2]).mT[..., : weight[0].numel()]
        whole = whole.reshape(weight.shape)
    whole = _within_pairs(whole) if kernels.paired else whole
    return Recipe(whole.to(dtype).contiguous(), scale, bias, rounding, smoothing)


def _within_pairs(steps: Tensor) -> Tensor:
    """Rounding may have taken a pair just past its limit. The two give up a half of the excess each."""
    sums, last = pair_sums(steps), steps.movedim(1, -1)
    half = (sums - sums.clamp(-PAIR_TOP, PAIR_TOP)) / 2
    excess = torch.stack([half.floor(), half.ceil()], 2).flatten(1)[:, : steps[0].numel()]
    return (last - excess.reshape(last.shape)).movedim(-1, 1)


def _with_feedback(
    steps: Tensor, products: Tensor, count: int, nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    """As in GPTQ, from the largest input on, the weights of those that follow make up for its rounding."""
    size, order = steps.shape[1], products.diagonal(dim1=1, dim2=2).argsort(1, descending=True).unsqueeze(2)
    products = products.take_along_dim(order, 1).take_along_dim(order.mT, 2)
    level = products.double().diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    # Few rows say little, and are trusted that much less.
    identity = torch.eye(size, device=steps.device)
    damped = products / level + identity * (_DAMPING + size / count)
    inverse, singular = torch.linalg.inv_ex(damped.nan_to_num(0, 0, 0))
    spread, indefinite = torch.linalg.cholesky_ex(inverse, upper=True)
    # Of inputs that hardly vary only rounding errors are left. Their weights go to the nearest step.
    spread = spread.where(((singular == 0) & (indefinite == 0))[:, None, None], identity)
    spread = (spread / spread.diagonal(dim1=1, dim2=2).unsqueeze(2)).float().mT
    steps, errors = steps.take_along_dim(order, 1).contiguous(), steps.new_zeros(steps.shape)
    for first in range(0, size, _COLUMNS_AT_ONCE):
        end = min(first + _COLUMNS_AT_ONCE, size)
        steps[:, first:end] -= spread[:, first:end, :first] @ errors[:, :first]
        for at in range(first, end):
            wanted = steps[:, at] - (spread[:, at : at + 1, first:at] @ errors[:, first:at])[:, 0]
            steps[:, at] = nearest(wanted)
            errors[:, at] = wanted - steps[:, at]
    return steps.take_along_dim(order.argsort(1), 1)
