"""Untrained weights under which every layer shows in the output.

As initialised, many networks hide a wrong layer: activations fade to nothing, heads and residual gains
are zero, and a batch norm is the identity.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd


def vary_constants(model: nn.Module) -> None:
    """Give random values to each parameter that was filled with one number."""
    for name, parameter in model.named_parameters():
        low, high = (float(end) for end in parameter.aminmax())
        if low != high:
            continue
        if name.endswith("weight") and parameter.ndim > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        elif abs(low) > 1e-2:
            parameter.mul_(1 + 0.1 * torch.randn_like(parameter))
        elif name.endswith(("weight", "gain", "gamma", "scale")):
            parameter.uniform_(0.1, 0.3)
        else:
            parameter.normal_(std=0.05)


def calibrate(model: nn.Module, run: Callable[[], object], rescale: bool) -> None:
    """Set batch-norm statistics from `run()`; with `rescale`, bring each product's output to unit size."""
    hooks = {}

    def to_unit_size(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        hooks.pop(layer).remove()
        layer.weight /= (output - layer.forward(torch.zeros_like(inputs[0]))).std()
        return layer.forward(*inputs)

    model.eval()
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.momentum = 1.0
            layer.train()
        elif rescale and isinstance(layer, _ConvNd | nn.Linear):
            hooks[layer] = layer.register_forward_hook(to_unit_size)
    run()
    for hook in hooks.values():
        hook.remove()
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            # A channel that happened to be flat in this batch would magnify every other input.
            layer.running_var += 0.05 * layer.running_var.mean()
    # Switching modes drops what some models cache during inference.
    model.train().eval()
