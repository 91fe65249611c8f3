"""State outside the model, and what `forward` assigns in a miss: hits follow eager, or stop."""

import argparse
import contextvars
import copy
import io
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import porosx
from tests.support.small import assert_near, compiled

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")

HERE = sys.modules[__name__]
SCALE, UNREAD = 2.0, 0
SETTINGS = {"shift": 1.0, "rate": 0.1}
ARGUMENTS = argparse.Namespace(gain=1.0, epochs=3)
OFFSET, WEIGHTS = torch.ones(4), np.ones(4, np.float32)
TABLES, LONGEST = {}, None
library = types.ModuleType("library")
library.POWER = 1


def activation(x):
    return x.tanh()


class Base(nn.Module):
    temperature = 1.0

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.eval().requires_grad_(False)


class Reading(Base):
    @torch.no_grad()
    def forward(self, x):
        y = activation(self.fc(x)) * SCALE / self.temperature + SETTINGS["shift"] + OFFSET * float(WEIGHTS[0])
        y = y * ARGUMENTS.gain * library.POWER + getattr(self, "extra", 0)
        return self.finish(y + int(os.environ.get("POROSX_TEST_BIAS", "0")))

    def finish(self, y):
        return y


class InPython(nn.Module):
    """A parent that takes the `children` route."""

    def __init__(self, child):
        super().__init__()
        self.child = child
        self.eval()

    def forward(self, x):
        return self.child(x) + x.numpy().ndim


def served(module, model, *rows):
    """The counts of hits and misses, once each call is shown to give eager's result."""
    module.stats.reset_calls()
    for count in rows:
        x = torch.randn(count, 4)
        assert_near(module(x), model(x), 1e-5)
    return module.stats.engine_calls, module.stats.misses


def on_cpu(model, inputs=None, **options):
    return compiled(model, torch.randn(3, 4) if inputs is None else inputs, device="CPU", **options)


CHANGES = {
    "global": lambda patch: patch.setattr(HERE, "SCALE", 5.0),
    "function": lambda patch: patch.setattr(HERE, "activation", torch.relu),
    "item": lambda patch: patch.setitem(SETTINGS, "shift", 3.0),
    "attribute": lambda patch: patch.setattr(ARGUMENTS, "gain", 3.0),
    "module": lambda patch: patch.setattr(library, "POWER", 3),
    "tensor": lambda patch: patch.setattr(HERE, "OFFSET", torch.zeros(4)),
    "array": lambda patch: patch.setattr(HERE, "WEIGHTS", WEIGHTS * 3),
    "class": lambda patch: patch.setattr(Base, "temperature", 4.0),
    "subclass": lambda patch: patch.setattr(Reading, "temperature", 4.0),
    "new in the class": lambda patch: patch.setattr(Base, "extra", 4.0, raising=False),
    "method": lambda patch: patch.setattr(Reading, "finish", lambda self, y: -y),
    "environment": lambda patch: patch.setenv("POROSX_TEST_BIAS", "7"),
}


@pytest.mark.parametrize("wrap", [lambda model: model, InPython], ids=["export", "children"])
def test_a_change_outside_the_model_takes_effect_until_it_is_undone(wrap):
    model = wrap(Reading())
    module = on_cpu(model)
    for name, change in CHANGES.items():
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            assert served(module, model, 3, 5, 3)[0] == 0, name
        assert served(module, model, 3) == (1, 0), name


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.mul_(3),
        lambda t: setattr(t, "data", t * 3),
        lambda t: t.data.mul_(3),
        lambda t: t.numpy().fill(3),
    ],
)
def test_a_write_to_a_global_tensor(write, monkeypatch):
    monkeypatch.setattr(HERE, "OFFSET", torch.ones(4))
    model = Reading()
    module = on_cpu(model)
    write(OFFSET)
    assert served(module, model, 3, 5) == (0, 2)


class Rewriting(Base):
    def forward(self, x):
        if len(x) > 8:
            OFFSET.data.fill_(len(x))
        return self.fc(x) * OFFSET.mean()


def test_a_miss_that_writes_to_a_large_global_tensor(monkeypatch):
    monkeypatch.setattr(HERE, "OFFSET", torch.ones(1 << 16))
    model = Rewriting()
    assert served(on_cpu(model), model, 3, 5, 3, 16, 3) == (2, 3)


def test_an_array_of_a_weight_that_is_kept_across_calls():
    model = Exact()
    module = on_cpu(model)
    arrays = [one.fc.weight.numpy() for one in (module, model)]
    assert served(module, model, 3, 3) == (2, 0)
    for by, counts in [(2, (0, 2)), (0.5, (2, 0))]:
        for array in arrays:
            array *= by
        assert served(module, model, 3, 3) == counts


