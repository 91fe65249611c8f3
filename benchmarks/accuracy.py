"""How far outputs are from strict fp32 PyTorch, measured without any of porosx's own code."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torchvision.ops import box_iou

from benchmarks.models import Inputs, call

Distance = Callable[[Any, Any], float]
MARGIN = 4
"""A compiled model may be this many times as far from strict fp32 as eager is at the same precision."""


def tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error among the outputs; infinite for a wrong shape or a NaN."""
    errors = []
    for got, wanted in zip(tensors(actual), tensors(expected), strict=True):
        if got.shape != wanted.shape:
            return math.inf
        exact = wanted.to(got.device).double()
        errors.append(((got - exact).norm() / exact.norm()).nan_to_num(math.inf, math.inf).item())
    return max(errors)


def detection_error(actual: Any, expected: Any) -> float:
    """The mean distance, from 0 to 1, between a detection and the nearest one on the other side.

    Rounding reorders detections and moves some across a threshold, so they are compared as sets.
    """
    # A scripted detector returns its losses too.
    (got,), (wanted,) = (output[1] if isinstance(output, tuple) else output for output in (actual, expected))
    if not len(got["boxes"]) or not len(wanted["boxes"]):
        return math.inf
    distance = 1 - box_iou(got["boxes"].float(), wanted["boxes"]).nan_to_num(1.0)
    distance += (got["scores"][:, None] - wanted["scores"]).abs()
    distance += got["labels"][:, None] != wanted["labels"]
    if "masks" in wanted:
        masks = wanted["masks"].flatten(1).double()
        distance += torch.cdist(got["masks"].flatten(1).double(), masks) / masks.norm(dim=1).clamp(min=1)
    distance.clamp_(max=1)
    return torch.cat([distance.amin(0), distance.amin(1)]).mean().item()


def to_half(inputs: Inputs) -> Inputs:
    return tree_map_only(Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs)


@contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = before


class Reference:
    """Eager's strict fp32 answers to some calls."""

    def __init__(self, model: nn.Module, calls: list[Inputs], distance: Distance = relative_error) -> None:
        self.calls = calls
        self.distance = distance
        with torch.no_grad(), tf32(False):
            self.answers = [call(model, inputs) for inputs in calls]

    def error(self, model: Callable[..., Any], convert: Callable[[Inputs], Inputs] | None = None) -> float:
        """The worst error over the calls. All are made first, so an overwritten output counts as wrong."""
        with torch.no_grad():
            outputs = [call(model, convert(inputs) if convert else inputs) for inputs in self.calls]
        return max(map(self.distance, outputs, self.answers))

    def eager_error(self, model: nn.Module, fp16: bool) -> float:
        """What PyTorch itself loses in fp16, or else with TF32."""
        if fp16:
            return self.error(copy.deepcopy(model).half().train().eval(), to_half)
        with tf32(True):
            return self.error(model)
