import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from porosx import ir
from porosx.ir import aliasing
from porosx.passes import BUILT_IN
from porosx.passes.remove_mutation import remove_mutation
from tests.support.graphs import graph_of
from tests.support.rewrites import assert_same, checked, keep, nodes, ops, rewritten, run


def writes(graph):
    return [node.target._schema.name for node in ir.calls(graph) if aliasing.written(node)]


def assign(target, index, value):
    target[index] = value


WRITES = {
    "whole": lambda y, x: y.relu_(),
    "slice": lambda y, x: y[1:].mul_(5),
    "fill": lambda y, x: y[:, 1:3].fill_(2),
    "zero": lambda y, x: y[0].zero_(),
    "broadcast copy": lambda y, x: assign(y, (slice(None), slice(None, None, 2)), x[0, :3].double()),
    "mask": lambda y, x: assign(y, x > 0, x[0, 0]),
    "chain": lambda y, x: y.view(2, 2, 6).permute(2, 0, 1)[3, 1:].add_(1),
    "square transpose": lambda y, x: y[:, :4].t().add_(x[0, :4]),
    "diagonal": lambda y, x: y.diagonal(1).neg_(),
    "fill_diagonal": lambda y, x: y.fill_diagonal_(7),
    "chunk": lambda y, x: y.chunk(3, 1)[1].sigmoid_(),
    "unbind": lambda y, x: [row.add_(index) for index, row in enumerate(y.unbind())],
    "narrow": lambda y, x: y.narrow(1, -2, 2).exp_(),
    "wider operand": lambda y, x: y.add_(x.double()),
    "comparison": lambda y, x: y.lt_(x + 1),
    "out": lambda y, x: torch.mul(x[0], 3, out=y[1]),
    "through detach": lambda y, x: y.detach().contiguous().add_(1),
    "through dropout": lambda y, x: F.dropout(F.dropout(y, 0.5, False), 0.5, False, True).add_(1),
    "reshape that copies": lambda y, x: (y.T.reshape(-1).add_(1), y.mul_(2)),
    "metadata": lambda y, x: y[1:].unsqueeze_(0).transpose_(1, 2).add_(x[0, :3]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_becomes_values_that_every_view_sees(write):
    def function(x):
        y = x.exp()
        early, spread, before = y[1], y[:, :1].expand(4, 3), y + 0
        write(y, x)
        return y, early, spread * 2, before

    assert not writes(checked([remove_mutation], function, torch.randn(4, 6)))
    checked(BUILT_IN, function, torch.randn(4, 6))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_written_input_gets_one_copy_at_the_end(write):
    def function(y, x):
        old = y.clone()
        write(y, x)
        y.add_(1)
        return y, old, y * 2

    graph = checked(BUILT_IN, function, torch.randn(4, 6), torch.randn(4, 6))
    assert writes(graph) == ["aten::copy_"] and ops(graph)[-1] == "copy_"


def test_swapping_two_inputs():
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        return a[0]

    assert writes(checked(BUILT_IN, swap, torch.randn(2, 2), torch.randn(2, 2))) == ["aten::copy_"] * 2


def test_state_advances_with_each_call():
    calls = torch.zeros(2)
    graph = graph_of(lambda x, n: x * n[:1].add_(1), torch.ones(3), constants=[calls])
    graph.graph.find_nodes(op="get_attr")[0].meta["state"] = True
    graph = rewritten(graph, *BUILT_IN)
    assert [run(graph, torch.ones(3))[0][0] for _ in range(3)] == [1, 2, 3]
    assert calls.tolist() == [3, 0] and writes(graph) == ["aten::copy_"]


def test_dynamic_sizes():
    def function(x):
        y = x + 1
        y.view(-1)[1:].mul_(2)
        y[:, 0] = x[0, 0]
        y.chunk(2)[1].neg_()
        return y

    graph = checked(BUILT_IN, function, torch.randn(3, 4), ranges={0: {0: (1, 8)}})
    assert not writes(graph)
    assert_same(graph, function, torch.randn(7, 4))


@torch.library.custom_op("porosx_passes::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


INEXACT = {
    "as_strided": lambda y: y.as_strided([2, 2], [1, 7], 1).mul_(3),
    "expanded": lambda y: y[:1].expand(3, 6)[2].add_(1),
    "unfold": lambda y: y.unfold(1, 2, 2).mul_(2),
    "bits": lambda y: y.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "custom": lambda y: bump(y[1]),
    "statistics": lambda y: F.batch_norm(y[2:] * 1, y[0], y[1], training=True),
}


@pytest.mark.parametrize("write", INEXACT.values(), ids=INEXACT)
@pytest.mark.parametrize("options", [{}, {"use_fp16": True}], ids=["fp32", "fp16"])
def test_every_pass_is_right_around_a_write_that_stays(write, options):
    def function(x, weight):
        y, table, other = F.linear(x, weight), torch.ones(4, 6), (x + 1).relu_()
        before = y.sin(), y.clone(), F.linear(y, weight), table * 2
        write(y)
        write(table)
        return *before, y.sin(), F.linear(y, weight), table * 2, y * 3, other

    x, weight = torch.randn(4, 6), torch.randn(6, 6)
    graph = rewritten(graph_of(function, x, constants=[weight]), *BUILT_IN, samples=[[x]], **options)
    assert len(writes(graph)) == 2 and "relu" in ops(graph)
    for _ in range(2):
        assert_same(
            graph, function, x, constants=[weight], **({"rtol": 1e-2, "atol": 3e-2} if options else {})
        )


def test_inputs_that_share_memory_keep_their_writes():
    x = torch.ones(3)
    graph = rewritten(graph_of(lambda a, b: a.add_(1) * b, x, x), remove_mutation, samples=[[x, x]])
    assert run(graph, x, x)[0].tolist() == [4, 4, 4]


def test_reshaping_an_input_in_place_stays():
    graph = rewritten(graph_of(lambda x: x.unsqueeze_(0) + 1, torch.ones(3)), *BUILT_IN)
    run(graph, x := torch.ones(3))
    assert x.shape == (1, 3)


def test_origin_and_keep_are_inherited():
    graph = keep(graph_of(lambda x: (x + 1).relu_(), torch.ones(3)), "relu")
    (new,) = nodes(rewritten(graph, remove_mutation), "relu")
    assert new.meta["keep"] and ir.origin(new) is ir.origin(nodes(graph, "relu")[0])


def test_nested_views_with_a_write_at_each_level_grow_linearly():
    def function(x):
        y = view = x + 1
        for _ in range(40):
            view = view[1:].add_(1)
        return y

    assert len(ops(checked([remove_mutation], function, torch.randn(50)))) <= 3 * 40 + 1


VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.reshape(-1),
    lambda t: t.unsqueeze(0),
    lambda t: t.squeeze(),
    lambda t: t[None][..., ::2],
    lambda t: t[None].select(-1, -1),
    lambda t: t[None].chunk(2, -1)[-1],
    lambda t: t.contiguous(),
    lambda t: t.detach(),
    lambda t: t.clone(),
    lambda t: t * 2,
    lambda t: t.to(torch.float64),
    lambda t: t.expand(2, *t.shape)[1],
    lambda t: t.detach().unsqueeze_(-1),
]
UPDATES = [
    lambda t, other: t.add_(other.sum()),
    lambda t, other: t.mul_(-2),
    lambda t, other: t.copy_(other.amax()),
    lambda t, other: t.relu_(),
    lambda t, other: t.fill_(3),
    lambda t, other: t.masked_fill_(t > other.amin(), 1),
]
INDICES = st.integers(0, 5)
STEPS = st.tuples(st.sampled_from(VIEWS), INDICES) | st.tuples(st.sampled_from(UPDATES), INDICES, INDICES)


@settings(max_examples=60, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
@given(st.lists(STEPS, min_size=4, max_size=14), st.lists(INDICES, min_size=1, max_size=3))
def test_random_programs_of_views_and_writes(steps, returned):
    def program(x, y):
        values = [x, y + 1]
        for step, *picks in steps:
            result = step(*(values[-1 - pick % len(values)] for pick in picks))
            values += [result] if len(picks) == 1 else []
        return [values[-1 - pick % len(values)] for pick in returned]

    inputs = torch.arange(24.0).reshape(2, 3, 4) - 9, torch.arange(9.0).reshape(3, 3) - 5
    graph = graph_of(program, *inputs)
    functional = rewritten(graph, remove_mutation)
    assert_same(functional, program, *inputs)
    assert_same(rewritten(graph, *BUILT_IN), program, *inputs)
    if "expand" not in ops(graph):
        assert writes(functional) in ([], ["aten::copy_"])
