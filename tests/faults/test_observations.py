"""What a model asks about its call is answered for that call, and a model that asks nothing never misses."""

import copy
import io

import pytest
import torch
from torch import nn

import porosx
from tests.support.programs import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


class Branching(nn.Module):
    def __init__(self, question):
        super().__init__()
        self.fc, self.question = nn.Linear(4, 4), question

    def forward(self, x, y):
        h = self.fc(x) + y
        return h + 10 if self.question(x, y) else h - 10


def compiled_for(model, inputs, **options):
    return porosx.compile(model.eval(), inputs, porosx.PorosOptions(verify=False, **options))


def check(compiled, model, *args, **kwargs):
    assert_same(compiled(*args, **kwargs), model(*args, **kwargs).detach(), 5e-3)


def reloaded(compiled, load=porosx.load):
    return load(io.BytesIO(compiled.save_to_buffer()))


def swallowing(read):
    def question(x, y):
        try:
            return read(x)
        except Exception:
            return False

    return question


@pytest.mark.parametrize(
    "read",
    [
        lambda x: bool(x.max() > 50),
        lambda x: bool(x.max().item() > 50),
        lambda x: x.cpu().numpy().max() > 50,
        lambda x: not torch.equal(x, x.clamp(max=50)),
    ],
    ids=["bool", "item", "numpy", "equal"],
)
def test_a_read_of_data_whose_error_is_swallowed(read):
    model, x = Branching(swallowing(read)), torch.randn(4, 4)
    compiled = compiled_for(model, (x, x.clone()))
    check(compiled, model, x + 100, x)
    check(compiled, model, x, x + 1)
    assert (compiled.report.route, compiled.stats.engine_calls) == ("children", 2)


def one_tensor(x):
    return x, x


QUESTIONS = {
    "is": (lambda x, y: x is y, one_tensor),
    "id": (lambda x, y: len({x, y}) == 1, one_tensor),
    "contiguous": (lambda x, y: x.is_contiguous(), lambda x: (x.t(), x)),
    "derived": (lambda x, y: (y * 2).is_contiguous(), lambda x: (x, x.t())),
    "stride": (lambda x, y: x.stride(0) == 4, lambda x: (x.repeat(1, 2)[:, :4], x)),
    "offset": (lambda x, y: x.storage_offset() > 0, lambda x: (x.repeat(2, 1)[4:], x)),
    "requires_grad": (lambda x, y: x.requires_grad, lambda x: (x.clone().requires_grad_(), x)),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_an_input_is_guarded_in_every_copy(name):
    question, unusual = QUESTIONS[name]
    model, x, y = Branching(question), torch.randn(4, 4), torch.randn(4, 4)
    compiled = compiled_for(model, (x, y))
    for one in (compiled, copy.deepcopy(compiled)):
        check(one, model, y, x)
        check(one, model, *unusual(x))
        assert (one.stats.engine_calls, one.stats.misses) == (1, 1)
    for load in (porosx.load, torch.jit.load):
        loaded = reloaded(compiled, load)
        check(loaded, model, y, x)
        with pytest.raises((porosx.PorosError, torch.jit.Error), match="differs from what was compiled"):
            loaded(*unusual(x))


def test_one_tensor_twice_as_the_example(device):
    model, x = Branching(lambda x, y: x is y).to(device), torch.randn(4, 4, device=device)
    compiled = compiled_for(model, (x, x))
    for one in (compiled, reloaded(compiled), reloaded(compiled, torch.jit.load)):
        check(one, model, x, x)
        check(one, model, x, x.clone())
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (2, 0)


@pytest.mark.parametrize("name", ["is", "contiguous"])
def test_a_child_that_asks_is_verified_as_its_parent_calls_it(name):
    question, unusual = QUESTIONS[name]

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = Branching(question)

        def forward(self, x):
            return self.child(*unusual(x)) if x.sum().item() > 0 else self.child(x, x + 1)

    model, x = Parent().eval(), torch.rand(4, 4)
    compiled = porosx.compile(model, (x,))
    check(compiled, model, x)
    check(compiled, model, -x)
    assert compiled.report.route == "children" and compiled.stats.engine_calls


def test_identity_over_a_range_of_sizes():
    model, ranged = (
        Branching(lambda x, y: x is y),
        porosx.Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(8, 4)),
    )
    compiled, x = compiled_for(model, (ranged, ranged)), torch.randn(5, 4)
    check(compiled, model, x, x)
    check(compiled, model, x, x.clone())
    assert compiled.stats.misses == 1


