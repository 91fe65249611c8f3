"""`grid_sample`, which on a GPU is an op of cuDNN's that fakes cannot run."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.small import assert_near, compiled, image, in_torch


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.flow = nn.Conv2d(3, 2, 3)

    def forward(self, x):
        grid = self.flow(x).permute(0, 2, 3, 1) / 8
        return F.grid_sample(x, grid, align_corners=True) + F.grid_sample(x, grid, "bicubic", "border", False)


@pytest.mark.parametrize("scripted", [False, True])
def test_it_is_lowered_unless_it_is_listed(scripted, device):
    model, x = Warp().to(device).eval().requires_grad_(False), image(device)
    source = torch.jit.script(model) if scripted else model
    for kept in ([], ["aten::grid_sampler"]):
        module = compiled(source, image(device), unsupport_op_list=kept, use_fp16=bool(kept))
        assert in_torch(module) == kept * 2
        assert_near(module(x), model(x), 1e-2)


def test_other_libraries_can_still_give_that_op_a_shape_function():
    register = "torch.library.register_fake('aten::cudnn_grid_sampler', max)"
    program = f"import porosx.frontends.compiler, torch; {register}"
    subprocess.run([sys.executable, "-c", program], check=True)
