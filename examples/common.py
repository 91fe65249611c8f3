"""What the examples share: a device, pretrained models and a stopwatch."""

import socket
import statistics
import time
import warnings
from collections.abc import Callable

import huggingface_hub as hub
import torch
import torchvision
from huggingface_hub.constants import HF_HUB_OFFLINE
from safetensors.torch import load_file
from torch import nn

warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is deprecated")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HUB = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}


def pretrained(name: str) -> nn.Module:
    """A torchvision model in eval mode, with ImageNet weights if they can be had."""
    model = torchvision.models.get_model(name)
    try:
        weights = from_hub(HUB[name]) if name in HUB else from_torchvision(name)
    except Exception as error:
        print(f"{name}: using random weights, since the real ones cannot be had ({type(error).__name__})")
        return settled(model, torch.randn(8, 3, 96, 96))
    model.load_state_dict(weights)
    return model.eval()


def from_hub(repository: str) -> dict[str, torch.Tensor]:
    if not isinstance(path := hub.try_to_load_from_cache(repository, "model.safetensors"), str):
        # Offline, this fails at once, where a download would retry for a while.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, "model.safetensors"), timeout=5)
        path = hub.hf_hub_download(repository, "model.safetensors")
    return load_file(path)


def from_torchvision(name: str) -> dict[str, torch.Tensor]:
    if HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    socket.setdefaulttimeout(10)
    return dict(torchvision.models.get_model_weights(name)["DEFAULT"].get_state_dict())


@torch.no_grad()
def settled(model: nn.Module, batch: torch.Tensor) -> nn.Module:
    """An untrained model in eval mode, with batch-norm statistics that keep its activations in range."""
    for block in model.modules():
        # At full strength, untrained residual branches magnify rounding far more than trained ones do.
        if isinstance(block, torchvision.models.resnet.Bottleneck):
            block.bn3.weight.fill_(0.2)
    torch.optim.swa_utils.update_bn([batch], model)
    return model.eval()


@torch.no_grad()
def milliseconds(model: Callable[[torch.Tensor], object], x: torch.Tensor, seconds: float = 1.0) -> float:
    """The median time of a call, from its start until its result is ready, after three to warm up."""
    times: list[float] = []
    while len(times) < 6 or sum(times[3:]) < seconds:
        start = time.perf_counter()
        model(x)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[3:])
