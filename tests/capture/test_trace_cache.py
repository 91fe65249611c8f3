"""The trace cache and the fast paths for static shapes give the graph that tracing would have recorded."""

import dataclasses

import pytest
import torch
from torch import nn

from porosx import ir
from porosx.calls.signature import Call, Examples, Range, Signature
from porosx.capture import Source, captures
from porosx.capture.trace_cache import TraceCache
from porosx.capture.tracing import Tracer
from porosx.ir import aliasing, shape_functions
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.ir.fake_tensors import TensorMetadata, fake_of
from porosx.options import PorosOptions

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Linear(6, 6)

    def forward(self, x):
        y = self.norm(self.conv(x)).relu_()
        y[:, 1:].mul_(2)
        z = self.linear(y.transpose(2, 3)).contiguous()
        z = z * z + z * y + y * 0.0 + y * -0.0 + (y > 0) * 1 + (y > 0) * 1.0 + (y > 0) * True
        z = self.norm(z.contiguous(memory_format=torch.channels_last)).contiguous()
        return z.unsqueeze_(0).squeeze_(0) + x.to(torch.float32) * torch.tensor(2.0)


def describe(graph):
    memory = {}
    return [
        (
            node.format_node(),
            [
                (TensorMetadata.of(t), memory.setdefault(aliasing.storage(t), len(memory)))
                for t in ir.tensors(node)
            ],
            ir.origin(node) and ir.origin(node).module,
        )
        for node in graph.graph.nodes
    ]


@pytest.mark.parametrize("form", [torch.jit.script, lambda model: model], ids=["scripted", "module"])
def test_the_graph_is_the_same_without_them(form, monkeypatch):
    source = Source.open(form(nn.Sequential(Block(), nn.Sequential(Block(), Block())).eval()))
    calls = [Call((torch.randn(2, 4, 6, 6),), {})]

    def graph():
        capture = next(captures(source, [Examples(Signature.of(calls, ["x"]), calls)], PorosOptions()))
        assert capture.shell is None
        return describe(capture.regions[0].traces[0].graph)

    repeated, repeat = [], TraceCache._replay
    monkeypatch.setattr(TraceCache, "_replay", lambda *args: repeated.append(1) or repeat(*args))
    quick = graph()
    assert repeated
    monkeypatch.setattr(TraceCache, "_key", lambda *args: None)
    monkeypatch.setattr(shape_functions, "_is_plain_batch_norm", lambda *args: False)
    assert quick == graph()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x):
        y = self.linear(x).view(x.shape[0], 2, 3).transpose(0, 1)
        y[..., 1:].mul_(2)
        z = torch.cat([-y[..., 1:], y[..., :1]], -1).transpose(0, 1).reshape(x.shape[0], -1).contiguous()
        z = z.index_copy_(1, torch.arange(2), x[:, 2:4]) + x.t().contiguous().t()
        return z.unsqueeze_(0).squeeze_(0) * 2 + x.to(torch.float32) + x[x[:, 0] > 0].sum()


def test_the_graph_is_the_same_on_symbolic_sizes(monkeypatch):
    source = Source.open(nn.Sequential(Attending(), Attending(), Attending()).eval())
    calls = [Call((torch.randn(5, 6),), {})]
    fixed = Signature.of(calls, ["x"])
    tensors = (dataclasses.replace(fixed.tensors[0], shape=("rows", 6)),)
    examples = Examples(
        Signature(fixed.structure, tensors, {"rows": Range(1, 5, 9)}), calls, size_oblivious=True
    )

    def graph():
        found = next(captures(source, [examples], PorosOptions())).regions[0].traces[0].graph
        x = torch.linspace(-1, 1, 42).view(7, 6).sin()
        torch.testing.assert_close(ir.execute(found, [x])[0], source.module(x))
        return [
            (ir.op_name(node), str((one.shape, one.stride(), one.storage_offset())), place)
            for memory in [{}]
            for node in found.graph.nodes
            for one in ir.tensors(node)
            for place in [memory.setdefault(aliasing.storage(one), len(memory))]
        ]

    repeated, repeat = [], TraceCache._replay_symbolic
    monkeypatch.setattr(TraceCache, "_replay_symbolic", lambda *args: repeated.append(1) or repeat(*args))
    quick = graph()
    assert len(repeated) > 20
    monkeypatch.setattr(TraceCache, "_key", lambda *args: None)
    assert quick == graph()


def test_fakes_keep_their_device():
    tracer, device = Tracer(), torch.device("cuda", 0)

    def forward(x):
        for _ in range(3):
            x = tracer.call(aten.sin.default, [tracer.call(aten.t.default, [x], {})], {})
        return [x]

    graph = tracer.record(forward, [tracer.empty((3, 3), torch.float16, device)], [])
    assert [t.device for node in ir.calls(graph) for t in ir.tensors(node)] == [device] * 6


def test_fakes_share_memory_where_their_tensors_do():
    mode, table = FakeEvaluator().mode, torch.zeros(4, 6)
    tensors = [table, table[1:, ::2], table.clone()]
    fakes = [fake_of(mode, tensor) for tensor in tensors]
    assert list(map(TensorMetadata.of, fakes)) == list(map(TensorMetadata.of, tensors))
    assert aliasing.storage(fakes[0]) == aliasing.storage(fakes[1]) != aliasing.storage(fakes[2])


def test_a_view_that_cannot_be_made_is_refused():
    fakes = FakeEvaluator()
    x = fakes.call(aten.t.default, [torch.zeros(2, 3)], {})
    with pytest.raises((RuntimeError, ValueError), match="view"):
        fakes.call(aten.view.default, [x, [6]], {})
