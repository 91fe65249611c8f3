"""Arguments and results that carry more than their tensors' values."""

import dataclasses
import enum
import functools

import pytest
import torch
from torch import nn

import porosx

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(4, 4).requires_grad_(False), function

    def forward(self, x, extra=None):
        return self.function(self.fc, x, extra)


def both(function, *example):
    model = Applying(function).eval()
    return porosx.compile(model, example, porosx.PorosOptions(device="CPU")), model


def normalise_in_place(fc, x, _):
    dense = x[1:].contiguous()
    dense -= 1
    return fc(dense) + x[1:]


@pytest.mark.parametrize(
    "function", [normalise_in_place, lambda fc, x, _: fc((x * 2).as_strided((4, 4), (4, 1)))]
)
def test_strides_that_decide_the_result_are_guarded(function):
    compiled, model = both(function, torch.randn(4, 4))
    for given in (torch.randn(4, 4), torch.randn(4, 4).t()):
        twin = given.clone()
        torch.testing.assert_close((compiled(given), given), (model(twin), twin))
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 1)


def test_contiguous_without_a_write_to_the_input_is_no_miss():
    compiled, model = both(lambda fc, x, _: fc(x.contiguous()).contiguous().relu_(), torch.randn(4, 4))
    x = torch.randn(4, 4).t()
    torch.testing.assert_close(compiled(x), model(x))
    assert compiled.stats.misses == 0


@pytest.mark.parametrize(
    "wrap",
    [lambda head: head, lambda head: head.forward, lambda head: lambda h: head(h), functools.partial],
    ids=["module", "method", "closure", "partial"],
)
def test_a_callable_argument_may_change_between_calls(wrap):
    head, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(4, 4)
    given = wrap(head)
    compiled, model = both(lambda fc, x, then: then(fc(x)), x, given)
    head.weight.mul_(3)
    torch.testing.assert_close(compiled(x, given), model(x, given))
    assert compiled.stats.engine_calls == 1


@pytest.mark.parametrize("given", [torch.tanh, nn.functional.relu, lambda h: h * 2])
def test_a_plain_function_as_an_argument_is_traced(given):
    compiled, _ = both(lambda fc, x, then: then(fc(x)), torch.randn(4, 4), given)
    assert compiled.report.route == "export"


def test_a_model_with_no_children_takes_a_callable_that_holds_no_tensors():
    class Activated(nn.Module):
        def forward(self, x, act):
            return act(x * 2 + 3) + 1

    model, x = Activated(), torch.randn(2, 4)
    act = functools.partial(nn.functional.leaky_relu, negative_slope=0.5)
    compiled = porosx.compile(model, (x, act), porosx.PorosOptions(unconst_ops_thres=0))
    torch.testing.assert_close(compiled(x, act), model(x, act))
    assert compiled.stats.engine_calls == 1
    with pytest.raises(porosx.PorosError, match="state of its own"):
        porosx.compile(model, (x, nn.PReLU()))


class Scaled:
    scale = 1.0


@dataclasses.dataclass
class Record(Scaled):
    x: torch.Tensor


class Table(dict, Scaled):
    pass


class Row(list, Scaled):
    pass


def scaled(holder, scale):
    holder.scale = scale
    return holder


@pytest.mark.parametrize("make", [Record, lambda h: Table(h=h), lambda h: Row([h]), lambda h: h])
def test_an_attribute_of_the_result_is_kept(make):
    compiled, _ = both(lambda fc, x, _: [scaled(make(fc(x)), x.sum())], torch.randn(4, 4))
    x = torch.randn(4, 4)
    torch.testing.assert_close(compiled(x)[0].scale, x.sum())
    assert compiled.stats.engine_calls


def test_an_attribute_of_a_dataclass_is_part_of_the_call():
    x = torch.randn(4, 4)
    compiled, model = both(lambda fc, given, _: fc(given.x) * given.scale, scaled(Record(x), 2.0))
    for given in (scaled(Record(x), 2.0), Record(x)):
        torch.testing.assert_close(compiled(given), model(given))
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 1)


@pytest.mark.parametrize("make", [lambda: Table(), lambda: torch.ones(1)])
def test_an_attribute_that_an_example_loses_is_named(make):
    with pytest.warns(porosx.PorosWarning, match="attribute scale"):
        both(lambda fc, x, given: fc(x) * getattr(given, "scale", 1), torch.ones(4, 4), scaled(make(), 2.0))


class Stage(enum.Flag):
    FIRST = 1
    SECOND = 2


def test_a_union_of_flags():
    x, every = torch.randn(4, 4), Stage.FIRST | Stage.SECOND
    compiled, model = both(lambda fc, x, stage: fc(x) * stage.value, x, every)
    for stage in (every, Stage(0)):
        torch.testing.assert_close(compiled(x, stage), model(x, stage))
    assert compiled.stats.misses == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_is_a_miss():
    compiled, model = both(lambda fc, x, _: fc(x), torch.randn(2, 4, 4))
    x = torch.nested.nested_tensor([torch.randn(4, 4), torch.randn(3, 4)])
    torch.testing.assert_close(compiled(x).unbind(), model(x).unbind())
