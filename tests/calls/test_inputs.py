from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn

import porosx
from porosx import Input, PorosError, PorosOptions
from tests.support.small import convnet, image

A, B, WIDE = torch.randn(2, 3), torch.randn(2, 3), torch.randn(5, 3)


class One(nn.Module):
    def forward(self, x):
        return torch.relu(x)


class Two(nn.Module):
    def forward(self, x, y):
        return x + y


class Masked(nn.Module):
    def forward(self, x, mask=None):
        return x * 2 if mask is None else x * mask


class Listed(nn.Module):
    def forward(self, xs):
        return torch.cat(xs)


class Keyed(nn.Module):
    def forward(self, batch):
        return batch["a"] + batch["b"]


def understood(model, inputs, **options):
    report = porosx.explain(model.eval(), inputs, PorosOptions(engine="tensorrt", **options))
    return [f"{value.name}:{'x'.join(value.shape)}" for value in report.inputs]


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        (One, A, ["x:2x3"]),
        (One, [A], ["x:2x3"]),
        (One, (A,), ["x:2x3"]),
        (One, {"x": A}, ["x:2x3"]),
        (One, Input((2, 3)), ["x:2x3"]),
        (One, [A, WIDE, B], ["x:2x3", "x:5x3"]),
        (One, [(A,), {"x": WIDE}], ["x:2x3", "x:5x3"]),
        (One, [Input(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(8, 3))], ["x:1..8x3"]),
        (Two, [A, B], ["x:2x3", "y:2x3"]),
        (Two, UserDict(y=A, x=B), ["x:2x3", "y:2x3"]),
        (Two, (A, 2.5), ["x:2x3"]),
        (Masked, [A, B > 0], ["x:2x3", "mask:2x3"]),
        (Listed, [A, WIDE], ["xs[0]:2x3", "xs[1]:5x3"]),
        (Listed, [A], ["xs[0]:2x3"]),
        (Keyed, {"a": A, "b": B}, ["batch['a']:2x3", "batch['b']:2x3"]),
        (Keyed, {"batch": {"a": A, "b": B}}, ["batch['a']:2x3", "batch['b']:2x3"]),
    ],
)
def test_every_form(model, inputs, expected):
    assert understood(model(), inputs) == expected


def test_dynamic_examples_span_their_sizes_in_any_order():
    assert understood(One(), [(WIDE,), (A[:1],), (A,)], is_dynamic=True) == ["x:1..5x3"]


@pytest.mark.parametrize(
    ("model", "inputs", "options", "cause"),
    [
        (Masked, [A, B], {}, r"ambiguous.*\(a, b\).*\[\(a,\), \(b,\)\]"),
        (One, [], {}, "an empty list"),
        (One, None, {}, "inputs must be given"),
        (One, np.zeros(3), {}, "ndarray"),
        (Two, (A, np.zeros(3)), {}, "y is a ndarray"),
        (Two, A, {}, r"forward\(x, y\).*'y'"),
        (Two, {"x": A, "z": B}, {}, r"forward\(x, y\)"),
        (Two, (A, WIDE), {}, r"y: float32\[5, 3\].*must match"),
        (One, [A, B], {"is_dynamic": True}, "no dimension varies"),
        (convnet, image().double(), {}, "float64"),
        (convnet, Input(min_shape=(1, 3, 1, 1), max_shape=(1, 3, 9, 9)), {}, r"\[1, 3, 1, 1\]"),
    ],
)
def test_inputs_that_do_not_fit(model, inputs, options, cause):
    with pytest.raises(PorosError, match=cause):
        understood(model(), inputs, **options)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"shape": (1, -1)},
        {"shape": 3},
        {"shape": (1,), "max_shape": (2,)},
        {"shape": (1,), "dtype": "float"},
        {"min_shape": (1,), "opt_shape": (5,), "max_shape": (4,)},
        {"min_shape": (1,), "max_shape": (4, 4)},
    ],
)
def test_a_wrong_input(arguments):
    with pytest.raises(PorosError, match=r"shape|dtype"):
        Input(**arguments)


@pytest.mark.gpu
def test_an_input_of_torch_tensorrt():
    theirs = pytest.importorskip("torch_tensorrt").Input
    assert understood(One(), [theirs((2, 3))]) == ["x:2x3"]
    ranged = theirs(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(8, 3), dtype=torch.half)
    (value,) = porosx.explain(One().eval(), ranged).inputs
    assert (value.dtype, value.shape) == ("float16", ["1..8", "3"])


@pytest.mark.parametrize("example", [torch.ones(2, 5), porosx.Input((2, 5))], ids=["tensor", "Input"])
def test_an_example_that_torchscript_refuses_comes_with_the_reason(example):
    with pytest.raises(porosx.PorosError, match="shapes cannot be multiplied"):
        porosx.compile(torch.jit.script(torch.nn.Linear(4, 4).eval()), example)
