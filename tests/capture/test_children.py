"""A child that cannot be captured costs its siblings nothing."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

from tests.support.small import assert_near, compiled, engines


def packed(self, x):
    lengths = (x[..., 0] > 0).sum(1).clamp(min=1).cpu()
    sequence = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(self.lstm(sequence)[0], batch_first=True, total_length=6)[0]


def mapped(self, x):
    return torch.vmap(self.first)(x)


def differentiated(self, x):
    return torch.func.grad(lambda z: self.first(z).tanh().sum())(x)


class Parent(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.lstm, self.middle = nn.LSTM(8, 8, batch_first=True), middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


@pytest.mark.parametrize("middle", [packed, mapped, differentiated])
def test_the_layers_around_what_must_stay_in_python_get_engines(middle):
    model, (example, x) = Parent(middle).eval().requires_grad_(False), torch.randn(2, 2, 6, 8)
    module = compiled(model, example)
    assert [segment.ops for segment in engines(module)] == [["aten::linear"]] * 2
    assert_near(module(x), model(x), 1e-5)
    assert (module.stats.engine_calls, module.stats.misses) == (2, 0)
