"""What the code of an installed package reads of a call, and patches to such a package."""

import collections
import importlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx.process import export_switches
from tests.faults.test_questions import BATCHES, Row, Table, both, served, tagged

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")

SOURCE = """
import functools
import torch

GAIN, CALLS, SETTINGS = 1.0, 0, {"shift": 0.0}

def scale_of(given):
    return getattr(given, "scale", 1) * getattr(given, "_sign", 1)

def activation(x):
    return x.tanh()

ACTIVATIONS = {"usual": activation}

def offset():
    return 0.0

class Block(torch.nn.Module):
    temperature = 1.0

    def forward(self, x):
        y = activation(x) * GAIN / self.temperature + SETTINGS["shift"] + offset()
        return ACTIVATIONS["usual"](torch.nn.functional.softplus(y))

def halved(size):
    return size // 2

cached = functools.lru_cache(halved)

def half(size):
    try:
        return cached(size)
    except TypeError:
        return halved(size)

def kind(size):
    return 2 if type(size) is int else 3
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed")
    del sys.modules["installed"]


@pytest.mark.parametrize(
    "make", [torch.clone, lambda x: Table({0: x}), lambda x: Row([x]), lambda x: collections.UserDict({0: x})]
)
def test_an_attribute_that_a_helper_reads(package, make):
    x = torch.randn(4, 4)
    module, model = both(lambda m, given: m.fc(given[0]) * package.scale_of(given), make(x))
    assert served(module, model, make(x), tagged(make(x), scale=3), tagged(make(x), _sign=-1)) == (1, 2)


def test_a_fallback_from_a_cache_keeps_the_range(package):
    module, model = both(lambda m, x: m.fc(x) + package.half(x.shape[0]), BATCHES)
    assert module.report.route == "export"
    assert served(module, model, torch.randn(5, 4), torch.randn(8, 4)) == (2, 0)


def test_the_type_of_a_size(package):
    module, model = both(lambda m, x: m.fc(x) * package.kind(x.shape[0]), BATCHES)
    assert served(module, model, torch.randn(3, 4), torch.randn(8, 4)) == (1, 1)
    assert "type" not in vars(package)


def test_a_patch_takes_effect_until_it_is_undone(package):
    def function(m, x):
        return F.gelu(m.block(m.fc(x))) * math.sqrt(2) + torch.nn.functional.silu(x) + package.offset()

    module, model = both(function, x := torch.randn(4, 4), block=package.Block())
    changes = [
        (F, "gelu", torch.relu),
        (F, "silu", torch.zeros_like),
        (math, "sqrt", abs),
        (F, "linear", lambda x, *_: x),
        (nn.Linear, "forward", lambda self, x: x),
        (F, "softplus", torch.sin),
        (package, "activation", torch.cos),
        (package, "offset", lambda: 2.0),
        (package, "GAIN", 3.0),
        (package.Block, "temperature", 4.0),
        (package.Block, "forward", lambda self, x: x),
        (package.SETTINGS, "shift", 1.0),
        (package.ACTIVATIONS, "usual", torch.exp),
    ]
    for holder, name, value in changes:
        with pytest.MonkeyPatch.context() as patch:
            (patch.setitem if isinstance(holder, dict) else patch.setattr)(holder, name, value)
            assert served(module, model, x) == (0, 1), name
        assert served(module, model, x) == (1, 0), name
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "mish", torch.relu)
        patch.setattr(package, "CALLS", 7)
        patch.setattr(package, "GAIN", float("1"))
        assert served(module, model, x) == (1, 0)


def test_what_another_threads_trace_overrides_is_no_patch():
    module, model = both(lambda m, x: m.fc(x) * math.pow(2, 3), x := torch.randn(4, 4))
    with export_switches(), ThreadPoolExecutor(1) as other:
        assert other.submit(served, module, model, x).result() == (1, 0)
