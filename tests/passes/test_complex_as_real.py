"""Rotary embeddings that are written with complex numbers."""

import pytest
import torch
from torch import nn

from porosx import passes
from tests.support.rewrites import checked, ops
from tests.support.small import assert_near, compiled, engines

PASSES = [passes.complex_as_real, passes.remove_dead_code]


def rotate(x, angles):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * angles).flatten(-2)


def angles(*shape):
    return torch.polar(torch.ones(shape), torch.randn(shape))


def test_the_product_becomes_real():
    graph = checked(PASSES, rotate, torch.randn(2, 5, 8), constants=[angles(5, 4)])
    assert "view_as_complex" not in ops(graph)


def test_an_operand_that_is_written_in_between_is_left_alone():
    def function(x, turn):
        product = torch.view_as_complex(x) * turn
        x.mul_(2)
        return torch.view_as_real(product)

    assert "view_as_complex" in ops(checked(PASSES, function, torch.randn(4, 2), constants=[angles(4)]))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("angles", angles(16, 4))

    def forward(self, x):
        turn = self.angles[: x.size(1)]
        return rotate(self.query(x), turn) @ rotate(self.key(x), turn).mT


@pytest.mark.parametrize("lengths", [[5], [16, 2, 8]], ids=["static", "dynamic"])
def test_attention_scores_are_one_engine(lengths, device):
    model, x = Rotary().to(device).eval().requires_grad_(False), torch.randn(2, 5, 8, device=device)
    examples = [(torch.randn(2, length, 8, device=device),) for length in lengths]
    module = compiled(model, examples, is_dynamic=len(lengths) > 1)
    assert len(engines(module)) == 1 and module.report.segments[-1].engine != "torch"
    assert_near(module(x), model(x))
    assert module.stats.engine_calls == 1
