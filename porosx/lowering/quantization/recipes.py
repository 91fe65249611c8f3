"""From a layer's weights and statistics to its recipes, the fastest first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.ir.quantization import Kernels, Rounding
from porosx.lowering.quantization.statistics import Inputs, Ranges, spanning
from porosx.lowering.quantization.weights import rounded
from porosx.passes.editing import CONVOLUTIONS
from porosx.passes.quantizable import CLAMPS, Quantizable
from porosx.passes.quantize import POOLS, Recipe

_STRENGTHS = (0.25, 0.5, 0.75)
"""How much of the spread between input channels smoothing moves into the weights."""
_WORTH_SMOOTHING = 0.8
"""It may cost a pass over the input, so it must bring the squared error down to this share."""
_SAMPLED_CHANNELS = 256
_WITHIN_REACH = 0.95
"""A fixed range expects each channel to go as far as this quantile of the channels has. Where features are
sparse, as after GELU, the next input fires other channels than calibration did."""


class Option(NamedTuple):
    """One way to quantise a layer."""

    recipe: Recipe
    error: float = 1.0
    """The squared error of the layer's own result. It only compares the options of one layer."""

    def __str__(self) -> str:
        scaling, group = self.recipe.input.scaling, self.recipe.input.group
        if group:
            return f"its kernel rounds each {group} input channels as it runs"
        words = {"none": "weights alone", "static": "calibrated input", "token": "input scaled by token"}
        smoothed, weight = self.recipe.smoothing is not None, self.recipe.weight
        narrow = weight.dtype == torch.int8 and int(weight.abs().max()) <= 64
        return words[scaling] + ", 7-bit weights" * narrow + ", smoothed" * smoothed


def for_weights(layer: Quantizable, given: Inputs | None, kernels: Kernels) -> Option:
    rounding = Rounding(scaling="token", group=kernels.group) if kernels.group else Rounding()
    return Option(rounded(layer.weight, layer.bias, rounding, kernels, given))


def for_convolution(
    uses: Sequence[Quantizable], given: Inputs, result: Ranges, format: str, kernels: Kernels
) -> Option:
    def rounding(ranges: Ranges, values: Iterable[fx.Node]) -> Rounding:
        return ranges.best_rounding(format, kernels.signed and any(map(_gets_padded, values)))

    layer = uses[-1]
    recipe = rounded(layer.weight, layer.bias, rounding(given, (one.input for one in uses)), kernels, given)
    output = rounding(result, (one.node for one in uses)) if kernels.chained else None
    return Option(dataclasses.replace(recipe, output=output))


def _gets_padded(value: fx.Node) -> bool:
    """Whether a convolution with padding reads it, or what keeps its rounding."""
    for user in value.users:
        if (name := ir.op_name(user)) in CONVOLUTIONS:
            padding = ir.arguments(user)["padding"]
            if padding != "valid" and (padding if isinstance(padding, int) else any(padding)):
                return True
        elif (name in CLAMPS or name in POOLS) and _gets_padded(user):
            return True
    return False


def for_linears(
    layers: Sequence[Quantizable], given: Inputs, format: str, kernels: Kernels, scalings: Sequence[str]
) -> list[list[Option]]:
    """For layers that read one value. They are smoothed alike, so that it is rounded only once."""
    weights = [layer.weight for layer in layers]
    columns = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
    some = torch.cat([weight[:: -(-len(weight) // _SAMPLED_CHANNELS)] for weight in weights])
    exact = given.sample @ some.T

    low = given.low.minimum(given.low.quantile(1 - _WITHIN_REACH))
    high = given.high.maximum(given.high.quantile(_WITHIN_REACH))

    def rounding(scaling: str, factor: Tensor | None) -> Rounding:
        by = 1.0 if factor is None else factor
        room = 1 + 2 / math.sqrt(given.count)  # The fewer rows were seen, the further the next may go.
        ends = room * float((low * by).min()), room * float((high * by).max())
        return spanning(format, *ends) if scaling == "static" else Rounding(format, scaling)

    def error(scaling: str, factor: Tensor | None) -> float:
        result = rounded(some, None, rounding(scaling, factor), kernels, None, factor).run(
            layers[0], given.sample
        )
        # Row by row, or a few tokens with huge values would be all that counts.
        return float(((result - exact).square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).mean())

    found: list[list[Option]] = [[] for _ in layers]
    for scaling in scalings:
        peaks = high.abs().maximum(low.abs()) if scaling == "static" else given.peaks
        factors = [None, *(_smoothing(peaks, columns, strength) for strength in _STRENGTHS)]
        errors = [error(scaling, factor) for factor in factors]
        best = errors.index(min(errors)) if min(errors) < _WORTH_SMOOTHING * errors[0] else 0
        if not found[0] or errors[best] < found[0][-1].error:
            for options, layer, weight in zip(found, layers, weights, strict=True):
                recipe = rounded(
                    weight, layer.bias, rounding(scaling, factors[best]), kernels, given, factors[best]
                )
                options.append(Option(recipe, errors[best]))
    return found


def _smoothing(inputs: Tensor, weights: Tensor, strength: float) -> Tensor:
    """As in SmoothQuant."""
    factor = _floored(weights) ** (1 - strength) / _floored(inputs) ** strength
    return factor / factor.median()


def _floored(peaks: Tensor) -> Tensor:
    """A channel in which calibration saw next to nothing must not be magnified without end."""
    return peaks.clamp(min=max(float(peaks.median()) / 4, float(peaks.max()) / 1e4, 1e-20))
