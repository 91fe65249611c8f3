"""Results that hold plain Python objects, as a transformer's cache of keys and values."""

import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn

import porosx
from porosx.calls.structure import builder, flatten
from tests.support.small import assert_near, compiled, engines


class Box:
    def __init__(self, **fields):
        vars(self).update(fields)


class Boxing(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(4, 4), wrap
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.wrap(self.layer(x).relu())


def test_an_object_that_the_call_makes_is_made_anew_each_time():
    model, (a, b) = Boxing(lambda y: Box(inner=[Box(y=y, kind=Box)], scale=0.5)), torch.randn(2, 3, 4)
    module = compiled(model, torch.randn(3, 4))
    first, second = module(a), module(b)
    assert module.report.coverage == 1 and first.inner[0] is not second.inner[0]
    assert (type(first), first.scale, first.inner[0].kind) == (Box, 0.5, Box)
    assert_near(first.inner[0].y, model(a).inner[0].y)


def test_a_wrong_tensor_inside_an_object_is_noticed():
    def swap(graph):
        for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.tanh.default

    porosx.register_pass(swap)
    try:
        with pytest.raises(porosx.PorosError, match="'swap' changes"):
            compiled(Boxing(lambda y: Box(y=y)), torch.randn(3, 4))
    finally:
        porosx.unregister_pass(swap)


def test_an_object_of_the_models_own_keeps_its_identity():
    own = Box(name="settings")
    module = compiled(Boxing(lambda y: (y, own)), torch.randn(3, 4))
    assert module(torch.randn(3, 4))[1] is module(torch.randn(3, 4))[1]
    assert module.stats.engine_calls == 2


def test_an_object_that_a_result_holds_twice_stays_one():
    module = compiled(Boxing(lambda y: [Box(y=y)] * 2), torch.randn(3, 4))
    first, second = module(torch.randn(3, 4))
    assert first is second and module.stats.engine_calls == 1


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_what_differs_from_call_to_call_is_not_frozen(kind):
    numbers = itertools.count()
    module = compiled(Boxing(lambda y: Box(y=y, n=kind(next(numbers)))), torch.randn(3, 4), verify=False)
    assert module(torch.randn(3, 4)).n != module(torch.randn(3, 4)).n


def test_a_language_model_fills_its_cache_in_the_engine_and_can_go_on_from_it(device, tmp_path):
    from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=100)
    model = GPT2LMHeadModel(config).to(device).eval().requires_grad_(False)
    ids = torch.randint(100, (1, 16), device=device)
    module = compiled(model, [{"input_ids": ids[:, :n].flip(1)} for n in (16, 4, 8)], is_dynamic=True)
    assert module.report.coverage == 1 and len(engines(module)) == 1
    porosx.save(module, tmp_path / "model.pt")
    for one in (module, porosx.load(tmp_path / "model.pt")):
        cache = one(input_ids=ids[:, :11]).past_key_values
        assert isinstance(cache, DynamicCache) and one.stats.engine_calls == 1
        assert_near(model(ids[:, 11:], past_key_values=cache).logits, model(ids).logits[:, 11:])


def test_a_model_output_is_the_same_on_every_call():
    from transformers.modeling_outputs import BaseModelOutputWithPooling as Output

    model = Boxing(lambda y: Output(y, hidden_states=(y + 1,)))
    module = compiled(model, torch.randn(3, 4))
    for x in torch.randn(3, 3, 4):
        got, expected = module(x), model(x)
        assert (type(got), list(got), list(vars(got))) == (Output, list(expected), list(vars(expected)))
        assert got.pooler_output is None and got[0] is got.last_hidden_state is got["last_hidden_state"]
        assert_near(got.hidden_states[0], expected.hidden_states[0])


def test_the_quick_builder_makes_what_unflatten_does():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    x, y = torch.zeros(1), torch.ones(1)
    record = outputs.BaseModelOutputWithPooling(x, y)
    for value in (x, (x, y), [x], (), None, (x, None), {"a": x}, OrderedDict(a=x), record, [record]):
        leaves, structure = flatten(value)
        build = builder(structure)
        for made in (build(leaves), build(leaves)):  # The first teaches it how a record is filled in.
            assert flatten(made) == (leaves, structure)
            assert getattr(made, "__dict__", None) == getattr(value, "__dict__", None)
