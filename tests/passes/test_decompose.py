import sys

import pytest
import torch
from torch.nn import functional

from porosx import ir
from porosx.options import PorosOptions
from porosx.passes.decompose import decompose
from porosx.passes.decompositions import TABLE
from porosx.passes.decompositions.table import Decomposition
from porosx.passes.manager import PassContext
from tests.support.graphs import graph_of

aten = torch.ops.aten


def decomposed(graph, without):
    """The ops of the graph once it is fit for an engine that has all but the named ones."""

    def supports(node):
        return "missing" if ir.op_name(node).removeprefix("aten::") in without.split() else None

    decompose(graph, PassContext(PorosOptions(), torch.device("cpu"), "test", supports))
    graph.graph.lint()
    return [ir.op_name(node).removeprefix("aten::") for node in ir.calls(graph) if ir.tensors(node)]


@pytest.fixture
def rewrite_trace(monkeypatch):
    """Gives `aten.trace` another decomposition."""
    return lambda function: monkeypatch.setitem(TABLE, aten.trace.default, Decomposition(function))


@pytest.mark.parametrize(
    ("function", "without"),
    [
        (torch.trace, "trace diagonal"),  # porosx's table, twice over
        (torch.fliplr, "fliplr"),  # a composite kernel
        (functional.hardswish, "hardswish"),  # torch's table
        (lambda x: functional.hinge_embedding_loss(x, x.sign()), "hinge_embedding_loss"),  # writes inside
    ],
)
def test_a_missing_op_is_replaced_by_parts_with_its_origin(function, without):
    graph = graph_of(function, torch.randn(4, 4))
    origins = {ir.origin(node) for node in ir.calls(graph)}
    assert not set(decomposed(graph, without)) & set(without.split())
    assert {ir.origin(node) for node in ir.calls(graph) if not ir.is_getitem(node)} == origins
    assert all("val" in node.meta for node in ir.calls(graph))
    x = torch.randn(4, 4)
    torch.testing.assert_close(ir.execute(graph, [x])[0], function(x))


def test_a_supported_op_stays_whole():
    assert decomposed(graph_of(torch.trace, torch.randn(4, 4)), "diagonal") == ["trace"]


def test_an_op_stays_whole_if_any_part_is_missing():
    graph = graph_of(lambda x: x.trace() + x.exp().trace(), torch.randn(4, 4))
    before = str(graph.graph)
    decomposed(graph, "trace diagonal index_select index")
    assert str(graph.graph) == before


def test_a_part_that_only_an_unused_result_needs_may_be_missing():
    assert decomposed(graph_of(lambda x: x.aminmax().max, torch.randn(4)), "aminmax amin") == ["amax"]


def test_a_kept_op_stays_whole():
    graph = graph_of(torch.trace, torch.randn(4, 4))
    next(ir.calls(graph)).meta["keep"] = "the user said so"
    assert decomposed(graph, "trace") == ["trace"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: functional.dropout(x, 0.5, True), "dropout"),
        (lambda x: x.clone().addcmul_(x, x), "addcmul"),
        (lambda x: torch.argwhere(x), "argwhere"),
    ],
)
def test_random_writing_and_data_dependent_ops_stay_whole(function, name):
    assert name in decomposed(graph_of(function, torch.rand(4, 4)), name)


def test_a_view_that_is_written_stays_a_view():
    def function(x):
        y = x.clone()
        y.diagonal().zero_()
        return y

    graph, x = graph_of(function, torch.randn(3, 3)), torch.randn(3, 3)
    assert "diagonal" in decomposed(graph, "diagonal")
    assert torch.equal(ir.execute(graph, [x])[0], function(x))


def test_a_new_tensor_does_not_become_a_view_of_the_input():
    graph, x = graph_of(lambda x: x.repeat_interleave(1, 0), torch.randn(3)), torch.randn(3)
    assert "repeat_interleave" not in decomposed(graph, "repeat_interleave")
    assert ir.execute(graph, [x])[0].data_ptr() != x.data_ptr()


def test_half_types_round_once():
    x, target = torch.tensor([300.0, 1.0]).half(), torch.zeros(2).half()  # 300 squared overflows float16
    graph = graph_of(functional.mse_loss, x, target)
    assert "mse_loss" not in decomposed(graph, "mse_loss")
    assert ir.execute(graph, [x, target])[0] == torch.tensor(45000.5).half()


@pytest.mark.parametrize("length", [1, 2, 5, 16, 17, 40])
def test_a_decomposition_is_right_over_the_whole_range(length):
    def function(x):
        return x.cumprod(0), x.diagonal(1), x.cummax(0).indices

    graph = graph_of(function, torch.randn(5, 7), ranges={0: {0: (1, 40)}})
    assert not {"cumprod", "diagonal", "cummax"} & set(decomposed(graph, "cumprod diagonal cummax"))
    x = torch.randn(length, 7)
    torch.testing.assert_close(ir.execute(graph, [x]), list(function(x)))


@pytest.mark.parametrize(("largest", "replaced"), [(7, True), (8, False)])
def test_a_branch_on_a_size_must_hold_over_the_range(rewrite_trace, capfd, largest, replaced):
    rewrite_trace(lambda x: x.diagonal().sum() if x.shape[0] < 8 else x.sum())
    graph = graph_of(torch.trace, torch.randn(5, 4), ranges={0: {0: (4, largest)}})
    guards = list(ir.fake_mode(graph).shape_env.guards)
    assert ("trace" not in decomposed(graph, "trace")) == replaced
    assert ir.fake_mode(graph).shape_env.guards == guards
    assert capfd.readouterr() == ("", "")


def writes_to_its_input(x):
    return x.mul_(1).diagonal().sum()


def reads_a_view_after_a_write(x):
    y = x * 2
    view = y.diagonal()
    y.div_(2)
    return view.sum()


@pytest.mark.parametrize(
    "function",
    [
        writes_to_its_input,
        reads_a_view_after_a_write,
        torch.trace,
        lambda x: x.diagonal().sum().double(),
        lambda x: x.diagonal().sum(0, keepdim=True),
        lambda x: x.as_strided([4], [5]).sum(),
        lambda x: x.diagonal().sum() + torch.rand(()) * 0,
    ],
)
def test_an_unsound_decomposition_is_refused(rewrite_trace, function):
    rewrite_trace(function)
    assert decomposed(graph_of(torch.trace, torch.randn(4, 4)), "trace") == ["trace"]


def test_each_form_is_recorded_once(monkeypatch):
    module, recorded = sys.modules[decompose.__module__], []
    record = module.record
    monkeypatch.setattr(module, "record", lambda *args: recorded.append(args) or record(*args))
    graph = graph_of(lambda x: [(x + n).trace() for n in range(20)], torch.randn(4, 4))
    assert "trace" not in decomposed(graph, "trace")
    assert len(recorded) == 1
