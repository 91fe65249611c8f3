"""A change made through the compiled module takes effect or raises, for hits and misses alike."""

import contextlib
import copy
import gc
import io
import types
import warnings

import pytest
import torch
from torch import nn

import porosx
from porosx import PorosError, PorosWarning
from tests.support.small import assert_near, compiled

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.t, self._shift, self.scale_0, self.uses = 2.0, 0.5, 1.0, 0
        self.config = types.SimpleNamespace(gain=1.0, order=[0, 1, 2, 3], label="a")
        self.offset = nn.Buffer(torch.ones(4))
        self.eval().requires_grad_(False)

    def forward(self, x):
        y = (
            self.norm(self.fc(x))[:, self.config.order] * self.config.gain / self.t
            + self.offset
            + self._shift
        )
        return y * getattr(self, f"scale_{x.ndim - 2}") + getattr(self, "extra", 0)

    def set_temperature(self, t):
        self.t = t

    def reset(self):
        self.offset = torch.zeros_like(self.offset)

    def merge(self):
        self.fc.weight.data += 1

    @contextlib.contextmanager
    def cold(self):
        self.t, before = 0.5, self.t
        yield
        self.t = before

    def embed(self, x):
        self.uses += 1
        return self(x) * 2 + self.forward(x)

    def stream(self, xs):
        yield from map(self, xs)


def zero_state(module):
    return {name: torch.zeros_like(value) for name, value in module.state_dict().items()}


CHANGES = {
    "method": lambda c: c.set_temperature(4),
    "attribute": lambda c: setattr(c, "t", 4),
    "private attribute": lambda c: setattr(c, "_shift", 4),
    "computed name": lambda c: setattr(c, "scale_0", 3.0),
    "new attribute": lambda c: setattr(c, "extra", 3.0),
    "new buffer": lambda c: c.register_buffer("extra", c.offset * 3),
    "buffer assigned": lambda c: c.reset(),
    "child replaced": lambda c: setattr(c, "fc", nn.Identity()),
    "weight": lambda c: c.fc.weight.zero_(),
    "data": lambda c: c.fc.weight.data.zero_(),
    "data in a method": lambda c: c.merge(),
    "data rebound": lambda c: setattr(c.fc.weight, "data", c.fc.weight.data.t()),
    "parameters": lambda c: next(c.parameters())[0].data.zero_(),
    "buffers": lambda c: next(c.buffers()).mul_(5),
    "modules": lambda c: [m.bias.add_(3) for m in c.modules() if isinstance(m, nn.Linear)],
    "children": lambda c: next(c.children()).bias.add_(3),
    "state dict of a child": lambda c: c.fc.load_state_dict(zero_state(c.fc)),
    "training mode": lambda c: c.norm.train(),
    "hook": lambda c: c.fc.register_forward_hook(lambda module, args, y: y + 3),
    "config": lambda c: setattr(c.config, "gain", 3.0),
    "list in the config": lambda c: c.config.order.reverse(),
}


def assert_agrees(module, model, device="cpu"):
    """On a hit, a miss, and a hit again."""
    for rows in (3, 5, 3):
        x = torch.randn(rows, 4, device=device)
        assert_near(module(x), model(x))


def assert_hits(module, model, device="cpu"):
    module.stats.reset_calls()
    x = torch.randn(3, 4, device=device)
    assert_near(module(x), model(x))
    assert module.stats.engine_calls and not module.stats.misses


@pytest.fixture
def pair(device):
    model = Head().to(device)
    return model, compiled(model, torch.randn(3, 4, device=device))


def test_each_change_takes_effect(pair, device):
    failed = []
    for name, change in CHANGES.items():
        model, module = map(copy.deepcopy, pair)
        change(model)
        change(module)
        try:
            assert_agrees(module, model, device)
        except AssertionError:
            failed.append(name)
    assert failed == []
    assert_hits(pair[1], pair[0], device)


def test_a_reference_that_is_kept_stays_watched(pair, device):
    model, module = pair
    weight, config = module.fc.weight.data, module.config
    assert_agrees(module, model, device)
    for one in (weight, model.fc.weight):
        one.mul_(4)
    assert_agrees(module, model, device)
    for one in (weight, model.fc.weight):
        one.div_(4)
    assert_hits(module, model, device)
    config.gain = model.config.gain = 2.0
    assert_agrees(module, model, device)


def test_a_change_warns_once_and_undoing_it_brings_the_engines_back(pair, device):
    model, module = pair
    with module.cold(), model.cold(), pytest.warns(PorosWarning, match=r"self\.t has changed") as caught:
        assert_agrees(module, model, device)
        for refused in (lambda: porosx.save(module, io.BytesIO()), lambda: copy.deepcopy(module)):
            with pytest.raises(PorosError, match="has changed"):
                refused()
    assert len(caught) == 1 and module.stats.misses == 3
    assert_hits(module, model, device)
    module.fc.register_forward_hook(lambda *_: None).remove()
    module.norm.train()
    assert_hits(module.eval(), model, device)


