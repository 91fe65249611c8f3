"""Results share memory with each other, the inputs and the state as they do in eager."""

import copy
import io
import random
import sys

import pytest
import torch
from torch import nn

import porosx
from tests.support.programs import assert_ran_in_engine, assert_same, module

pytestmark = pytest.mark.filterwarnings("ignore::porosx.errors.PorosWarning")


def assert_writes_spread_alike(compiled, model, x, tolerance=1e-5):
    """A write to each result in turn shows in the same results, and in the input."""
    for _ in range(3):  # The first call records a CUDA graph, and later ones replay it.
        sides = [(*function(given), given) for function, given in ((compiled, x.clone()), (model, x.clone()))]
        for ours, theirs in zip(*sides, strict=True):
            ours.detach().add_(1), theirs.detach().add_(1)
            assert_same(*sides, tolerance)


@module
def views(self, x):
    y, z, w = x.sin(), x.cos(), x.tanh().t()
    y.mul_(2)
    return y, y[0], y, z[:2], z[1:].reshape(-1), w, w.t().view(-1), x[1], x.t().chunk(2)[1], x.abs()


def test_results_share_memory(target):
    compiled = target.compile(views, (target.randn(3, 4),))
    assert_writes_spread_alike(compiled, views, target.randn(3, 4))
    assert_ran_in_engine(compiled)
    results = compiled(target.randn(3, 4))
    assert results[0] is results[2]


def test_views_by_dynamic_sizes_in_every_copy():
    @module
    def model(self, x):
        y = x.sin()
        return y.view(x.size(0) * 2, -1), y[x.size(0) - 1], x.view(x.size(0), 2, 2)

    ranged = porosx.Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(8, 4))
    compiled = porosx.compile(model, ranged, porosx.PorosOptions(unconst_ops_thres=0))
    loaded = [load(io.BytesIO(compiled.save_to_buffer())) for load in (porosx.load, torch.jit.load)]
    for one in (compiled, copy.deepcopy(compiled), *loaded):
        for rows in (2, 7):
            assert_writes_spread_alike(one, model, torch.randn(rows, 4))
    assert_ran_in_engine(compiled)


class Accumulating(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3, 4))

    def forward(self, x):
        self.total.add_(x.sin())
        return self.total[0], self.total * 2


def test_a_view_of_the_state(device):
    model, x = Accumulating().eval().to(device), torch.randn(3, 4, device=device)
    compiled = porosx.compile(model, (x,), porosx.PorosOptions(unconst_ops_thres=0))
    copies = [copy.deepcopy(compiled), porosx.load(io.BytesIO(compiled.save_to_buffer()))]
    for one in (compiled, *copies):
        assert_writes_spread_alike(one, copy.deepcopy(model), x, 1e-4)
        assert one.stats.engine_calls == 3


def test_the_sweep_finds_what_comparing_each_pair_does():
    from porosx.runtime.overlap import overlapping

    rng, memory = random.Random(0), torch.arange(64)
    for _ in range(500):
        starts = [rng.randrange(56) for _ in range(6)]
        pieces = [memory[start : start + rng.randrange(8) : rng.choice([1, 2])] for start in starts]
        written = set(rng.sample(range(4), rng.randrange(3)))
        spans = [set(range(one[0], one[-1] + 1)) if len(one) else set() for one in pieces]
        pairs = {(a, b) for a in range(4) for b in (*written, 4, 5) if a != b and spans[a] & spans[b]}
        found = overlapping(pieces[:4], written, pieces[4:])
        assert found in pairs if pairs else found is None


def test_many_written_inputs_are_checked_also_in_torchscript():
    @module
    def model(self, items: list[torch.Tensor]):
        return torch.stack([item.add_(1) for item in items]).sin()

    compiled = porosx.compile(torch.jit.script(model), (list(torch.zeros(20, 3)),), {"unconst_ops_thres": 0})
    for one in (compiled, torch.jit.load(io.BytesIO(compiled.save_to_buffer()))):
        for pick in (range(20), [*range(19), 7]):
            ours, theirs = torch.zeros(20, 3), torch.zeros(20, 3)
            assert_same(one([ours[at] for at in pick]), model([theirs[at] for at in pick]))
            assert_same(ours, theirs)
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 1)


def test_the_check_for_overlap_is_linear_in_the_inputs():
    def calls_made(count):
        given, events = [torch.ones(2) for _ in range(count)], []
        module = porosx.compile(
            lambda xs: [x.add_(1) * 2 for x in xs], (given,), porosx.PorosOptions(verify=False)
        )
        module(given)
        sys.setprofile(lambda *_: events.append(None))
        try:
            module(given)
        finally:
            sys.setprofile(None)
        assert not module.stats.misses
        return len(events)

    assert calls_made(80) < 5 * calls_made(20)