def test_an_equal_value_and_what_is_never_read_keep_the_engines(monkeypatch):
    model = Reading()
    module = on_cpu(model)
    monkeypatch.setattr(HERE, "SCALE", float("2"))
    monkeypatch.setattr(HERE, "UNREAD", -1)
    monkeypatch.setitem(SETTINGS, "rate", 0.5)
    monkeypatch.setattr(ARGUMENTS, "epochs", 9)
    monkeypatch.setattr(Base, "version", 9, raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert served(module, model, 3, 3) == (2, 0)


def test_the_change_is_named_and_new_weights_compile_it_in(monkeypatch):
    model = Reading()
    module, strict = on_cpu(model), on_cpu(model, on_shape_miss="error")
    monkeypatch.setattr(HERE, "SCALE", 5.0)
    for refused in (lambda: strict(torch.ones(3, 4)), lambda: module.save(io.BytesIO())):
        with pytest.raises(porosx.PorosError, match="the global SCALE has changed"):
            refused()
    with pytest.warns(porosx.PorosWarning, match="the global SCALE has changed"):
        assert served(module, model, 3) == (0, 1)
    assert served(torch.compile(copy.copy(module), backend="eager"), model, 3) == (0, 1)
    module.load_state_dict(model.state_dict())
    assert served(module, model, 3) == (1, 0)


def test_a_variable_of_a_closure():
    scale, fc = 2.0, Base().fc

    def model(x):
        return fc(x) * scale

    module = on_cpu(model)
    scale = 3.0
    assert served(module, model, 3) == (0, 1)


def _local():
    local = threading.local()
    local.scale = 1
    return local


@pytest.mark.parametrize(
    ("make", "read", "change"),
    [
        (lambda: contextvars.ContextVar("scale", default=1), lambda one: one.get(), lambda one: one.set(3)),
        (_local, lambda one: one.scale, lambda one: setattr(one, "scale", 3)),
        (threading.Event, lambda one: one.is_set(), lambda one: one.set()),
        (lambda: [1.0] * 20, lambda one: one[-1], lambda one: one.append(3.0)),
        (set, lambda one: "on" in one, lambda one: one.add("on")),
        (lambda: None, lambda _: globals()["UNREAD"], lambda _: globals().update(UNREAD=UNREAD + 1)),
    ],
)
def test_other_holders_of_a_setting(make, read, change):
    holder = make()

    def model(x):
        return LAYER(x) + read(holder)

    module = on_cpu(model)
    assert served(module, model, 3) == (1, 0)
    change(holder)
    assert served(module, model, 3) == (0, 1)


LAYER = Base().fc


def test_a_function_that_names_a_module_and_a_number(monkeypatch):
    def model(x):
        return LAYER(x) * SCALE

    module = on_cpu(model)
    monkeypatch.setattr(HERE, "SCALE", 5.0)
    assert served(module, model, 3, 5) == (0, 2)


class Counting(Base):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.fc(x) * library.POWER + self.calls


def test_a_global_of_a_scripted_model(monkeypatch):
    model = Counting()
    module = on_cpu(model)
    assert module.report.route == "script" and served(module, model, 3) == (1, 0)
    monkeypatch.setattr(library, "POWER", 4)
    assert served(module, model, 3, 3) == (0, 2)
    monkeypatch.undo()
    assert served(module, model, 3) == (1, 0)


@pytest.mark.parametrize("wrap", [lambda model: model, InPython], ids=["export", "children"])
def test_a_global_module_hook(wrap):
    model = wrap(nn.Sequential(Base().fc, nn.Tanh()).eval())
    module = on_cpu(model)
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 2 if type(m) is nn.Linear else y):
        assert served(module, model, 3)[0] == 0
    assert served(module, model, 3) == (1, 0)


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (lambda x: x + torch.ones(4), 0),
        (lambda x: x * (torch.arange(4) / 3), 0),
        (lambda x: x + torch.tensor([0.5]), 0),
        (lambda x: x.to(torch.get_default_dtype()) + 1, 0),
        (lambda x: x * 2 + torch.ones(4, dtype=x.dtype), 1),
    ],
)
def test_the_default_dtype(function, hits):
    x = torch.randn(3, 4)
    module = on_cpu(function)
    torch.set_default_dtype(torch.float64)
    try:
        assert_near(module(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert module.stats.engine_calls == hits


class Rescaled(Base):
    """As a rotary embedding with dynamic scaling."""

    def __init__(self, how, resets=False):
        super().__init__()
        self.how, self.resets, self.longest = how, resets, 8
        self.table, self.settings = nn.Buffer(torch.ones(4)), {"limit": 100.0}

    def forward(self, x):
        if len(x) > self.longest:
            self.longest = len(x)
            self.how(self, len(x) / 8)
        elif self.resets and len(x) < 8 < self.longest:
            self.longest, self.table = 8, torch.ones(4)
        return (self.fc(x) * self.table).clamp(max=self.settings["limit"])


ASSIGNMENTS = {
    "buffer": lambda m, by: setattr(m, "table", torch.ones(4) / by),
    "in place": lambda m, by: m.table.div_(by),
    "data": lambda m, by: setattr(m.table, "data", m.table / by),
    "through data": lambda m, by: m.table.data.div_(by),
    "a weight through data": lambda m, by: m.fc.weight.data.copy_(m.fc.weight.flip(0) * by),
    "through NumPy": lambda m, by: m.table.numpy().fill(by),
    "weight": lambda m, by: setattr(m.fc, "weight", nn.Parameter(m.fc.weight * by, False)),
    "item": lambda m, by: m.settings.update(limit=-by),
    "a value that the examples do not show": lambda m, by: m.settings.update(limit=50.0),
}


@pytest.mark.parametrize("how", ASSIGNMENTS.values(), ids=ASSIGNMENTS)
@pytest.mark.parametrize("wrap", [lambda model: model, InPython], ids=["export", "children"])
def test_what_a_miss_assigns_reaches_later_calls(how, wrap):
    model = wrap(Rescaled(how))
    module = on_cpu(model)
    assert served(module, model, 3, 5, 3)[0] == 2
    assert served(module, model, 16, 3, 32, 3, 12)[0] == 0


@pytest.mark.parametrize("reach", [False, True])
def test_a_hit_resets_what_eager_would(reach):
    model = Rescaled(ASSIGNMENTS["buffer"], resets=True)
    module = on_cpu(model)
    kept = list(module.modules()) if reach else None
    assert served(module, model, 32, 3, 16, 3, 3) == (3, 2), kept


class Growing(Base):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = torch.zeros(len(x), 4)
            self.table[:, ::2] = torch.arange(len(x))[:, None].sin()
        return self.fc(x) + self.table[: len(x)]


class Keyed(Base):
    def forward(self, x):
        if len(x) not in TABLES:
            TABLES[len(x)] = torch.arange(len(x))[:, None]
        return self.fc(x) + TABLES[len(x)]


class Lazy(Base):
    def forward(self, x):
        global LONGEST
        LONGEST = max(len(x), LONGEST or 8)
        return self.fc(x) / LONGEST


@pytest.mark.parametrize("kind", [Growing, Keyed])
@pytest.mark.parametrize("wrap", [lambda model: model, InPython], ids=["export", "children"])
def test_a_harmless_cache_keeps_the_engines(kind, wrap, monkeypatch):
    monkeypatch.setattr(HERE, "TABLES", {})
    model = wrap(kind())
    module = on_cpu(model)
    assert served(module, model, 3, 16, 3, 32, 5, 3)[0] == 3


def test_a_harmless_cache_keeps_a_range():
    model = Growing()
    module = on_cpu(model, porosx.Input(min_shape=(2, 4), max_shape=(8, 4)))
    assert served(module, model, 4, 16, 2, 7, 8) == (4, 1)


def test_a_global_that_a_miss_assigns(monkeypatch):
    monkeypatch.setattr(HERE, "LONGEST", None)
    model = Lazy()
    module = on_cpu(model)
    assert served(module, model, 3, 3) == (2, 0)
    assert served(module, model, 16, 3) == (0, 2)


class Exact(Base):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) != len(x):
            self.table = torch.arange(len(x))[:, None]
        return self.fc(x) + self.table


def test_ever_new_caches_are_not_all_traced(monkeypatch):
    model, traces = Exact(), []
    module, trace = on_cpu(model), porosx.capture.retracing.trace_module
    monkeypatch.setattr(porosx.capture.retracing, "trace_module", lambda *a: traces.append(1) or trace(*a))
    hits, _ = served(module, model, *(rows for other in range(4, 44) for rows in (other, 3, 3)))
    assert hits >= 40 and len(traces) <= 12


def test_a_new_class_for_a_child():
    class Doubling(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    model = Exact()
    module = on_cpu(model)
    module.fc.__class__ = model.fc.__class__ = Doubling
    assert served(module, model, 3) == (0, 1)
    module.fc.__class__ = model.fc.__class__ = nn.Linear
    assert served(module, model, 3) == (1, 0)
