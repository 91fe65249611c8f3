"""Whole torchvision models with control flow."""

import pytest
import torch
from torchvision.models import detection, optical_flow
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from tests.support.scripts import Captured, reloaded

CONVOLUTIONS = {"aten::conv2d", "aten::conv_transpose2d", "aten::linear"}


def test_every_convolution_of_a_mask_r_cnn_loaded_without_source_is_in_a_region(device):
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, 4), torch.nn.ReLU())
    backbone.out_channels = 4
    model = detection.MaskRCNN(
        backbone,
        num_classes=2,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        mask_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        rpn_post_nms_top_n_test=20,
        box_detections_per_img=5,
    )
    module = reloaded(torch.jit.script(model.to(device).eval()))
    captured = Captured(module, ([torch.rand(3, 32, 32, device=device)],))
    captured.check(([torch.rand(3, 32, 32, device=device)],), atol=1e-3, rtol=1e-3)
    assert CONVOLUTIONS.isdisjoint(captured.shell_ops())
    layers = [
        layer for layer in model.modules() if "Conv" in type(layer).__name__ and hasattr(layer, "weight")
    ]
    assert captured.ops()["aten::conv2d"] + captured.ops()["aten::conv_transpose2d"] == len(layers)
    ranges = [(span.min, span.max) for trace in captured.traces for span in trace.signature.symbols.values()]
    assert ranges == [(1, 20), (1, 5)]


@pytest.mark.gpu
def test_raft_is_one_region_though_it_keeps_its_pyramid_in_an_attribute():
    def frames():
        return torch.rand(1, 3, 128, 128, device="cuda"), torch.rand(1, 3, 128, 128, device="cuda"), 2

    captured = Captured(optical_flow.raft_small().cuda(), frames()).check(frames(), atol=1e-2, rtol=1e-2)
    assert len(captured.capture.regions) == 1 and captured.shell_ops() == {"prim::SetAttr"}
