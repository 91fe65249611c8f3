"""Values keep their strides, types and sizes between an engine and PyTorch."""

import pytest
import torch

from tests.support.programs import assert_like_eager, assert_ran_in_engine, kept_ops, module


@torch.library.custom_op("porosx_faults::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_a_kept_view_gets_the_strides_it_needs(target):
    @module
    def model(self, x):
        return x.sin().mT.contiguous().view(-1).cos()

    compiled = target.compile(model, (target.randn(3, 4),), unsupport_op_list=["aten::view"])
    assert_like_eager(compiled, model, target.randn(3, 4))
    assert_like_eager(compiled, model, target.randn(4, 3).t())
    assert_ran_in_engine(compiled, "aten::sin", "aten::cos")
    assert "aten::view" in kept_ops(compiled)


def test_indices_reach_pytorch_as_int64(target):
    @module
    def model(self, x):
        best = x.argmax(1, True)
        return x.gather(1, best), best

    for long_to_int in (False, True):
        options = {"unsupport_op_list": ["aten::gather"], "long_to_int": long_to_int}
        compiled = target.compile(model, (target.randn(3, 4),), **options)
        assert_like_eager(compiled, model, target.randn(3, 4))
        assert_ran_in_engine(compiled, "aten::argmax")
        assert kept_ops(compiled) == {"aten::gather"}


def test_a_dynamic_size_crosses_a_fallback(target):
    @module
    def model(self, x):
        return torch.ops.porosx_faults.halve(x.relu()).reshape(x.size(0), -1).cos()

    compiled = target.compile(model, *[(target.randn(n, 3, 4),) for n in (8, 1, 4)], is_dynamic=True)
    for batch in (1, 3, 8, 3):
        assert_like_eager(compiled, model, target.randn(batch, 3, 4))
    assert_ran_in_engine(compiled, "aten::relu", "aten::reshape", "aten::cos")
    assert kept_ops(compiled) == {"porosx_faults::halve"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_outputs_of_moves_that_cancel_are_written(target, dtype):
    @module
    def model(self, x):
        y = x + x
        return y, y.unsqueeze(0).squeeze(0), torch.cat(y.chunk(2)), torch.cat(x.chunk(2))

    compiled = target.compile(model, (target.randn(4, 4).mul(9).to(dtype),))
    assert_like_eager(compiled, model, target.randn(4, 4).mul(9).to(dtype))
    assert_ran_in_engine(compiled, "aten::cat")


def test_a_constant_of_one_element_with_no_stride(target):
    @module
    def model(self, x):
        x[:1, 2][1:3] = 2
        x[0, :1] = 3
        return x + 1

    compiled = target.compile(model, (target.randn(4, 4),))
    assert_like_eager(compiled, model, target.randn(4, 4))
    assert_ran_in_engine(compiled, "aten::add")
