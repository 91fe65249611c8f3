"""How the original model is run for a call that no program fits."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from porosx.calls import observers
from porosx.calls.attributes import Substitution
from porosx.calls.signature import Call, Signature
from porosx.errors import ShapeMissError, warn
from porosx.runtime.dispatch import active_tracer
from porosx.runtime.program import plain_inference
from porosx.runtime.stats import Stats

_MISSES_TO_WARN = 10


class RegionMisses:
    """Counts the runs of regions in PyTorch, and warns once of each region that keeps missing."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats
        self._counts: collections.Counter[str] = collections.Counter()

    def count(self, region: str, call: Call, reason: str) -> None:
        if not self._stats.region_misses:  # Those made while compiling are forgotten.
            self._counts.clear()
        self._stats.region_misses += 1
        # Empty tensors are left to PyTorch on purpose.
        if self._counts[region] < _MISSES_TO_WARN and all(tensor.numel() for tensor in call.flatten()[0]):
            self._counts[region] += 1
            if self._counts[region] == _MISSES_TO_WARN:
                warn(
                    f"{region} has run in PyTorch {_MISSES_TO_WARN} times: {reason}. The result is right, "
                    "but slower; compile with an example that leads to such a call. See stats.region_misses"
                )


def run_original(
    original: Callable[..., Any], call: Call, signatures: Sequence[Signature], device: torch.device
) -> Any:
    """Without gradients or autocast, as a program runs, unless the model or a tracer could tell."""
    with observers.running(original):
        return _run(original, call, signatures, device)


def _run(
    original: Callable[..., Any], call: Call, signatures: Sequence[Signature], device: torch.device
) -> Any:
    if tracer := active_tracer():
        if not isinstance(original, torch.nn.Module) or isinstance(original, torch.jit.ScriptModule):
            raise ShapeMissError(
                f"{tracer} cannot see into an engine, nor into the TorchScript or ONNX model that this "
                "module falls back on. Apply it to the original model"
            )
        return call.run(original)
    if not any(one.assumptions.no_grad or one.assumptions.detached for one in signatures):
        with plain_inference(device):
            return run_detached(original, call)
    with torch.autocast(device.type, enabled=False):
        result = call.run(original)
    return Substitution(_detached)(result)


def run_detached(function: Callable[..., Any], call: Call) -> Any:
    """Call it with no tensor that requires gradients."""
    if not any(tensor.requires_grad for tensor in call.flatten()[0]):
        return call.run(function)
    detaching = Substitution(_detached)
    result = function(*map(detaching, call.args), **{name: detaching(v) for name, v in call.kwargs.items()})
    detaching.undoing(lambda tensor: tensor)
    return result


def _detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def untraced(function: Callable[[], None]) -> None:
    """Run a function where no tracer sees it. Each keeps its state in the thread."""
    if active_tracer() is None:
        return function()
    with ThreadPoolExecutor(1) as other:
        return other.submit(function).result()
