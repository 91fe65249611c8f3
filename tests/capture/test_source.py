import random
import threading
import warnings
from typing import Optional

import numpy as np
import pytest
import torch
from torch import fx, nn

from porosx.capture import Source, model_device
from porosx.errors import CaptureError, PorosWarning

CALLS = []


class Stateful(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.last = torch.ones(4)
        self.count = 0
        self.seen = [0]

    def forward(self, x):
        self.total += x.sum(0)
        self.count += 1
        self.seen.append(self.count)
        y = self.linear(x) + self.total + self.last * self.count + len(self.seen)
        self.last = x[0]
        return y


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.weight_norm(nn.Conv1d(2, 2, 1))
        self.lock = threading.Lock()
        self.library = np
        self.scale = torch.ones(1, requires_grad=True) * 2
        self.finish = lambda x: x * self.scale

    def forward(self, x):
        with self.lock:
            return self.finish(self.conv(x))


def forms(model, x):
    return {
        "module": lambda: model,
        "script": lambda: torch.jit.script(model),
        "trace": lambda: torch.jit.trace(model, x),
        "frozen": lambda: torch.jit.freeze(torch.jit.script(model)),
        "fx": lambda: fx.symbolic_trace(model),
        "exported": lambda: torch.export.export(model, (x,)),
        "unlifted": lambda: torch.export.export(model, (x,)).module(),
        "function": lambda: lambda x: model(x),
        "method": lambda: model.forward,
    }


FORMS = list(forms(None, None))


@pytest.mark.filterwarnings("error::porosx.errors.PorosWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_copied_privately_onto_the_device(form, device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.shift = torch.ones(4)

        def forward(self, x):
            return self.linear(x) + self.shift + torch.arange(4, device=x.device)

    model, x = Net().eval(), torch.randn(2, 4)
    expected = model(x).detach()
    given = forms(model, x)[form]()
    source = Source.open(given, torch.device(device))
    assert model_device(given) == torch.device("cpu") and source.device.type == device
    assert len(source.parameters.parameters) == 1 and model.linear.weight.requires_grad
    if form != "frozen":
        model.linear.weight.data.zero_()
    result = source.module(x.to(device))
    assert not result.requires_grad
    torch.testing.assert_close(result.cpu(), expected, atol=1e-2 if device == "cuda" else 0, rtol=0)
    source.offload()
    assert all(weight.is_cpu for weight in source.module.parameters())
    source.reload()
    assert torch.equal(source.module(x.to(device)), result)


def test_what_deepcopy_refuses_is_copied():
    model, x = Awkward().eval(), torch.randn(1, 2, 3)
    expected = model(x).detach()
    source = Source.open(model)
    model.scale = torch.zeros(1)
    assert torch.equal(source.module(x), expected)


@pytest.mark.parametrize("form", ["module", "script"])
def test_preserved_restores_state_in_place(form, device):
    model, x = Stateful().eval().to(device), torch.randn(2, 4, device=device)
    model.last = model.last.to(device)
    source = Source.open(forms(model, x)[form]())
    total = source.module.total
    runs = []
    for _ in range(2):
        with source.preserved():
            runs.append([source.module(x) + torch.rand(1, device=device) for _ in range(3)])
            runs[-1].append(torch.tensor([random.random(), np.random.rand(), torch.rand(1)]))
    torch.testing.assert_close(*runs, atol=0, rtol=0)
    assert source.module.total is total and not total.any()
    assert (source.module.count, model.count) == (0, 0)


@pytest.mark.parametrize(("folder", "watched"), [("project", True), ("other/lib/site-packages", False)])
def test_the_globals_of_an_installed_library_are_not_the_models_state(folder, watched):
    space = {"calls": []}
    exec(compile("def hook(*_): calls.append(1)", f"/{folder}/hooks.py", "exec"), space)
    model = nn.ReLU().eval()
    model.register_forward_hook(space["hook"])
    source = Source.open(model)
    with source.preserved() as before:
        source.module(torch.ones(1))
        assert bool(before.python_changes()) == watched


def test_preserved_undoes_what_hooks_do_outside_the_model():
    model, seen = nn.Linear(2, 2).eval(), []
    model.register_forward_hook(lambda *_: seen.append(1) or CALLS.append(1))
    source = Source.open(model)
    with source.preserved():
        source.module(torch.ones(2))
        assert seen == CALLS == [1]
    assert seen == CALLS == []


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("module", "copy in eval"),
        ("script", "copy in eval"),
        ("trace", "before tracing"),
        ("exported", "before"),
    ],
)
def test_training_mode_warns_once(form, message):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.ones(64, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = forms(model, x)[form]()
    with pytest.warns(PorosWarning, match=message) as caught:
        source = Source.open(given)
    assert len(caught) == 1 and model.training
    assert bool((source.module(x) == 0).any()) == ("before" in message)


def test_parameters_come_from_the_schema():
    def function(xs: list[torch.Tensor], mask: Optional[torch.Tensor] = None, scale: float = 2.0):  # noqa: UP045
        return xs[0] * scale

    parameters = Source.open(torch.jit.script(function)).parameters.parameters
    assert [p.annotation for p in parameters.values()] == [list[torch.Tensor], torch.Tensor | None, float]
    assert parameters["scale"].default == 2.0


@pytest.mark.parametrize(
    "model", [None, nn.Linear, {"weight": torch.ones(1)}, nn.Linear(1, 1, device="meta")]
)
def test_what_is_no_model_is_refused(model):
    with pytest.raises(CaptureError, match=r"model must be|meta device"):
        Source.open(model)
