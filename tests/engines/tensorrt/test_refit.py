"""Which weights a network offers to the refitter, and under what names. Refitting itself needs a GPU."""

import pytest
import torch
import torch.nn.functional as F

from porosx.engines.tensorrt import engine, library, registry
from porosx.engines.tensorrt.refit import RefittableNetwork
from porosx.engines.tensorrt.translate import translate
from porosx.errors import EngineError
from tests.engines.tensorrt.tools import engine_for, needs_tensorrt
from tests.support.graphs import graph_of

pytestmark = needs_tensorrt


def layers(x, kernel, bias, mask, scale, rows):
    y = F.conv2d(x, kernel, bias)[:, rows] * scale
    return F.scaled_dot_product_attention(y, y, y, mask)


def graph(**changed):
    constants = {
        "kernel": torch.randn(16, 4, 3, 3),
        "bias": torch.randn(16),
        "mask": torch.randn(6, 6),
        "scale": torch.tensor(2.0),
        "rows": torch.tensor([3, 1]),
    } | changed
    return graph_of(layers, torch.randn(1, 4, 8, 8), constants=list(constants.values()))


def offered(segment, hollow=True):
    trt = library.load()
    builder = trt.Builder(library.logger())
    net = RefittableNetwork(trt, engine._new_network(builder), False, hollow=hollow)
    translate(segment, net, [])
    net.name_weights()
    found = {name: tensor for name, _, tensor in net.named_weights()}
    assert all(map(net.definition.mark_weights_refittable, found))  # It fails for an unknown name.
    return found


def test_other_weights_have_the_same_names():
    bias = torch.randn(16)
    old, new = offered(graph(), hollow=False), offered(graph(bias=bias))
    assert list(old) == list(new)
    assert [tensor.numel() for tensor in new.values()] == [576, 16, 36]
    assert torch.equal(list(new.values())[1], bias)


@pytest.mark.parametrize(
    "changed",
    [
        {"scale": torch.tensor(3.0)},
        {"rows": torch.tensor([3, 2])},
        {"mask": torch.zeros(6, 6).index_fill(0, torch.tensor(2), -torch.inf)},
    ],
)
def test_a_value_that_is_built_in_changes_every_name(changed):
    assert offered(graph()).keys().isdisjoint(offered(graph(**changed)))


def test_a_network_that_cannot_be_built_refittable_is_built_plain(monkeypatch):
    def refuse(net):
        raise EngineError("TensorRT refused")

    monkeypatch.setattr(RefittableNetwork, "name_weights", refuse)
    monkeypatch.setattr(engine, "uses_refitter", lambda: True)
    segment = graph_of(F.linear, torch.randn(2, 16), constants=[weight := torch.randn(1, 16)])
    assert len(engine_for().rebuild(b"plan", segment)) > weight.nbytes


def test_unchanged_weights_keep_the_plan_and_a_users_converter_is_not_trusted(monkeypatch):
    old, relu = graph(), registry.find(torch.ops.aten.relu.default)
    assert engine_for().refit(b"plan", old, old) == b"plan"
    monkeypatch.setattr(engine, "uses_refitter", lambda: True)
    monkeypatch.setitem(registry._users, torch.ops.aten.conv2d, relu)
    with pytest.raises(EngineError, match="converter that you registered"):
        engine_for().refit(b"plan", old, graph())
