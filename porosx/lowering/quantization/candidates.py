"""The ways to quantise each layer of a model, and the order in which to give them up."""

from __future__ import annotations

import math
import statistics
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
_COST_OF_A_CHANGE = 0.15
"""Of a usual layer's time. Its neighbours must convert for it, and brief timings cannot tell less."""


@dataclass(eq=False)
class Candidate:
    """A layer, with all its uses."""

    uses: list[Quantizable] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)
    """The fastest first. Each is more exact than the one before."""
    obstacle: str | None = None
    """Why it has none."""
    seconds: list[float] = field(default_factory=list)
    """What it takes alone with each option, and last in the wider type."""

    @property
    def layer(self) -> Quantizable:
        return self.uses[-1]

    @property
    def flops(self) -> float:
        return flops(self.layer.node)


def candidates_of(graphs: Graphs, kernels: Kernels) -> dict[str, Candidate]:
    """By key, in execution order, and with no options yet."""
    found: dict[str, Candidate] = {}
    for layer in graphs.layers.values():
        one = found.setdefault(layer.key, Candidate())
        one.uses.append(layer)
        one.obstacle = layer.obstacle or one.obstacle
        if layer.is_convolution and not kernels.convolutions:
            one.obstacle = one.obstacle or "a convolution gains nothing from 8-bit weights alone"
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
            one.options = [recipes.for_convolution(one.uses, given, result, format, kernels)]
        else:  # A layer that has read more values than this one has other statistics.
            readers.setdefault((layer.input, given.calls), []).append(one)
    for group in readers.values():
        layers, given = [one.layer for one in group], calibration.inputs[group[0].layer.key]
        scalings = ("static", "token") if static and given.count >= _ROWS_FOR_A_RANGE else ("token",)
        found = recipes.for_linears(layers, given, format, kernels, scalings)
        for one, options in zip(group, found, strict=True):
            one.options = options


def harms(
    candidates: dict[str, Candidate], graphs: Graphs, budget: Budget, calls: Sequence[Call]
) -> dict[str, float]:
    """What each layer's first option alone does to the model's results, on as many calls as are cheap."""
    keys, runs = list(candidates), _RANKING_FLOPS / max(sum(one.flops for one in candidates.values()), 1)
    size, found = math.ceil(len(keys) / max(runs, _LEAST_RUNS)), dict.fromkeys(keys, 0.0)
    for call in calls[: max(int(runs / len(keys) / 4), 1)]:
        expected = graphs.run(call)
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
            for key, error in own.items():
                found[key] += harm * error / sum(own.values())
    return found


def retreats(candidates: dict[str, Candidate], harm: dict[str, float]) -> list[tuple[str, int]]:
    """Each layer's key with each later level, by the harm that it undoes for the time that it costs.

    The last level is the wider type.
    """
    gains, least = {}, _COST_OF_A_CHANGE * statistics.fmean(one.seconds[-1] for one in candidates.values())
    for key, one in candidates.items():
        left = [*(harm[key] * option.error / max(one.options[0].error, 1e-30) for option in one.options), 0]
        for level in range(1, len(left)):
            cost = least + max(one.seconds[level] - one.seconds[level - 1], 0)
            gains[key, level] = (left[level - 1] - left[level]) / cost
    return sorted(gains, key=lambda step: -gains[step])