def test_an_address_is_never_traced():
    model, x = Branching(lambda x, y: x.data_ptr() == y.data_ptr()), torch.randn(4, 4)
    compiled = compiled_for(model, (x, x.clone()))
    check(compiled, model, x, x.clone())
    check(compiled, model, x, x.view(4, 4))
    assert compiled.stats.engine_calls == 2


MODES = {"enable_grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


@pytest.mark.parametrize(
    "question",
    [
        lambda x, y: torch.is_grad_enabled(),
        lambda x, y: torch.is_inference_mode_enabled(),
        lambda x, y: (x * 2).requires_grad,
        lambda x, y: x.sum().item() < 1e9 and torch.is_grad_enabled(),
        lambda x, y: x.sum().item() < 1e9 and x.requires_grad,
    ],
    ids=["grad", "inference", "derived", "grad-children", "requires_grad-children"],
)
def test_the_callers_mode(question):
    model, x = Branching(question), torch.randn(4, 4)
    compiled = compiled_for(model, (x, x.clone()))
    for mode in MODES.values():
        for given in (x.clone(), x.clone().requires_grad_()):
            with mode():
                check(compiled, model, given, x)
                assert not compiled(given, x).requires_grad
    assert compiled.stats.engine_calls


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)


class AsksIdentity(Scripted):
    def forward(self, x, y):
        return self.fc(x) + 10 if x is y else self.fc(x) - y


class AsksAutograd(Scripted):
    def forward(self, x, y):
        h = self.fc(x) + 10 if x.requires_grad else self.fc(x) - y
        return h * 2 if torch.is_grad_enabled() else h


class AsksAutogradInShell(Scripted):
    def forward(self, x, y):
        h = self.fc(x) + 10 if x.requires_grad else self.fc(x) - y
        h = h * 2 if torch.is_grad_enabled() else h
        return h if y.sum() < 1e9 else -h


@pytest.mark.parametrize("kind", [AsksIdentity, AsksAutograd, AsksAutogradInShell])
def test_torchscript_is_guarded_when_compiled_cached_and_loaded(kind):
    model, x, y = torch.jit.script(kind().eval()), torch.randn(4, 4), torch.randn(4, 4)
    first, cached = compiled_for(model, (x, y)), compiled_for(model, (x, y))
    for compiled in (first, cached, reloaded(first), reloaded(first, torch.jit.load)):
        for mode in (torch.no_grad, torch.enable_grad):
            for args in [(x, y), (x, x), (x.clone().requires_grad_(), y)]:
                with mode():
                    torch.testing.assert_close(compiled(*args), model(*args))
    assert first.stats.engine_calls and cached.stats.engine_calls


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is nn.functional.linear else result


@pytest.mark.parametrize("as_example", [False, True])
def test_a_subclass_runs_its_own_code(as_example):
    model, x = nn.Linear(4, 4), torch.randn(4, 4)
    compiled = compiled_for(model, (x.as_subclass(Doubling) if as_example else x,))
    for given in (x, x.as_subclass(Doubling), nn.Parameter(x)):
        check(compiled, model, given)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (2, 1)


def test_a_subclass_among_the_weights_runs_its_own_code():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 4)
    weight = model[0].weight.detach().as_subclass(Doubling)
    del model[0].weight
    model[0].weight = weight
    compiled = compiled_for(model, (x,))
    torch.testing.assert_close(compiled(x).tolist(), model(x).tolist())


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, q, k, v):
        return self.attention(q, k, v, need_weights=False)[0]


@pytest.mark.parametrize("form", [lambda model: model, torch.jit.script], ids=["module", "scripted"])
def test_what_torchs_own_layers_ask_is_no_miss(form):
    model, (q, k, v) = Attending().eval(), torch.randn(3, 2, 8, 8)
    compiled = compiled_for(form(model), (q, k, v))
    for args in [(q, q, q), (q.mT, k, k), (q.clone().requires_grad_(), k, v)]:
        for mode in MODES.values():
            with mode(), torch.device("cpu"):
                check(compiled, model, *args)
    assert compiled.stats.engine_calls and not compiled.stats.misses


def test_a_question_that_changes_nothing_is_no_miss():
    model, x = Branching(lambda x, y: x is y or torch.is_grad_enabled() or True), torch.randn(4, 4)
    compiled = compiled_for(model, (x, x.clone()))
    check(compiled, model, x, x)
    assert compiled.stats.misses == 0
