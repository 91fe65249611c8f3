"""No-op, dead-code and duplicate removal."""

import pytest
import torch
import torch.nn.functional as F

from porosx.passes import BUILT_IN
from porosx.passes.remove_dead_code import remove_dead_code
from porosx.passes.remove_duplicates import remove_duplicates
from porosx.passes.remove_no_ops import remove_no_ops
from tests.support.graphs import graph_of
from tests.support.rewrites import assert_same, checked, keep, ops, rewritten, run

NO_OPS = {
    "dropout": lambda x: F.dropout(x, 0.5, False),
    "dropout2d": lambda x: F.dropout2d(x, 0.5, False),
    "detach": lambda x: x.detach(),
    "clone": lambda x: x.clone(),
    "cast": lambda x: x.to(torch.float32, copy=True),
    "reshape": lambda x: x.reshape(2, -1, 4, 4),
    "expand": lambda x: x.expand(2, -1, -1, -1),
    "slice": lambda x: x[:, 0:9],
    "permute": lambda x: x.permute(0, 1, 2, 3),
    "pad": lambda x: F.pad(x, [0, 0]),
    "repeat": lambda x: x.repeat(1, 1, 1, 1),
}


@pytest.mark.parametrize("no_op", NO_OPS.values(), ids=NO_OPS)
def test_no_ops_go(no_op):
    assert ops(checked([remove_no_ops], lambda x: no_op(x).exp(), torch.randn(2, 3, 4, 4))) == ["exp"]


@pytest.mark.parametrize("no_op", NO_OPS.values(), ids=NO_OPS)
def test_outputs_share_memory_as_before(no_op):
    def function(x):
        y = x.exp()
        return no_op(x), y, no_op(no_op(y))[0], no_op(y)

    checked(BUILT_IN, function, torch.randn(2, 3, 4, 4))


def test_ops_that_only_look_like_no_ops_stay():
    def function(x):
        return (x.transpose(0, 1) + F.pad(x, [1, -1]) + x.mT.contiguous()).double().float()

    x = torch.randn(3, 3)
    assert ops(checked([remove_no_ops], function, x)) == ops(graph_of(function, x))


def test_a_slice_that_is_whole_only_at_the_example_stays():
    graph = checked(BUILT_IN, lambda x: x[:4] + 1, torch.randn(4), ranges={0: {0: (2, 9)}})
    assert_same(graph, lambda x: x[:4] + 1, torch.randn(9))


def test_view_takes_any_strides_afterwards():
    graph = checked([remove_no_ops], lambda x: x.view(-1) + 1, torch.randn(2, 3))
    assert run(graph, torch.zeros(3, 2).T)[0].tolist() == [1] * 6


def test_kept_and_random_ops_stay():
    graph = keep(graph_of(lambda x: F.dropout(x.clone(), 0.5, True), torch.ones(3)), "clone")
    assert ops(rewritten(graph, *BUILT_IN)) == ["clone", "dropout"]


def test_dead_code_goes_and_effects_stay():
    def function(x, unused):
        (x @ unused).exp()
        torch.rand_like(x)
        return x.add_(1) * 2

    graph = checked([remove_dead_code], function, torch.ones(2, 2), constants=[torch.ones(2, 2)])
    assert ops(graph) == ["rand_like", "add_", "mul"] and not list(graph.buffers())


def test_duplicates_go():
    graph = checked([remove_duplicates], lambda x: x.exp().max(0)[0] + x.exp().max(0)[0], torch.randn(3, 2))
    assert ops(graph) == ["exp", "max", "add"]


def test_equal_numbers_of_other_types_differ():
    def function(flags):
        return [(flags * number).clone() for number in (1, 1.0, True)], 1 / (flags * 0.0), 1 / (flags * -0.0)

    checked([remove_duplicates], function, torch.tensor([True, False]))


def test_random_ops_are_not_merged():
    graph = rewritten(graph_of(lambda x: torch.rand_like(x) - torch.rand_like(x), torch.ones(9)), *BUILT_IN)
    assert run(graph, torch.ones(9))[0].any()


def test_two_outputs_stay_two_tensors():
    def function(x):
        return x.exp(), x.exp()[0], x.T.reshape(-1), x.T.reshape(-1), x.max(0)[0], x.max(0)[0]

    checked(BUILT_IN, function, torch.randn(2, 3))
