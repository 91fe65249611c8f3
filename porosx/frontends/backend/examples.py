"""Examples for a graph that takes weights as inputs. Those are neither copied nor given other values."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from porosx.calls.binding import Binder
from porosx.calls.inputs import gather_examples
from porosx.calls.signature import Call, Examples, Signature
from porosx.capture.adapters import parameters_of
from porosx.frontends.backend.ranges import Example
from porosx.process import preserved_generators, quiet


class WithWeights:
    """A graph as a function of its other inputs."""

    def __init__(
        self, module: nn.Module, tensors: Mapping[int, torch.Tensor], weights: Collection[int]
    ) -> None:
        """`tensors` are the arguments of `module`, by their positions in Dynamo's graph."""
        self._module, self._tensors = module, dict(tensors)
        self.inputs = {index: tensor for index, tensor in tensors.items() if index not in weights}

    def __call__(self, *inputs: torch.Tensor) -> Any:
        return self._module(*self._completed(inputs))

    def _completed(self, inputs: Example) -> Example:
        return tuple((self._tensors | dict(zip(self.inputs, inputs, strict=True))).values())

    def examples(self, calls: list[Example]) -> Examples | list[Example]:
        """What to give `compile` for these calls, which lack the weights."""
        if len(self.inputs) in (0, len(self._tensors)):
            return list(map(self._completed, calls))
        binder, device = Binder(inspect.signature(self)), calls[0][0].device
        with quiet(), torch.inference_mode(False), torch.no_grad(), preserved_generators():
            (group,) = gather_examples(
                calls, binder, lambda call: call.run(self), lambda one: one, device, is_dynamic=len(calls) > 1
            )
        whole = [Call(self._completed(call.args), {}) for call in group.calls]
        return Examples(Signature.of(whole, Binder(parameters_of(self._module)).names), whole)
