"""Small models, and a quick way to compile them."""

import torch
from torch import nn

import porosx


def compiled(model, inputs, **options):
    return porosx.compile(model, inputs, porosx.PorosOptions(**{"unconst_ops_thres": 0, **options}))


def engines(module):
    return [segment for segment in module.report.segments if segment.engine != "torch"]


def in_torch(module):
    return [op for segment in module.report.segments if segment.engine == "torch" for op in segment.ops]


def assert_near(got, expected, tolerance=3e-3):
    """By relative L2 error. The default leaves room for TF32."""
    assert (got.shape, got.dtype, got.device) == (expected.shape, expected.dtype, expected.device)
    assert (got - expected).norm() <= tolerance * expected.norm()


def convnet(device="cpu", width=8):
    layers = [
        nn.Conv2d(3, width, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(width, width, 3),
        nn.Tanh(),
    ]
    return nn.Sequential(*layers).to(device).eval().requires_grad_(False)


def image(device="cpu", batch=1, size=16):
    return torch.randn(batch, 3, size, size, device=device)


class Function(nn.Module):
    """A module around a function of one tensor."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)
