"""Random programs of layout ops, pointwise ops and layers keep their results however they are fused."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")

from tests.engines.triton.harness import planned

pytestmark = pytest.mark.usefixtures("runnable")

# Each keeps the shape [2, 8, 8, 8], and values near 1.
OPS = [
    lambda a, b, w: a.transpose(1, 3),
    lambda a, b, w: a.roll(3, 2),
    lambda a, b, w: a[:, :1].expand(2, 8, 8, 8),
    lambda a, b, w: a.float().tanh().to(a.dtype),
    lambda a, b, w: F.silu(a),
    lambda a, b, w: a + b,
    lambda a, b, w: a * b.sigmoid(),
    lambda a, b, w: a - 0.5 * b[:, :, 2:3],
    lambda a, b, w: a * b.mean((2, 3), True).sigmoid(),
    lambda a, b, w: a * (b.square().mean(-1, True) + 1).rsqrt(),
    lambda a, b, w: torch.cat([a[:, 4:], -b[:, :4]], 1),
    lambda a, b, w: F.conv2d(a, w[0], padding=1),
    lambda a, b, w: F.conv2d(a, w[1], padding=1, groups=4),
    lambda a, b, w: F.conv_transpose2d(F.avg_pool2d(a, 2), w[0], None, 2, 1, 1),
    lambda a, b, w: a @ w[2],
    lambda a, b, w: torch.cat([a, b.tanh(), F.conv2d(a, w[0], padding=1)], 1)[:, 1::3],
    lambda a, b, w: F.conv2d(F.interpolate(F.max_pool2d(a, 2), scale_factor=2.0), w[0], padding=1) - b,
    lambda a, b, w: F.group_norm(a + b, 2),
    lambda a, b, w: a.softmax(1) * 4 + b.amax(2, True),
    lambda a, b, w: a.cumsum(1) / 3,
]


@pytest.mark.parametrize("seed", range(32))
def test_a_random_program(device, seed):
    def program(x, *weights):
        draw, values = random.Random(seed), [x]
        for _ in range(9):
            values.append(draw.choice(OPS)(draw.choice(values[-2:]), draw.choice(values), weights))
        return values[-1].clone(), values[-3] * 2

    x = torch.randn(2, 8, 8, 8, device=device).half()
    weights = [torch.randn(shape, device=device).half() / 6 for shape in ((8, 8, 3, 3), (8, 2, 3, 3), (8, 8))]
    graph = graph_of(program, x, constants=weights)
    names, _, session = planned(graph, device)
    assert not any("aten::conv" in name for name in names)
    for got, expected in zip(session([x]), program(x, *weights), strict=True):
        assert_near(got.float(), expected.float(), 4e-3)
