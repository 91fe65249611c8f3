"""Sampling a tensor at the points of a grid."""

from __future__ import annotations

import torch

from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.value import Value

aten = torch.ops.aten

_INTERPOLATIONS = ("LINEAR", "NEAREST", "CUBIC")
_PADDINGS = ("FILL", "CLAMP", "REFLECT")


@converter(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d, aten.cudnn_grid_sampler)
def grid_sample(
    net: Network, x: Value, grid: Value, interpolation: int = 0, padding: int = 0, align_corners: bool = True
) -> Value:
    # In a half type, the coordinates of a large image would be whole pixels off.
    return net.add(
        "grid_sample",
        x.widened(),
        grid.widened(),
        interpolation_mode=getattr(net.trt.InterpolationMode, _INTERPOLATIONS[interpolation]),
        sample_mode=getattr(net.trt.SampleMode, _PADDINGS[padding]),
        align_corners=align_corners,
    ).to(x.dtype)
