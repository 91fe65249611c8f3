"""Unused draws are merged, and the generator ends where the model leaves it."""

import torch

from porosx import ir
from porosx.passes.merge_draws import merge_draws
from tests.support.graphs import graph_of
from tests.support.rewrites import ops, rewritten


def layer_drop(x):
    for layer in range(40):
        torch.rand([])
        x = x + torch.rand([]) if layer == 20 else x.tanh()
    torch.rand([], dtype=torch.float64)
    return x


def test_each_run_of_unused_draws_becomes_one():
    x = torch.ones(3)
    graph = rewritten(graph_of(layer_drop, x), merge_draws)
    assert ops(graph).count("rand") == 4
    ends = []
    for run in (lambda: ir.execute(graph, [x])[0], lambda: layer_drop(x)):
        torch.manual_seed(0)
        ends.append([run(), torch.get_rng_state()])
    torch.testing.assert_close(*ends, rtol=0, atol=0)
