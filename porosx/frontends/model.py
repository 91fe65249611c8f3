"""`Model`: precision, pruning and compilation in one line."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import nn

from porosx.calls.structure import flatten
from porosx.capture.source import Source
from porosx.errors import InputError, OptionError, warn
from porosx.frontends.compiler import compile as compile_model
from porosx.options import PorosOptions
from porosx.report.report import Report

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Model(nn.Module):
    """A copy of `model` for inference, on the device and in the floating-point type of `input`.

    `input` is an example tensor, or a tuple or dict of them. `trt_mode` compiles with the device's default
    engine; without it the copy runs in PyTorch. `pruning_coef` is the share of each convolution's weights,
    the smallest in magnitude, that are set to zero.
    """

    def __init__(self, model: Any, input: Any, trt_mode: bool = True, pruning_coef: float = 0.0) -> None:
        super().__init__()
        if not isinstance(trt_mode, numbers.Integral) or trt_mode not in (0, 1):
            raise OptionError(f"trt_mode must be True or False, not {trt_mode!r}")
        if isinstance(pruning_coef, bool) or not isinstance(pruning_coef, numbers.Real):
            raise OptionError(f"pruning_coef must be a number from 0 to 1, not {pruning_coef!r}")
        if not 0 <= pruning_coef <= 1:
            raise OptionError(f"pruning_coef must be from 0 to 1 (0.3 prunes 30%), not {pruning_coef!r}")
        tensors = flatten(input)[0]
        if not tensors:
            raise InputError(f"input must be an example tensor, or hold some, not {type(input).__name__}")

        module = Source.open(model, tensors[0].device).module
        if pruning_coef:
            _prune(module, float(pruning_coef))
        dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)
        if dtype is not None:
            module.to(dtype)
        options = PorosOptions(use_fp16=dtype == torch.float16, use_bf16=dtype == torch.bfloat16)
        compiled = compile_model(module, input, options) if trt_mode else None
        self.model: nn.Module = module if compiled is None else compiled
        self.report: Report | None = None if compiled is None else compiled.report
        self.training = False

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)


@torch.no_grad()
def _prune(model: nn.Module, share: float) -> None:
    convolutions = [(path, module) for path, module in model.named_modules() if _is_convolution(module)]
    if not convolutions:
        warn("pruning_coef has no effect: the model has no convolution module")
    for path, module in convolutions:
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is None:
            raise OptionError(
                f"pruning_coef: the weight of {path or 'the model'} is computed at each call; "
                "remove its weight norm, pruning mask or other parametrization first"
            )
        smallest = weight.abs().flatten().topk(round(share * weight.numel()), largest=False).indices
        weight.put_(smallest, weight.new_zeros(len(smallest)))


def _is_convolution(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # Only the name of its class is left.
        weight = getattr(module, "weight", None)
        return "Conv" in module.original_name and isinstance(weight, torch.Tensor) and weight.ndim >= 3
    return isinstance(module, _CONVOLUTIONS)
