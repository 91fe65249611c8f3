"""A segment is checked on the values that it reads."""

import pytest
import torch

from porosx import ir
from porosx.lowering.build import prepare
from porosx.partition import Partitioner
from porosx.verify import reference
from tests.support.graphs import graph_of


@pytest.mark.parametrize(
    ("function", "expected", "runs"),
    [
        (lambda x: (x.sin(), x.add_(1)), 1.0, 0),
        (lambda x: (x[:1].add_(1), x.sin()), 2.0, 1),
        (lambda x: (x * 3).sin(), 3.0, 1),
    ],
    ids=["an input", "an input that was written", "a result"],
)
def test_the_graph_runs_unless_they_are_its_own_inputs(function, expected, runs, monkeypatch):
    x, made, run = torch.ones(1), [], reference.run_exact
    monkeypatch.setattr(reference, "run_exact", lambda *args: made.append(1) or run(*args))
    graph = graph_of(function, x)
    nodes = [node for node in ir.calls(graph) if ir.op_name(node) == "aten::sin"]
    ((_, values),) = prepare(Partitioner(graph, lambda node: None), [nodes], [[x]], x.device)
    ((found,),) = values()
    assert (found.item(), x.item(), len(made)) == (expected, 1.0, runs)
    assert found.data_ptr() != x.data_ptr()
