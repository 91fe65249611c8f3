"""From a layer's weights and statistics to its recipes, the fastest first."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from porosx.ir.quantization import Kernels, Rounding
from porosx.lowering.quantization.statistics import Statistics, spanning
from porosx.passes.quantizable import Quantizable
from porosx.passes.quantize import Recipe

_STRENGTHS = (0.25, 0.5, 0.75)
"""How much of the spread between input channels smoothing moves into the weights."""
_WORTH_SMOOTHING = 0.8
"""It may cost a pass over the input, so it must bring the squared error down to this share."""
_SAMPLED_CHANNELS = 256
_LARGEST_BIAS = 2.0**26
"""In steps. It leaves room in 32 bits for the sum, and for a neighbour's scale."""


class Option(NamedTuple):
    """One way to quantise a layer."""

    recipe: Recipe
    error: float
    """The squared error of the layer's own result. It only compares the options of one layer."""

    def __str__(self) -> str:
        scaling, group = self.recipe.input.scaling, self.recipe.input.group
        if group:
            return f"its kernel rounds each {group} input channels as it runs"
        words = {"none": "weights alone", "static": "calibrated input", "token": "input scaled by token"}
        return words[scaling] + ("" if self.recipe.smoothing is None else ", smoothed")


def for_weights(layer: Quantizable, kernels: Kernels) -> list[Option]:
    rounding = Rounding(scaling="token", group=kernels.group) if kernels.group else Rounding()
    return [Option(_recipe(layer.weight, layer.bias, None, rounding, kernels), 1.0)]


def for_convolution(
    layer: Quantizable, given: Statistics, result: Statistics, format: str, kernels: Kernels
) -> list[Option]:
    weight, groups = layer.weight, layer.window[-1]
    mean = given.mean.reshape(groups, -1).repeat_interleave(len(weight) // groups, 0)
    recipe = _recipe(weight, layer.bias, mean, given.best_rounding(format), kernels)
    return [
        Option(
            dataclasses.replace(recipe, output=result.best_rounding(format) if kernels.chained else None), 1.0
        )
    ]


def for_linears(
    layers: Sequence[Quantizable], given: Statistics, format: str, kernels: Kernels, scalings: Sequence[str]
) -> list[list[Option]]:
    """For layers that read one value. They are smoothed alike, so that it is rounded only once."""
    weights = [layer.weight for layer in layers]
    columns = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
    some = torch.cat([weight[:: -(-len(weight) // _SAMPLED_CHANNELS)] for weight in weights])
    exact = given.rows @ some.T

    def recipe(weight: Tensor, bias: Tensor | None, scaling: str, factor: Tensor | None) -> Recipe:
        by = 1.0 if factor is None else factor
        ends = float((given.low * by).min()), float((given.high * by).max())
        rounding = spanning(format, *ends) if scaling == "static" else Rounding(format, scaling)
        made = _recipe(weight / by, bias, given.mean * by, rounding, kernels)
        return dataclasses.replace(made, smoothing=factor)

    def error(scaling: str, factor: Tensor | None) -> float:
        result = recipe(some, some.new_zeros(len(some)), scaling, factor).run(layers[0], given.rows)
        # Row by row, or a few tokens with huge values would be all that counts.
        return float(((result - exact).square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).mean())

    factors = [None, *(_smoothing(given.peaks, columns, strength) for strength in _STRENGTHS)]
    found: list[list[Option]] = [[] for _ in layers]
    for scaling in scalings:
        errors = [error(scaling, factor) for factor in factors]
        best = errors.index(min(errors)) if min(errors) < _WORTH_SMOOTHING * errors[0] else 0
        if not found[0] or errors[best] < found[0][-1].error:
            for options, layer, weight in zip(found, layers, weights, strict=True):
                options.append(Option(recipe(weight, layer.bias, scaling, factors[best]), errors[best]))
    return found


def _smoothing(inputs: Tensor, weights: Tensor, strength: float) -> Tensor:
    """As in SmoothQuant. A channel that calibration saw next to nothing in is not magnified without end."""
    inputs, weights = (
        peaks.clamp(min=max(float(peaks.median()) / 4, float(peaks.max()) / 1e4, 1e-20))
        for peaks in (inputs, weights)
    )
    factor = weights ** (1 - strength) / inputs**strength
    return factor / factor.median()


def _recipe(
    weight: Tensor, bias: Tensor | None, mean: Tensor | None, rounding: Rounding, kernels: Kernels
) -> Recipe:
    """With the `mean` of each input channel, the bias takes up the mean error of the rounded weights."""
    is_float = rounding.format == "fp8"
    scale = weight.flatten(1).abs().amax(1) / (448 if is_float else kernels.weight_top)
    if bias is not None and rounding.scaling == "static" and not is_float:
        scale = scale.maximum(bias.abs() / rounding.scale / _LARGEST_BIAS)
    scale = scale.clamp(min=1e-15).reshape(-1, *[1] * (weight.ndim - 1))
    steps = weight / scale
    narrow = steps.to(torch.float8_e4m3fn) if is_float else steps.round().to(torch.int8)
    if bias is not None and mean is not None:
        lost = (steps - narrow.float()).reshape(*weight.shape[:2], -1).sum(2)
        bias = bias + (lost * mean).sum(1) * scale.flatten()
    return Recipe(narrow.contiguous(), scale, bias, rounding)
