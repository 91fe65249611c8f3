"""A bottleneck with a projected shortcut, whose last kernel TensorRT-RTX 1.4 starts too early in float32."""

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck

from porosx.engines.tensorrt import overlap
from tests.support.small import assert_near, compiled


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["graph", "direct", "callers graph", "found by trial"])
def test_a_fused_addition_waits_for_its_operand(how, monkeypatch):
    if how == "found by trial":
        monkeypatch.setattr(overlap, "mark_if_at_risk", lambda trt, definition: None)
    model = Bottleneck(64, 64, downsample=nn.Conv2d(64, 256, 1)).cuda().eval().requires_grad_(False)
    x = torch.randn(1, 64, 56, 56, device="cuda")
    module = compiled(model, x, verify=False, use_cuda_graph=how != "direct")
    assert module.report.coverage == 1 and not module.stats.capture_failures
    graph = torch.cuda.CUDAGraph()
    if how == "callers graph":
        with torch.cuda.graph(graph):
            y = module(x)
    for _ in range(20):
        x.normal_()
        torch.cuda._sleep(2_000_000)  # With launches queued up, the kernels follow each other closely.
        if how == "callers graph":
            graph.replay()
        else:
            y = module(x)
        assert_near(y, model(x))
