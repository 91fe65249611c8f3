"""Keywords in another order, or that the model ignores, reach the engine only if the graph is the same."""

import copy
import io
import itertools

import pytest
import torch
from torch import Tensor, nn

import porosx
from tests.support.programs import assert_like_eager, module

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")
OPTIONS = porosx.PorosOptions(verify=False, unconst_ops_thres=0)


def tensors(names, device="cpu"):
    return {name: torch.randn(2, 3, device=device) for name in names}


@pytest.mark.parametrize("example", ["ab", "ba", "cab"])
def test_the_order_of_keywords_is_kept(example):
    @module
    def model(self, **features):
        return torch.cat(list(features.values()), 1).sin()

    compiled = porosx.compile(model, tensors(example), OPTIONS)
    orders = list(itertools.permutations(example))
    for order in orders:
        assert_like_eager(compiled, model, **tensors(order))
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, len(orders) - 1)
    with pytest.raises(porosx.PorosError, match="another order"):
        porosx.load(io.BytesIO(compiled.save_to_buffer()))(**tensors(example[::-1]))


def test_the_order_of_keywords_is_kept_by_a_python_shell():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(6, 2)

        def forward(self, **features):
            y = self.fc(torch.cat(list(features.values()), 1))
            return y if y.sum() < 1e9 else -y

    model = Model().eval()
    compiled = porosx.compile(model, tensors("ab"), OPTIONS)
    assert_like_eager(compiled, model, **tensors("ba"))
    assert_like_eager(compiled, model, **tensors("ab"), **{})
    assert compiled.stats.engine_calls == 2


def test_any_order_hits_where_it_does_not_matter():
    @module
    def model(self, **features):
        waves = {name: value.sin() for name, value in features.items()}
        return waves["a"] - 2 * waves["b"] + 4 * waves["c"]

    compiled = porosx.compile(model, tensors("bca"), OPTIONS)
    for one in (compiled, porosx.load(io.BytesIO(compiled.save_to_buffer()))):
        for order in [*itertools.permutations("abc")] * 2:
            assert_like_eager(one, model, **tensors(order))
        assert (one.stats.engine_calls, one.stats.misses) == (12, 0)


@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script], ids=["module", "scripted"])
def test_the_order_of_a_dict(form):
    @module
    def by_name(self, d: dict[str, Tensor]):
        return d["a"] - 2 * d["b"]

    @module
    def by_order(self, d: dict[str, Tensor]):
        return torch.cat(list(d.values())).sin()

    for model, misses in [(by_name, 0), (by_order, 2)]:
        compiled = porosx.compile(form(model), (tensors("ab"),), OPTIONS)
        for order in ("ba", "ab", "ba"):
            assert_like_eager(compiled, model, tensors(order))
        assert compiled.stats.misses == misses


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.kept = nn.Linear(3, 3), None

    def forward(self, x, output_attentions=False, **options):
        y = self.fc(x) * options.get("scale", 1)
        if options.get("keep"):
            self.kept = y
        return (y, x.softmax(-1)) if output_attentions else y


def test_an_idle_keyword_hits_and_one_that_matters_is_obeyed(device):
    model, x = Encoder().eval().to(device), torch.randn(2, 3, device=device)
    compiled = porosx.compile(model, (x,), OPTIONS)
    for one in (compiled, copy.deepcopy(compiled)):
        for idle in [{"output_attentions": None}, {"return_dict": True, "mask": None}] * 2:
            assert_like_eager(one, model, x, tolerance=5e-3, **idle)
        assert (one.stats.engine_calls, one.stats.misses) == (4, 0)
    for used in ({"output_attentions": True}, {"scale": 2}, {"keep": True}):
        assert_like_eager(compiled, model, x, tolerance=5e-3, **used)
    assert compiled.stats.misses == 3
    torch.testing.assert_close(compiled.kept, model.kept, atol=5e-3, rtol=5e-3)


def test_an_idle_keyword_hits_over_a_range_of_sizes():
    model = Encoder().eval()
    compiled = porosx.compile(
        model, porosx.Input(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(9, 3)), OPTIONS
    )
    for rows in (1, 5, 9):
        assert_like_eager(compiled, model, torch.randn(rows, 3), return_dict=True)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (3, 0)


def test_an_idle_keyword_reaches_a_childs_engine():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Encoder()

        def forward(self, x, **options):
            return self.encoder(x if x.sum() < 1e9 else -x, **options)

    model, x = Parent().eval(), torch.randn(2, 3)
    compiled = porosx.compile(model, (x,), OPTIONS)
    assert_like_eager(compiled, model, x, return_dict=True)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 0)
    assert_like_eager(compiled, model, x, scale=3)
