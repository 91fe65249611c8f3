"""Round a layer's weights, with a scale for each output channel."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from porosx.ir.quantization import Kernels, Rounding
from porosx.lowering.quantization.statistics import Inputs, in_blocks
from porosx.passes.quantize import Recipe

_LARGEST_BIAS = 2.0**26
"""In steps. It leaves room in 32 bits for the sum, and for a neighbour's scale."""
_DAMPING = 0.05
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
    if bias is not None and rounding.scaling == "static" and dtype == torch.int8:
        scale = scale.maximum(bias.abs() / rounding.scale / _LARGEST_BIAS)
    scale = scale.clamp(min=1e-15).reshape(-1, *[1] * (weight.ndim - 1))

    def nearest(steps: Tensor) -> Tensor:
        steps = steps.clamp(-top, top)
        return steps.round() if dtype == torch.int8 else steps.to(dtype).float()

    steps = weight / scale
    if inputs is None:
        return Recipe(nearest(steps).to(dtype).contiguous(), scale, bias, rounding, smoothing)
    sums, products = inputs.moments(smoothing)
    exact = in_blocks(steps.reshape(inputs.groups, len(weight) // inputs.groups, -1))
    whole = _with_feedback(exact, products, inputs.count, nearest)
    if bias is not None:  # It takes up the mean of what error is left.
        lost = (sums.unsqueeze(1) @ (exact - whole)).reshape(inputs.groups, -1, exact.shape[2]).sum(1)
        bias = bias + lost.flatten() / inputs.count * scale.flatten()
    whole = whole.reshape(inputs.groups, -1, exact.shape[2]).mT[..., : weight[0].numel()]
    return Recipe(whole.reshape(weight.shape).to(dtype).contiguous(), scale, bias, rounding, smoothing)


def _with_feedback(
    steps: Tensor, products: Tensor, count: int, nearest: Callable[[Tensor], Tensor]
) -> Tensor:
    """As in GPTQ, the weights of the inputs that follow make up for each input's rounding."""
    size = steps.shape[1]
    level = products.double().diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
    # Few rows say little, and are trusted that much less.
    damped = products / level + torch.eye(size, device=steps.device) * (_DAMPING + size / count)
    spread = torch.linalg.cholesky(torch.linalg.inv(damped.nan_to_num(0, 0, 0)), upper=True)
    spread = (spread / spread.diagonal(dim1=1, dim2=2).unsqueeze(2)).float().mT
    steps, errors = steps.clone(memory_format=torch.contiguous_format), torch.zeros_like(steps)
    for first in range(0, size, _COLUMNS_AT_ONCE):
        end = min(first + _COLUMNS_AT_ONCE, size)
        steps[:, first:end] -= spread[:, first:end, :first] @ errors[:, :first]
        for at in range(first, end):
            wanted = steps[:, at] - (spread[:, at : at + 1, first:at] @ errors[:, first:at])[:, 0]
            steps[:, at] = nearest(wanted)
            errors[:, at] = wanted - steps[:, at]
    return steps
