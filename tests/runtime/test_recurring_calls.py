"""Calls like the last ones take one quick test, which must let no other call through."""

import warnings

import pytest
import torch
from torch import nn

from porosx.calls.signature import Call, Signature
from porosx.cuda.copies import PlainTensors
from porosx.runtime.dispatch import Guard
from porosx.utils import compat
from tests.support.small import Function, assert_near, compiled

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Tagged(torch.Tensor):
    pass


def warm_guard(*args, **kwargs):
    guard = Guard([Signature.of([Call(args, kwargs)])], None)
    for _ in range(4):
        found, tensors = guard.match(args, kwargs)
    assert (found, type(tensors)) == (0, PlainTensors)
    return guard


def outcome(guard, args, kwargs):
    found, tensors = guard.match(args, kwargs)
    return found, type(tensors) is PlainTensors, list(map(id, tensors))


OTHERS = {
    "shape": lambda x: x[:3],
    "rank": lambda x: x[None],
    "dtype": torch.Tensor.half,
    "device": lambda x: x.to("meta"),
    "strides": torch.Tensor.t,
    "negated": torch.Tensor._neg_view,
    "gradient": lambda x: x.clone().requires_grad_(),
    "parameter": lambda x: nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(Tagged),
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "mkldnn": lambda x: x.cpu().to_mkldnn(),
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "jagged": lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "list": lambda x: [x],
    "number": lambda x: 1.0,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("other", OTHERS)
def test_any_other_tensor_is_judged_as_by_a_new_guard(other, grad, device):
    x, y = torch.randn(4, 4, device=device), torch.randn(4, 4, device=device)
    with warnings.catch_warnings(action="ignore"):
        args = (x, OTHERS[other](y))
    with torch.set_grad_enabled(grad):
        guard = warm_guard(x, y)
        expected = outcome(Guard(guard._signatures, None), args, {})
        assert [outcome(guard, args, {}) for _ in range(3)] == [expected] * 3
        assert outcome(guard, (y, x), {}) == (0, True, [id(y), id(x)])


def test_other_arguments_are_judged_as_by_a_new_guard():
    x, y, z = torch.randn(3, 4).unbind()
    for first in ({"a": y, "b": z}, {"a": y, "b": z, "scale": 2}):
        others = [((), first), ((x, x), first), ((y,), first), ((x, y, z), {}), ((x,), {"a": y, "c": z})]
        others += [((x,), dict(reversed(first.items()))), ((x,), first | {"scale": 2.0})]
        for args, kwargs in others:
            guard = warm_guard(x, **first)
            assert outcome(guard, args, kwargs) == outcome(Guard(guard._signatures, None), args, kwargs)


def test_keywords_out_of_order_keep_their_places():
    x, y = torch.randn(2, 4).unbind()
    guard = warm_guard(a=x, b=y)
    for _ in range(4):
        last = outcome(guard, (), {"b": y, "a": x})
    assert last == (0, True, [id(x), id(y)])


def test_a_torch_without_the_quick_test_still_finds_the_signature(monkeypatch):
    monkeypatch.setattr(compat, "_TensorGuards", compat._find("_C.absent"))
    x = torch.randn(4)
    guard = Guard([Signature.of([Call((x,), {})])], None)
    assert [outcome(guard, (x,), {}) for _ in range(5)] == [(0, False, [id(x)])] * 5


@pytest.mark.parametrize("device", DEVICES)
def test_what_the_model_assumes_is_checked_in_each_call(device):
    model = Function(lambda x: x.tanh() * getattr(x, "scale", 2))
    module = compiled(model, torch.randn(4, device=device))
    for scaled in (False, False, False, False, True, False):
        x = torch.randn(4, device=device)
        if scaled:
            x.scale = 3
        with warnings.catch_warnings(action="ignore"):
            assert_near(module(x), model(x))
    assert (module.stats.engine_calls, module.stats.misses) == (5, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_unused_draws_between_engines_advance_the_generator(device):
    def layer_drop(x):
        for _ in range(3):
            torch.rand([])
            x = x.tanh()
        return x

    x = torch.randn(4, device=device)
    module, ends = compiled(Function(layer_drop), x), []
    for run in (module, layer_drop):
        torch.manual_seed(0)
        ends.append([[run(x) for _ in range(4)], torch.get_rng_state()])
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)
    assert module.stats.engine_calls >= 4
