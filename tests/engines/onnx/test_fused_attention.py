import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import porosx
from porosx.engines.onnx.fused_attention import fuse_attention
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.errors import OutOfProfileError
from tests.support.small import compiled

SHAPE = (2, 4, 130, 8)
HALF_HIDDEN = (torch.arange(130) < 65).unsqueeze(1).expand(130, 130)


class Attention(nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.settings = settings
        self.eval()

    def forward(self, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, **self.settings)


def plan_of(module):
    return module._compiled.programs[0].parts[0].plan


def is_fused(module):
    return b"MultiHeadAttention" in fuse_attention(plan_of(module))


@pytest.mark.parametrize(
    ("settings", "keys", "fused"),
    [
        ({}, SHAPE, True),
        ({"scale": -0.3}, (2, 4, 200, 8), True),
        ({}, (1, 4, 130, 8), False),
        ({}, (2, 4, 5, 8), False),
        ({"is_causal": True}, SHAPE, False),
        ({"attn_mask": HALF_HIDDEN}, SHAPE, False),
        ({"enable_gqa": True}, (2, 2, 130, 8), None),
    ],
    ids=["plain", "scaled", "broadcast", "short", "causal", "masked rows", "grouped"],
)
def test_matches_eager(settings, keys, fused):
    model, inputs = Attention(**settings), (torch.randn(SHAPE), torch.randn(keys), torch.randn(keys))
    module = compiled(model, inputs, verify=False)
    torch.testing.assert_close(module(*inputs), model(*inputs))
    assert module.stats.engine_calls == 1 and fused in (None, is_fused(module))
    assert b"com.microsoft" not in plan_of(module)


def test_dynamic_sizes_and_nan():
    class Itself(Attention):
        def forward(self, x):
            return super().forward(x, x * 2, x + 1)

    spec = porosx.Input(min_shape=(1, 4, 1, 8), max_shape=(3, 4, 300, 8))
    module = compiled(Itself(), spec, verify=False)
    assert is_fused(module)
    for shape in (spec.min_shape, SHAPE, spec.max_shape):
        x = torch.randn(shape)
        x[1:, 0, 0, 0] = torch.nan
        torch.testing.assert_close(module(x), Itself()(x), equal_nan=True)
    assert module.stats.engine_calls == 3
    fused = OnnxRuntimeExecutable(fuse_attention(plan_of(module)))
    for shape in ((0, 4, 5, 8), (1, 4, 0, 8)):
        with contextlib.suppress(OutOfProfileError):  # PyTorch then runs it.
            assert fused.run([torch.randn(shape)])[0].shape == shape
