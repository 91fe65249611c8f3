import itertools
import random

import networkx as nx
import pytest
import torch

import porosx
from porosx import ir
from porosx.partition import Partitioner
from tests.support.graphs import graph_of
from tests.support.small import Function, assert_near, compiled, convnet, engines, image, in_torch


def declining(*names):
    return lambda node: "declined" if ir.op_name(node).removeprefix("aten::") in names else None


def layout(function, *declined, threshold=0):
    groups = Partitioner(graph_of(function, torch.randn(4, 4)), declining(*declined), threshold).partition()
    return [(group.lowered, [ir.op_name(n).removeprefix("aten::") for n in group.nodes]) for group in groups]


def test_a_branch_around_a_fallback_makes_no_cycle():
    def diamond(x):
        a = x.relu()
        return a.sin() + a.cos()

    assert layout(diamond, "sin") == [(True, ["relu", "cos"]), (False, ["sin"]), (True, ["add"])]


def test_interleaved_branches_share_segments():
    assert layout(lambda x: (x.relu().sin().exp(), x.tanh().sin().cos()), "sin") == [
        (True, ["relu", "tanh"]),
        (False, ["sin", "sin"]),
        (True, ["exp", "cos"]),
    ]


def test_a_read_stays_on_its_side_of_a_write():
    def write_between(x):
        before = x.sin().exp() + x
        x.mul_(2)
        return before, x.cos()

    assert layout(write_between, "sin") == [
        (False, ["sin"]),
        (True, ["exp", "add"]),
        (False, ["mul"]),
        (True, ["cos"]),
    ]


def test_random_ops_keep_their_order():
    groups = layout(lambda x: (torch.rand_like(x.relu()), torch.randn_like(x)))
    assert groups == [(True, ["relu"]), (False, ["rand_like", "randn_like"])]


@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_execution_has_fewer_engines(seed):
    def program(x):
        rng, values = random.Random(seed), [x]
        for _ in range(7):
            values.append(rng.choice([torch.add, torch.add, torch.mul])(*rng.choices(values, k=2)))
        return values[1:]

    partitioner = Partitioner(graph_of(program, torch.randn(2)), declining("mul"), 0)
    groups = partitioner.partition()
    place = {node: index for index, node in enumerate(n for group in groups for n in group.nodes)}
    dag = partitioner.dag.subgraph(place)
    assert len(place) == 7 and all(place[a] < place[b] for a, b in dag.edges)
    runs = (itertools.groupby(order, ir.op_name) for order in nx.all_topological_sorts(dag))
    fewest = min(sum(name == "aten::add" for name, _ in run) for run in runs)
    assert sum(group.lowered for group in groups) == fewest


@pytest.mark.parametrize(
    ("ops", "threshold", "lowered"),
    [(3, 3, False), (4, 3, True), (1, 0, True), (10, -1, False), (11, -1, True)],
)
def test_threshold(ops, threshold, lowered):
    def chain(x):
        for _ in range(ops):
            x = x.sin()
        return x

    assert layout(chain, threshold=threshold) == [(lowered, ["sin"] * ops)]


def test_only_the_default_threshold_always_lowers_a_product():
    assert layout(lambda x: x @ x, threshold=-1) == [(True, ["matmul"])]
    assert layout(lambda x: x @ x, threshold=10) == [(False, ["matmul"])]


@pytest.mark.parametrize(
    "spelling",
    [
        "aten::relu",
        "aten::relu_",
        "aten::relu(Tensor self) -> Tensor",
        torch.ops.aten.relu,
        torch.ops.aten.relu.default,
    ],
)
def test_every_spelling_of_unsupport_op_list(spelling):
    model = torch.jit.trace(Function(lambda x: x.sin().relu_().cos().relu()), torch.randn(3))
    options = porosx.PorosOptions(engine="tensorrt", unconst_ops_thres=0, unsupport_op_list=[spelling])
    segments = porosx.explain(model, torch.randn(3), options).segments
    assert [(s.engine, s.ops, s.reason) for s in segments[:2]] == [
        ("tensorrt", ["aten::sin"], None),
        ("torch", ["aten::relu"], "listed in unsupport_op_list"),
    ]
    assert [s.after for s in segments] == [[], [0], [1], [2]]


def test_a_listed_op_is_not_folded_away():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).eval()
    assert in_torch(compiled(model, image(), unsupport_op_list=["aten::batch_norm"])) == ["aten::batch_norm"]


def test_require_full_compilation_lists_ops_and_reasons():
    with pytest.raises(porosx.PorosError, match="aten::relu: listed in unsupport_op_list"):
        compiled(convnet(), image(), unsupport_op_list=["aten::relu"], require_full_compilation=True)


def test_a_size_reaches_an_engine_that_has_no_tensor_of_that_size(device):
    model = Function(lambda x: (x.sum(0).sin().cos().expand(x.size(0) * 2, -1).exp(), x.size(0) + 1))
    shapes = porosx.Input(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(9, 3))
    module = compiled(
        model, shapes, unsupport_op_list=["aten::sin"], device="GPU" if device == "cuda" else "CPU"
    )
    assert in_torch(module) == ["aten::sin"]
    assert set(module.report.notes) <= {"triton serves each shape that tensorrt has not prepared"}
    for rows in (1, 5, 9):
        x = torch.randn(rows, 3, device=device)
        assert_near(module(x)[0], model(x)[0])
        assert module(x)[1] == rows + 1


def test_an_engine_behind_a_data_dependent_size(device):
    model = Function(lambda x: x[x > 0].sqrt().tanh() * 2)
    module = compiled(model, torch.randn(32, device=device))
    assert "aten::tanh" in engines(module)[-1].ops and engines(module)[-1].inputs[0].shape == ["0..32"]
    for x in (torch.randn(32), torch.ones(32), -torch.ones(32)):
        assert_near(module(x.to(device)), model(x.to(device)))


def test_an_op_that_reads_strides_sees_those_of_eager(device):
    model = Function(lambda x: x.t().exp().as_strided((2, 2), (1, 2), 1) + 1)
    x = torch.randn(3, 4, device=device)
    module = compiled(model, x, verify=False)
    assert "aten::exp" in engines(module)[0].ops
    assert_near(module(x), model(x))
