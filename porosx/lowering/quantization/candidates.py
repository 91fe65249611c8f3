"""The ways to quantise each layer of a model, and the order in which to give them up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from porosx.calls.signature import Call
from porosx.ir.quantization import Kernels
from porosx.lowering.quantization import recipes
from porosx.lowering.quantization.budget import Budget
from porosx.lowering.quantization.calibration import Calibration, Graphs
from porosx.lowering.quantization.recipes import Option
from porosx.passes.quantizable import Quantizable
from porosx.report.flops import flops
from porosx.verify.measure import relative_error

_RANKING_FLOPS, _LEAST_RUNS = 4e12, 12
"""A larger model has its layers tried in runs of several, which share the harm by their own errors."""
_LARGEST = 1e15
"""The sums of squares of larger values would overflow."""
_ROWS_FOR_A_RANGE = 256
"""Fewer say too little of how far a linear layer's input can go."""
_COST_OF_NEXT_OPTION = 0.25
"""Against that of leaving 8 bits altogether."""


@dataclass(eq=False)
class Candidate:
    """A layer, with all its uses."""

    layer: Quantizable
    """Its last use."""
    options: list[Option] = field(default_factory=list)
    """The fastest first. Each is more exact than the one before."""
    obstacle: str | None = None
    """Why it has none."""


def candidates_of(graphs: Graphs, kernels: Kernels) -> dict[str, Candidate]:
    """By key, in execution order, and with no options yet."""
    found: dict[str, Candidate] = {}
    for layer in graphs.layers.values():
        obstacle = layer.obstacle or (layer.key in found and found[layer.key].obstacle) or None
        if layer.is_convolution and not kernels.convolutions:
            obstacle = obstacle or "a convolution gains nothing from 8-bit weights alone"
        found[layer.key] = Candidate(layer, obstacle=obstacle)
    return found


def add_options(
    candidates: Sequence[Candidate], calibration: Calibration, format: str, kernels: Kernels, static: bool
) -> None:
    """`static` says whether the data is good enough to fix the range of a linear layer's input."""
    readers: dict[tuple[fx.Node, int], list[Candidate]] = {}
    for one in candidates:
        layer = one.layer
        given, result = calibration.inputs.get(layer.key), calibration.results.get(layer.key)
        if not all(bool((ranges.peaks < _LARGEST).all()) for ranges in (given, result) if ranges):
            one.obstacle = "its input or its result is huge or not finite on the calibration data"
        elif format == "int8_weights":
            one.options = [recipes.for_weights(layer, given, kernels)]
        elif given is None or (layer.is_convolution and result is None):
            one.obstacle = "no call of the calibration data reaches it"
        elif result is not None:
            one.options = recipes.for_convolution(layer, given, result, format, kernels)
        else:  # A layer that has read more values than this one has other statistics.
            readers.setdefault((layer.input, given.calls), []).append(one)
    for group in readers.values():
        layers, given = [one.layer for one in group], calibration.inputs[group[0].layer.key]
        scalings = ("static", "token") if static and given.count >= _ROWS_FOR_A_RANGE else ("token",)
        found = recipes.for_linears(layers, given, format, kernels, scalings)
        for one, options in zip(group, found, strict=True):
            one.options = options


def harms(candidates: dict[str, Candidate], graphs: Graphs, budget: Budget, call: Call) -> dict[str, float]:
    """What each layer's first option alone does to the model's results."""
    keys, expected = list(candidates), graphs.run(call)
    work = sum(flops(one.layer.node) for one in candidates.values())
    size = math.ceil(len(keys) / max(_RANKING_FLOPS / max(work, 1), _LEAST_RUNS))
    found: dict[str, float] = {}
    for start in range(0, len(keys), size):
        own = dict.fromkeys(keys[start : start + size], 1e-30)

        def step(node: fx.Node, args: Any, kwargs: Any, own: dict[str, float] = own) -> Any:
            result, layer = node.target(*args, **kwargs), graphs.layers.get(node)  # type: ignore[operator]
            if layer is None or layer.key not in own:
                return result
            rounded = candidates[layer.key].options[0].recipe.run(layer, layer.input_among(args, kwargs))
            rounded = rounded.to(result.dtype)
            # A range that starts at 0 is that of the ReLU to come.
            own[layer.key] += min(relative_error(*map(torch.relu, (rounded, result))), 1e3) ** 2
            return rounded

        harm = budget.harm(graphs.run(call, step), expected)
        found |= {key: harm * error / sum(own.values()) for key, error in own.items()}
    return found


def retreats(candidates: dict[str, Candidate], harm: dict[str, float]) -> list[tuple[str, int]]:
    """Each layer's key with each later level, the greatest gain first. The last level is the wider type."""
    gains = {}
    for key, one in candidates.items():
        left = [harm[key] * option.error / max(one.options[0].error, 1e-30) for option in one.options]
        for level in range(1, len(left)):
            gains[key, level] = (left[level - 1] - left[level]) / _COST_OF_NEXT_OPTION
        gains[key, len(left)] = left[-1]
    return sorted(gains, key=lambda step: -gains[step])