def test_reading_and_changing_what_forward_never_reads_keep_the_engines(pair, device):
    model, module = pair
    module.note, module.config.label, module.t = "mine", "b", 2.0
    module.fc.load_state_dict(model.fc.state_dict())
    module.offset = torch.ones(4, device=device)
    module.fc.weight.detach().cpu().numpy().sum()
    assert type(module.fc) is nn.Linear and type(module.fc.weight) is nn.Parameter and module.note == "mine"
    assert [name for name, _ in module.named_modules()] == ["", "fc", "norm"]
    assert_agrees(module, model, device)
    assert_hits(module, model, device)
    assert_hits(copy.deepcopy(module), model, device)


def test_a_module_that_nobody_has_reached_into_is_not_watched(pair, device):
    model, module = pair
    nn.Sequential(module).eval().state_dict()
    list(nn.Sequential(module).parameters())
    assert_hits(module, model, device)
    assert module._forward is module._served


def test_deleting_and_strict_modules_and_shallow_copies():
    module, x = compiled(Head(), torch.randn(3, 4), on_shape_miss="error"), torch.randn(3, 4)
    other = copy.copy(module)
    del module.t
    for one in (module, other):
        with pytest.raises(PorosError, match=r"self\.t has changed"):
            one(x)
    other.t = 2.0
    assert module(x).shape == (3, 4)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.total = nn.Buffer(torch.zeros(4))
        self.eval().requires_grad_(False)

    def forward(self, x):
        self.total += self.fc(x).sum(0)
        return x + self.total

    def reset(self):
        self.total = torch.zeros_like(self.total)


def test_a_write_to_the_state_takes_effect_in_the_engines(device):
    model = Stream().to(device)
    module = compiled(model, torch.randn(3, 4, device=device))
    kept = {}

    def put_aside(one):
        kept[one] = one.total
        one.reset()

    for change in (
        lambda one: one.total.fill_(3),
        lambda one: one.reset(),
        put_aside,
        lambda one: setattr(one, "total", kept[one]),
        lambda one: setattr(one.total, "data", torch.ones(4, device=device)),
        torch.inference_mode(False)(lambda one: one.reset()),
    ):
        change(model)
        change(module)
        assert_hits(module, model, device)
        assert_agrees(module, model, device)
        assert_near(module.total, model.total)
    for one in (model, module):  # A view is left behind, so this runs in PyTorch.
        kept[one] = one.total[:2]
        one.reset()
    assert_agrees(module, model, device)
    assert_near(kept[module], kept[model])


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.t, self.calls = 2.0, 0
        self.eval().requires_grad_(False)

    def forward(self, x):
        self.calls += 1
        return self.fc(x) / self.t + self.calls

    @torch.jit.export
    def reset(self):
        self.calls = 0

    @torch.jit.export
    def twice(self, x):
        return self.forward(x) * 2


def reloaded(module):
    return porosx.load(io.BytesIO(module.save_to_buffer()))


@pytest.mark.parametrize("form", ["scripted by porosx", "scripted", "loaded"])
def test_changes_to_torchscript(form):
    model = Counter()
    module = compiled(model if form == "scripted by porosx" else torch.jit.script(model), torch.randn(3, 4))
    module = reloaded(module) if form == "loaded" else module
    assert_agrees(module, model)
    for change in (lambda one: one.reset(), lambda one: setattr(one, "calls", 7)):
        change(model)
        change(module)
        assert_hits(module, model)
        assert module.calls == model.calls
    module.t = model.t = 4.0
    assert_agrees(module, model)
    module.t = model.t = 2.0
    assert_hits(module, model)
    for one in (model, module):
        one.fc.weight.data.zero_()
    assert_agrees(module, model)


def test_a_torchscript_method_says_that_it_is_not_accelerated():
    model, x = Counter(), torch.randn(3, 4)
    module = compiled(torch.jit.script(model), x)
    with pytest.warns(PorosWarning, match=r"twice\(\) is not accelerated"):
        assert_near(module.twice(x), model.twice(x))


class InPython(Head):
    def forward(self, x):
        self.uses += 1
        return self.fc(x) / self.t + float(x.cpu().numpy().max()) + self.uses


def test_a_parent_that_runs_in_python_sees_its_changes_and_keeps_the_engines():
    model = InPython()
    module = compiled(model, torch.randn(3, 4))
    assert module.report.route == "children"
    for one in (model, module):
        one.set_temperature(4)
    assert_hits(module, model)
    assert_near(module.embed(torch.ones(3, 4)), model.embed(torch.ones(3, 4)))
    assert_hits(module, model)
    for one in (model, module):
        one.merge()
    assert_agrees(module, model)


