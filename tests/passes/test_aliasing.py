import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.ir import aliasing, fake_tensors, result_cache
from tests.support.graphs import graph_of
from tests.support.rewrites import nodes


def last_call(function, *inputs):
    graph = graph_of(function, *inputs)
    return [node for node in ir.calls(graph) if not ir.is_getitem(node)][-1]


@pytest.mark.parametrize(
    ("function", "indices"),
    [
        (lambda x, a, b: a.add_(b), [1]),
        (lambda x, a, b: torch.neg(a, out=b), [2]),
        (lambda x, a, b: a + b, []),
        (lambda x, a, b: F.batch_norm(x, a, b, training=True), [1, 2]),
        (lambda x, a, b: F.batch_norm(x, a, b), []),
        (lambda x, a, b: F.batch_norm(x, None, None, training=True), []),
        (lambda x, a, b: F.instance_norm(x, a, b), [1, 2]),
        (lambda x, a, b: F.instance_norm(x, a, b, use_input_stats=False), []),
    ],
)
def test_written(function, indices):
    node = last_call(function, torch.ones(2, 3, 4), torch.ones(3), torch.ones(3))
    inputs = ir.placeholders(node.graph.owning_module)
    assert aliasing.written(node) == [inputs[index] for index in indices]
    assert aliasing.has_effect(node) == bool(indices)


def gru(x, layers, dropout, train):
    weights = [x.new_ones(12, 4), x.new_ones(12, 4)] * layers
    return torch.gru(x, x.new_ones(layers, 3, 4), weights, False, layers, dropout, train, False, False)


@pytest.mark.parametrize(
    ("function", "random"),
    [
        (torch.rand_like, True),
        (lambda x: torch.bernoulli(x, 0.0), True),
        (lambda x: F.dropout(x, 0.5, True), True),
        (lambda x: F.dropout(x, 0.5, False), False),
        (lambda x: F.dropout(x, 0.0, True), False),
        (lambda x: F.alpha_dropout(x, 0.5, True), True),
        (lambda x: F.rrelu(x), False),
        (lambda x: F.scaled_dot_product_attention(x, x, x), False),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), True),
        (lambda x: gru(x, 2, 0.5, True), True),
        (lambda x: gru(x, 2, 0.5, False), False),
        (lambda x: gru(x, 1, 0.5, True), False),
    ],
)
def test_is_random(function, random):
    assert aliasing.is_random(last_call(function, torch.ones(2, 3, 4))) == random


def test_an_assertion_has_an_effect():
    graph = graph_of(lambda x: (torch._assert_async(x.all()), x)[1], torch.ones(2))
    assert aliasing.has_effect(nodes(graph, "_assert_async")[0])


def test_alias_groups():
    def function(x):
        shared = x[0], x.T.reshape(-1), x.chunk(2)[1], F.dropout(x, training=False), torch.einsum("ij->ji", x)
        return *shared, x.to(torch.float32), x.clone(), x.double(), x + 1, torch.einsum("ij,ij->i", x, x)

    graph = graph_of(function, torch.ones(2, 3))
    groups = aliasing.alias_groups(graph)
    found = [groups[node] for node in ir.outputs(graph)]
    assert found[:6] == [groups[ir.placeholders(graph)[0]]] * 6
    assert len(set(found)) == 5


@pytest.mark.parametrize(
    ("op", "rest"),
    [
        ("contiguous", ()),
        ("reshape", ([6, 4],)),
        ("reshape", ([24],)),
        ("select", (1, 2)),
        ("mul", (2,)),
        ("mul", (2.0,)),
    ],
)
def test_a_remembered_fake_value_shares_memory_as_a_computed_one_does(op, rest, monkeypatch):
    def results():
        graph = graph_of(lambda x: (x[1:], x.transpose(0, 2)), torch.ones(2, 3, 4, dtype=torch.int64))
        target = getattr(getattr(torch.ops.aten, op), {"select": "int", "mul": "Tensor"}.get(op, "default"))
        for node in (ir.placeholders(graph)[0], ir.outputs(graph)[1]):
            source, found = node.meta["val"], ir.add_call(graph, target, node, *rest).meta["val"]
            assert found.fake_mode is source.fake_mode
            shared = aliasing.storage(found) == aliasing.storage(source)
            yield fake_tensors.TensorMetadata.of(found), found is source, shared

    monkeypatch.setattr(result_cache, "_shared", {})
    computed = list(results())
    assert len(result_cache._shared) == 2 and list(results()) == computed
    assert computed[0][0].dtype == (torch.float32 if rest and type(rest[0]) is float else torch.int64)
