import operator
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from porosx import ir
from porosx.errors import PassError
from porosx.passes import default_passes, register_pass, unregister_pass, user_passes
from porosx.passes.manager import run_passes
from tests.support.graphs import graph_of
from tests.support.rewrites import assert_same, context_of, nodes, ops

aten = torch.ops.aten
X, WEIGHT = torch.linspace(-1, 1, 6).reshape(2, 3), torch.linspace(-2, 1, 9).reshape(3, 3)


@pytest.fixture(autouse=True)
def no_user_passes():
    yield
    for registration in user_passes():
        unregister_pass(registration.function)


def model(x, weight):
    return F.dropout(F.linear(x, weight).relu_(), 0.5, False)


def compiled(graph=None, dump_dir=None, **options):
    context = context_of(**options)
    graph = graph or graph_of(model, X, constants=[WEIGHT])
    return run_passes(graph, default_passes(context), context, dump_dir)


def test_it_works_on_a_copy_and_records_each_pass(tmp_path):
    captured = graph_of(model, X, constants=[WEIGHT])
    graph, records = compiled(captured, tmp_path)
    assert ops(captured) == ["linear", "relu_", "dropout"] and ops(graph) == ["linear", "relu"]
    torch.testing.assert_close(graph(X), captured(X))
    assert (records[0].removed, records[0].added) == ({"aten::relu_": 1}, {"aten::relu": 1})
    files = sorted(tmp_path.iterdir())
    assert [file.stem[3:] for file in files] == ["captured", *(record.name for record in records)]
    assert "relu_: float32[2, 3] = aten.relu_.default(linear)" in files[0].read_text()


def raises(graph):
    raise KeyError("oops")


def drops_output(graph):
    graph.graph.output_node().args = ((),)


def changes_type(graph):
    nodes(graph, "relu")[0].target = aten.isnan.default


def misfits(graph):
    nodes(graph, "linear")[0].update_arg(1, torch.ones(5))


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (raises, "oops"),
        (drops_output, "number of outputs"),
        (changes_type, r"to bool\[2, 3\]"),
        (misfits, "linear"),
    ],
)
def test_an_error_names_the_pass(broken, cause):
    register_pass(broken)
    with pytest.raises(PassError, match=f"'{broken.__name__}'.*{cause}"):
        compiled()


@pytest.mark.parametrize("target", [aten.sigmoid.default, aten.sigmoid, torch.sigmoid, "sigmoid"])
def test_a_user_pass_may_spell_an_op_in_any_way(target):
    @register_pass
    def swap(graph):
        (node,) = nodes(graph, "relu")
        with graph.graph.inserting_after(node):
            add = graph.graph.call_method if isinstance(target, str) else graph.graph.call_function
            node.replace_all_uses_with(add(target, node.args))

    graph, _ = compiled(use_fp16=True)
    assert_same(graph, lambda x: F.linear(x, WEIGHT).sigmoid(), X, rtol=0, atol=2e-3)
    (node,) = nodes(graph, "sigmoid")
    assert ir.origin(node).op == "aten::sigmoid" and node.meta["val"].dtype == torch.float16


def test_what_a_user_pass_adds_is_folded():
    extra = nn.Linear(3, 3)

    @register_pass
    def extend(graph, context):
        graph.add_submodule("extra", extra)
        (node,) = nodes(graph, "relu")
        with graph.graph.inserting_before(node):
            layer = graph.graph.call_module("extra", node.args)
            node.args = (graph.graph.call_function(operator.mul, (layer, 3)),)

    graph, _ = compiled()
    assert ops(graph) == ["linear", "linear", "relu"]
    assert_same(graph, lambda x: (extra(F.linear(x, WEIGHT)) * 3).relu(), X)


def test_a_user_pass_may_return_a_new_graph():
    class Negate(fx.Transformer):
        def call_function(self, target, args, kwargs):
            return super().call_function(
                aten.neg.default if target is aten.relu.default else target, args, kwargs
            )

    register_pass(lambda graph: Negate(graph).transform())
    graph, _ = compiled(graph_of(model, X, constants=[WEIGHT], ranges={0: {0: (1, 8)}}))
    assert_same(graph, lambda x: -F.linear(x, WEIGHT), torch.randn(5, 3))
    assert ir.outputs(graph)[0].meta["range"].max == (8, 3)


def test_a_user_pass_cannot_change_the_model():
    weight = WEIGHT.clone()
    register_pass(lambda graph: [buffer.zero_() for buffer in graph.buffers()] and None)
    graph, _ = compiled(graph_of(model, X, constants=[weight]))
    assert torch.equal(weight, WEIGHT) and not graph(X)[0].any()


def test_placing_and_removing_user_passes():
    seen = []
    register_pass(lambda graph: seen.append(ops(graph)), before="remove_mutation")

    @register_pass(after="remove_no_ops")
    def late(graph):
        seen.append(ops(graph))

    compiled()
    assert seen == [["linear", "relu_", "dropout"], ["linear", "relu"]]
    unregister_pass("late")
    assert len(user_passes()) == 1
    with pytest.raises(PassError, match="did you mean 'fold_constants'"):
        register_pass(late, after="fold_constant")
    with pytest.raises(PassError, match="not registered"):
        unregister_pass(late)


def test_work_grows_linearly_with_a_chain():
    def steps(length):
        def chain(x):
            y = x + 1
            for _ in range(length):
                y = y.view(3, 2).t().add_(1).t().view(2, 3).detach()
            return y

        graph, calls = graph_of(chain, X), []
        sys.setprofile(lambda frame, event, argument: calls.append(None))
        try:
            compiled(graph, use_fp16=True)
        finally:
            sys.setprofile(None)
        return len(calls)

    steps(1)
    assert steps(30) < 12 * steps(3)
