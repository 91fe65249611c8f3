"""Writes, state and aliasing behave as in eager."""

import copy
import random

import pytest
import torch
from torch import nn

from tests.support.programs import assert_like_eager, assert_ran_in_engine, assert_same, module

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


def assign_to_slice(self, x):
    y = x.exp()
    y[:, 1:3] = 0
    return y


def scale_slice(self, x):
    y = x + 1
    y[1:].mul_(5)
    return y


def write_base_read_view(self, x):
    y = x.sin()
    view = y.t()[1]
    before = view * 2
    y.add_(3)
    return before, view + 1


@pytest.mark.parametrize("forward", [assign_to_slice, scale_slice, write_base_read_view])
def test_a_write_through_a_view_is_kept(target, forward):
    model = module(forward)
    compiled = target.compile(model, (target.randn(3, 4),))
    assert_like_eager(compiled, model, target.randn(3, 4))
    assert_ran_in_engine(compiled)


def test_a_write_to_an_input_reaches_the_caller(target):
    @module
    def model(self, x):
        x.add_(1)
        return x.tanh()

    example = target.randn(3, 4)
    untouched = example.clone()
    compiled = target.compile(model, (example,))
    assert torch.equal(example, untouched)
    x = target.randn(3, 4)
    for _ in range(3):
        assert_like_eager(compiled, model, x)
    assert_ran_in_engine(compiled, "aten::tanh")


class BufferCounter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        self.calls += 1
        return self.linear(x) * self.calls


class PythonCounter(BufferCounter):
    def __init__(self):
        super().__init__()
        del self.calls
        self.calls = 0


@pytest.mark.parametrize("kind", [BufferCounter, PythonCounter])
def test_a_counter_advances_with_each_call(target, kind):
    model = kind().to(target.device)
    eager = copy.deepcopy(model)
    compiled = target.compile(model, (target.randn(3, 4),))
    assert model.calls == 0
    for _ in range(3):
        assert_like_eager(compiled, eager, target.randn(3, 4), tolerance=5e-3)
    assert_ran_in_engine(compiled, "aten::linear")


class PythonRandom(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) + random.random()


def test_python_random_numbers_are_drawn_anew(target):
    if target.scripted:
        pytest.skip("TorchScript has no `random` module")
    model, x = PythonRandom(), target.randn(3, 4)
    compiled = target.compile(model, (x,))
    random.seed(0)
    actual = [compiled(x) for _ in range(3)]
    random.seed(0)
    assert_same(actual, [model(x) for _ in range(3)], tolerance=5e-3)
    assert_ran_in_engine(compiled, "aten::linear")


def test_one_tensor_given_twice_sees_its_own_write(target):
    @module
    def model(self, a, b):
        a.mul_(2)
        return (a + b).tanh()

    compiled = target.compile(model, (target.randn(3, 4), target.randn(3, 4)))
    assert_like_eager(compiled, model, target.randn(3, 4), target.randn(3, 4))
    both = target.randn(3, 4)
    assert_like_eager(compiled, model, both, both)
    assert_ran_in_engine(compiled, "aten::tanh", misses=1)


def test_an_example_that_repeats_a_tensor_does_not_merge_the_arguments(target):
    @module
    def model(self, a, b):
        return a.sin() - b

    both = target.randn(3, 4)
    compiled = target.compile(model, (both, both))
    assert_like_eager(compiled, model, target.randn(3, 4), target.randn(3, 4))
    assert_ran_in_engine(compiled)


def test_a_later_call_leaves_earlier_outputs_alone(target):
    @module
    def model(self, x):
        return x.sin() + 1, torch.ones(3, device=x.device)

    compiled = target.compile(model, (target.randn(3, 4),))
    inputs = [target.randn(3, 4) for _ in range(4)]
    outputs = [compiled(x) for x in inputs]
    assert_same(outputs, [model(x) for x in inputs])
    for tensor in outputs[-1]:
        tensor.zero_()
    assert_like_eager(compiled, model, inputs[-1])
    assert_ran_in_engine(compiled, "aten::sin")
