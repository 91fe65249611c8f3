"""From a layer's weights and statistics to its recipes, the fastest first."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from porosx.ir.quantization import Kernels, Rounding
from porosx.lowering.quantization.statistics import Inputs, Ranges, spanning
from porosx.lowering.quantization.weights import rounded
from porosx.passes.quantizable import Quantizable
from porosx.passes.quantize import Recipe

_STRENGTHS = (0.25, 0.5, 0.75)
"""How much of the spread between input channels smoothing moves into the weights."""
_WORTH_SMOOTHING = 0.8
"""It may cost a pass over the input, so it must bring the squared error down to this share."""
_SAMPLED_CHANNELS = 256
_WITH_ANOTHER_BIT = 0.7
"""About the share of a convolution's squared error that is left when its weights go from 7 bits to 8."""


class Option(NamedTuple):
    """One way to quantise a layer."""

    recipe: Recipe
    error: float = 1.0
    """The squared error of the layer's own result. It only compares the options of one layer."""

    @property
    def is_narrow(self) -> bool:
        return self.recipe.weight.dtype == torch.int8 and int(self.recipe.weight.abs().max()) <= 64

    def __str__(self) -> str:
        scaling, group = self.recipe.input.scaling, self.recipe.input.group
        if group:
            return f"its kernel rounds each {group} input channels as it runs"
        words = {"none": "weights alone", "static": "calibrated input", "token": "input scaled by token"}
        smoothed = self.recipe.smoothing is not None
        return words[scaling] + ", 7-bit weights" * self.is_narrow + ", smoothed" * smoothed


def for_weights(layer: Quantizable, given: Inputs | None, kernels: Kernels) -> Option:
    rounding = Rounding(scaling="token", group=kernels.group) if kernels.group else Rounding()
    return Option(rounded(layer.weight, layer.bias, rounding, kernels, given))


def for_convolution(
    layer: Quantizable, given: Inputs, result: Ranges, format: str, kernels: Kernels
) -> list[Option]:
    rounding = given.best_rounding(format, kernels.signed)
    output = result.best_rounding(format, kernels.signed) if kernels.chained else None
    recipes = (rounded(layer.weight, layer.bias, rounding, one, given) for one in _fastest_first(kernels))
    return [
        Option(dataclasses.replace(recipe, output=output), _WITH_ANOTHER_BIT**level)
        for level, recipe in enumerate(recipes)
    ]


def _fastest_first(kernels: Kernels) -> list[Kernels]:
    return list(dict.fromkeys([kernels.fast, kernels]))


def for_linears(
    layers: Sequence[Quantizable], given: Inputs, format: str, kernels: Kernels, scalings: Sequence[str]
) -> list[list[Option]]:
    """For layers that read one value. They are smoothed alike, so that it is rounded only once."""
    weights = [layer.weight for layer in layers]
    columns = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
    some = torch.cat([weight[:: -(-len(weight) // _SAMPLED_CHANNELS)] for weight in weights])
    exact = given.sample @ some.T

    def rounding(scaling: str, factor: Tensor | None) -> Rounding:
        by = 1.0 if factor is None else factor
        room = 1 + 2 / math.sqrt(given.count)  # The fewer rows were seen, the further the next may go.
        ends = room * float((given.low * by).min()), room * float((given.high * by).max())
        return spanning(format, *ends) if scaling == "static" else Rounding(format, scaling)

    def error(scaling: str, kernels: Kernels, factor: Tensor | None) -> float:
        result = rounded(some, None, rounding(scaling, factor), kernels, None, factor).run(
            layers[0], given.sample
        )
        # Row by row, or a few tokens with huge values would be all that counts.
        return float(((result - exact).square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).mean())

    factors = [None, *(_smoothing(given.peaks, columns, strength) for strength in _STRENGTHS)]
    found: list[list[Option]] = [[] for _ in layers]
    ways = [(scalings[0], kernels.fast), *((scaling, kernels) for scaling in scalings)]
    for scaling, used in dict.fromkeys(ways):
        errors = [error(scaling, used, factor) for factor in factors]
        best = errors.index(min(errors)) if min(errors) < _WORTH_SMOOTHING * errors[0] else 0
        if not found[0] or errors[best] < found[0][-1].error:
            for options, layer, weight in zip(found, layers, weights, strict=True):
                recipe = rounded(
                    weight, layer.bias, rounding(scaling, factors[best]), used, given, factors[best]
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
