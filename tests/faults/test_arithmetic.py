"""The corners of ops that converters tend to get wrong."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.programs import assert_like_eager, assert_ran_in_engine, module


@pytest.mark.filterwarnings("ignore:nothing was lowered")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_do_not_pass_through_floats(target, dtype):
    @module
    def model(self, i):
        return i % 16, i // 3, torch.div(i, -3, rounding_mode="trunc")

    compiled = target.compile(model, (target.tensor([1, 2, 3], dtype),))
    assert_like_eager(compiled, model, target.tensor([2**24 + 15, 2**31 - 1, -7], dtype))
    if target.engine == "openvino":
        assert "not exact" in compiled.report.segments[0].reason
    else:
        assert_ran_in_engine(compiled)


def test_types_are_promoted_as_in_eager(target):
    @module
    def model(self, i, half, scalar):
        return i * 0.5, half / scalar, i / 2, (i > 2) + i

    def arguments(divisor):
        return target.tensor([0, 1, 2, 3, 4]), target.randn(5, dtype=torch.half), target.tensor(divisor)

    compiled = target.compile(model, arguments(2.0))
    assert_like_eager(compiled, model, *arguments(3.0))
    assert_ran_in_engine(compiled)


def ceil_mode(self, x):
    return F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2, 2, 1, ceil_mode=True)


def uneven_adaptive_pooling(self, x):
    return F.adaptive_avg_pool2d(x, 4)


def resize_coordinates(self, x):
    return F.interpolate(x, scale_factor=1.7, mode="bilinear"), F.interpolate(x, scale_factor=1.7)


def activation_arguments(self, x):
    return F.gelu(x * 2), F.gelu(x * 2, approximate="tanh"), F.softplus(x, beta=2.0)


@pytest.mark.parametrize(
    ("forward", "size"),
    [
        (ceil_mode, (5, 5)),
        (uneven_adaptive_pooling, (7, 10)),
        (resize_coordinates, (7, 9)),
        (activation_arguments, (8, 8)),
    ],
)
def test_every_argument_counts(target, forward, size):
    model = module(forward)
    compiled = target.compile(model, (target.randn(1, 2, *size),))
    assert_like_eager(compiled, model, target.randn(1, 2, *size), tolerance=2e-5)
    assert_ran_in_engine(compiled)


def test_fp16_does_not_overflow_inside_a_norm(target):
    @module
    def model(self, x):
        return F.layer_norm(x * 500, (768,))

    compiled = target.compile(model, (target.randn(2, 768),), use_fp16=True)
    assert_like_eager(compiled, model, target.randn(2, 768), tolerance=4e-3)
    assert_ran_in_engine(compiled)


@pytest.mark.filterwarnings("ignore:nothing was lowered")
def test_uint8_wraps(target):
    @module
    def model(self, i):
        return i * 3, (i * 3).float() + 1

    compiled = target.compile(model, (target.tensor([1, 2, 3], torch.uint8),))
    assert_like_eager(compiled, model, target.tensor([100, 255, 3], torch.uint8))
