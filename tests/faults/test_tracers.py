"""A tracer or transform around a compiled module gets the model's function, not one of its results."""

import gc
import io

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import porosx

pytestmark = pytest.mark.filterwarnings("ignore")

TRACERS = {
    "jit": lambda model, x: torch.jit.trace(model, x),
    "make_fx": lambda model, x: make_fx(model)(x),
    "make_fx-pre-dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "dynamo": lambda model, x: torch.compile(model, backend="eager"),
    "vmap": lambda model, x: lambda y: torch.vmap(model)(torch.stack([x, y]))[1],
    "porosx": lambda model, x: porosx.compile(model, (x,)),
}


@pytest.fixture
def pair(device):
    model, x = nn.Linear(4, 4).eval().to(device), torch.randn(2, 4, device=device)
    return model, porosx.compile(model, (x,), porosx.PorosOptions(verify=False)), x


def test_each_tracer_gets_the_function(pair):
    model, compiled, x = pair
    for name, tracer in TRACERS.items():
        traced = tracer(nn.Sequential(compiled, nn.Tanh()).eval(), x)
        for y in (x, x + 1):
            torch.testing.assert_close(traced(y), model(y).tanh(), atol=5e-3, rtol=5e-3, msg=name)
    slopes = [torch.func.grad(lambda y, one=one: one(y).sum())(x) for one in (compiled, model)]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_model_with_a_compiled_part_compiles_and_leaves_it_working(pair, hooked):
    model, compiled, x = pair
    if hooked:
        for one in (model, compiled):
            one.register_forward_hook(lambda module, args, result: -result)
    outer = porosx.compile(nn.Sequential(compiled, nn.Tanh()).eval(), (x,), {"unconst_ops_thres": 0})
    gc.collect()
    assert hooked or outer.report.coverage == 1
    for _ in range(3):
        torch.testing.assert_close(outer(x + 1), model(x + 1).tanh(), atol=5e-3, rtol=5e-3)
        torch.testing.assert_close(compiled(x + 1), model(x + 1), atol=5e-3, rtol=5e-3)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (3, 0)


def test_no_copy_releases_what_the_model_owns():
    released = []

    class Handle:
        def __del__(self):
            released.append(True)

    model = nn.Linear(4, 4).eval()
    model.handle = Handle()
    porosx.compile(model, (torch.randn(2, 4),))
    gc.collect()
    assert not released


def test_dynamo_still_reaches_the_engine(pair):
    _, compiled, x = pair
    torch.compile(nn.Sequential(compiled, nn.Tanh()), backend="eager")(x)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 0)


@pytest.mark.parametrize("name", ["jit", "make_fx", "export", "vmap"])
@pytest.mark.parametrize("scripted", [False, True])
def test_a_loaded_module_is_right_or_says_why_not(name, scripted):
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    compiled = porosx.compile(torch.jit.script(model) if scripted else model, (x,), {"verify": False})
    outer = nn.Sequential(porosx.load(io.BytesIO(compiled.save_to_buffer())), nn.Tanh())
    try:
        result = TRACERS[name](outer, x)(x + 1)
    except porosx.PorosError as error:
        assert "cannot see into an engine" in str(error)
    else:
        torch.testing.assert_close(result, model(x + 1).tanh())


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.yes, self.no = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return torch.cond(x.mean() > 0, self.yes, self.no, (self.stem(x),))


def test_cond_over_submodules(device):
    model, x = Conditional().eval().to(device), torch.rand(2, 4, device=device)
    compiled = porosx.compile(model, [(x,), (-x,)])
    for y in (x, -x):
        with torch.no_grad():
            torch.testing.assert_close(compiled(y), model(y), atol=5e-3, rtol=5e-3)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (4, 0)
