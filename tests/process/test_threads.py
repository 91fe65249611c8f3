"""Compiling beside other threads."""

import builtins
import contextlib
import math
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import porosx

PROBES = []
"""What another thread does in the middle of each run of `Probed`."""


class Probed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x):
        PROBES[0]()
        return self.conv(x).relu().view(len(x), -1)


@contextlib.contextmanager
def meanwhile(function):
    results = []
    with ThreadPoolExecutor(1) as other:
        # The model cannot reach the results through an iterator, so they do not count as its state.
        PROBES[:] = [iter(lambda: results.append(other.submit(function).result(30)), 0).__next__]
        yield results


def compile_probed(device):
    shapes = porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 8, 8), max_shape=(4, 3, 8, 8))
    return porosx.compile(Probed().eval().to(device), [shapes], porosx.PorosOptions(cache_dir=None))


def draw(device):
    return torch.rand(1).item(), torch.rand(1, device=device).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(5), random.seed(5), np.random.seed(5)


def test_another_threads_random_numbers_are_those_of_its_seed(device):
    model, x = Probed().eval().to(device), torch.randn(2, 3, 8, 8, device=device)
    seed()
    with meanwhile(lambda: draw(device)) as drawn:
        compiled = porosx.compile(model, x, porosx.PorosOptions(cache_dir=None))
    seed()
    assert len(drawn) > 3 and drawn == [draw(device) for _ in drawn]
    assert compiled.report.coverage == 1 and compiled.report.check.verdict == "verified"


def test_another_thread_sees_the_usual_process(device):
    x, linear = torch.ones(3), nn.Linear(3, 3)
    optimised = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    optimised(x)

    def look():
        try:
            warnings.warn("from another thread", stacklevel=1)
            warned = False
        except UserWarning:
            warned = True
        return (
            warned,
            torch.backends.cudnn.conv.fp32_precision,
            torch.backends.cuda.matmul.fp32_precision,
            torch.compiler.is_exporting(),
            torch.compiler.is_compiling(),
            torch.fx._symbolic_trace.is_fx_symbolic_tracing(),
            torch.fx.experimental.proxy_tensor.get_proxy_mode(),
            repr((math.pow(2, 3), max(torch.arange(3)), len(x), linear(x))),
            optimised(x).tolist(),
        )

    warnings.filterwarnings("error", "from another thread")
    with meanwhile(look) as seen:
        compiled = compile_probed(device)
    assert len(seen) > 3 and all(one == look() for one in seen)
    assert compiled.report.coverage == 1 and compiled.report.check.verdict == "verified"


def test_hits_and_misses_are_served_during_a_compile(device):
    model, x = nn.Linear(4, 4).eval().to(device), torch.randn(2, 4, device=device)
    served = porosx.compile(model, x, porosx.PorosOptions())
    with pytest.warns(porosx.PorosWarning), meanwhile(lambda: (served(x), served(x[:1]))) as answers:
        served(x[:1])
        compile_probed(device)
    assert answers
    for hit, miss in answers:
        torch.testing.assert_close((hit, miss), (served(x), model(x[:1])))


def test_two_threads_compile_at_once(device):
    def state():
        return builtins.len, builtins.max, math.pow, nn.Module.__call__, random.random, np.random.rand

    def work(width):
        model = nn.Linear(width, width).eval().to(device)
        together.wait()
        shapes = porosx.Input(min_shape=(1, width), opt_shape=(2, width), max_shape=(8, width))
        compiled = porosx.compile(model, [shapes], porosx.PorosOptions(cache_dir=None))
        x = torch.randn(5, width, device=device)
        return compiled, (compiled(x) - model(x)).abs().max()

    before, together = state(), threading.Barrier(4)
    with ThreadPoolExecutor(4) as threads, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = list(threads.map(work, range(4, 8)))
        warnings.warn("still on", stacklevel=1)
    assert state() == before and not torch.compiler.is_exporting()
    assert str(caught[-1].message) == "still on"
    for compiled, error in results:
        assert compiled.report.coverage == 1 and not compiled.stats.misses and error < 5e-3


@torch.library.custom_op("porosx_test::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_fake(torch.empty_like)

DRAWS = {
    "factories": lambda x: x + torch.randn(4, device=x.device) + torch.randperm(4, device=x.device),
    "like": lambda x: x + torch.rand_like(x) + torch.randint_like(x, 9) + torch.bernoulli(x.sigmoid()),
    "dropout": lambda x: F.dropout(x, 0.5, training=True) + torch.native_dropout(x, 0.5, True)[0],
    "attention": lambda x: F.scaled_dot_product_attention(*[x.repeat(1, 1, 4, 4)] * 3, dropout_p=0.5),
    "custom op": noisy,
    "python": lambda x: x + random.random() + np.random.rand(),
}


class Drawing(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.linear, self.draw = nn.Linear(4, 4), DRAWS[name]

    def forward(self, x):
        return self.draw(self.linear(x))


@pytest.mark.filterwarnings("ignore::porosx.PorosWarning")
@pytest.mark.parametrize("name", DRAWS)
def test_a_random_model_is_verified_without_the_shared_generators(name, device):
    model, x = Drawing(name).eval().to(device), torch.randn(2, 4, device=device)
    seed()
    expected = draw(device)
    seed()
    compiled = porosx.compile(model, x, porosx.PorosOptions(cache_dir=None))
    assert draw(device) == expected
    assert compiled.report.check.verdict == "verified"
    assert len({compiled(x).sum().item() for _ in range(8)}) > 1