class Cached(Head):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) != len(x):
            self.table = torch.arange(len(x), device=x.device)[:, None]
        return self.fc(x) + self.table


def test_a_cache_that_a_miss_fills_is_no_change():
    model = Cached()
    module = compiled(model, torch.randn(3, 4))
    module.set_temperature(2.0)
    assert_agrees(module, model)
    assert_hits(module, model)


def test_other_methods_call_the_compiled_forward(pair, device):
    model, module = pair
    x = torch.randn(3, 4, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_near(module.embed(x), model.embed(x))
        assert_near(next(module.stream([x])), model(x))
    assert (module.stats.misses, module.uses) == (0, 1) and module.stats.engine_calls >= 3
    with pytest.warns(PorosWarning, match="differs from what was compiled") as caught:
        assert_near(module.embed(x[:2]), model.embed(x[:2]))
    assert len(caught) == 1 and module.stats.misses == 2
    other = copy.deepcopy(module)
    assert_near(other.embed(x), model.embed(x))
    assert other.stats.engine_calls and not other.stats.misses
    with pytest.warns(PorosWarning, match="require gradients"):
        assert module.embed(x.requires_grad_()).requires_grad


KEPT = {
    "nothing": (lambda c: None, None),
    "module": (lambda c: c.fc, lambda fc: fc.register_forward_hook(lambda module, args, y: y + 3)),
    "weight": (lambda c: c.fc.weight, lambda weight: weight.data.zero_()),
    "data": (lambda c: c.fc.weight.data, lambda data: data.zero_()),
    "view": (lambda c: c.fc.weight[0], lambda row: row.zero_()),
    "generator": (lambda c: c.fc.parameters(), lambda found: next(found).zero_()),
    "list": (lambda c: c.config.order, lambda order: order.reverse()),
}


def test_only_what_the_caller_keeps_goes_on_being_checked(pair, device):
    for name, (keep, change) in KEPT.items():
        model, module = map(copy.deepcopy, pair) if change else pair
        assert len([*module.modules(), *module.parameters()]) == 7
        module(torch.randn(5, 4, device=device))  # A miss records the model too.
        kept = keep(module)
        gc.collect()
        for _ in range(8):
            assert_hits(module, model, device)
        assert len(module._access.watch._exposed) < 20, name
        if change:
            change(kept)
            change(keep(model))
            assert_agrees(module, model, device)
    assert not any(key in pair[1]._access.watch._tensors for key in pair[1]._access.watch._exposed)


def test_a_file_without_the_model_refuses_its_attributes():
    model = Head()
    module = reloaded(reloaded(compiled(model, torch.randn(3, 4))))
    with pytest.raises(PorosError, match="holds no model"):
        module.t = 4
    module.note = "mine"
    assert_hits(module, model)


def test_a_layer_swapped_through_the_table_of_children_is_refused():
    model, x = nn.Sequential(nn.Linear(4, 4)).eval(), torch.randn(2, 4)
    compiled = porosx.compile(model, (x,))
    with pytest.raises(porosx.PorosError, match="cannot be replaced"):
        compiled._modules["0"] = nn.Tanh()
    torch.testing.assert_close(compiled(x), model(x))


class Tagged(Head):
    def __init__(self):
        super().__init__()
        self.array = self.offset.numpy()

    def forward(self, x):
        weight = self.fc.weight
        return (
            self.fc(x) * getattr(weight, "gain", 1)
            + weight.requires_grad
            + (weight.grad is None)
            + self.offset
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda c: setattr(c.fc.weight, "gain", 3),
        lambda c: c.fc.requires_grad_(True),
        lambda c: setattr(c.fc.weight, "grad", torch.ones(4, 4)),
        lambda c: c.state_dict(keep_vars=True)["fc.weight"].zero_(),
        lambda c: c.array.fill(3),
    ],
    ids=["attribute", "requires_grad", "grad", "keep_vars", "array"],
)
def test_a_change_to_a_tensor_by_other_ways(change):
    model = Tagged()
    module = compiled(model, torch.randn(3, 4), device="CPU")
    assert_hits(module, model)
    change(model)
    change(module)
    assert_agrees(module, model)


def test_views_that_the_caller_keeps_are_not_taken_for_arrays():
    model = Head()
    module = compiled(model, torch.randn(3, 4), device="CPU")
    kept = module.fc.state_dict()
    module.save_to_buffer()
    assert_agrees(module, model)
    assert kept and not any(one._exported for one in module._access.watch._tensors.values())
