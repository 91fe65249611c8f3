import dataclasses
import functools
import itertools
import random
import threading
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

from porosx import ir
from porosx.calls.signature import Call, Examples, Signature
from porosx.calls.structure import flatten, unflatten
from porosx.capture import Source, captures
from porosx.errors import CaptureError
from porosx.options import PorosOptions


class Captured:
    """A capture, run from its graphs. `hits` and `misses` count the calls of regions."""

    def __init__(self, model, *calls, **options):
        self.source = Source.open(model)
        calls = [Call(call if isinstance(call, tuple) else (call,), {}) for call in calls]
        groups = [Examples(Signature.of(calls), calls)]
        self.remaining = captures(self.source, groups, PorosOptions(**options))
        self.capture = capture = next(self.remaining)
        self.route, self.hits, self.misses = capture.route, 0, 0
        self.traces = [trace for region in capture.regions for trace in region.traces]
        self.nodes = [node for trace in self.traces for node in ir.calls(trace.graph)]
        regions = [functools.partial(self.run, region) for region in capture.regions]
        self.forward = capture.shell.bind(regions) if capture.shell else regions[0]
        for node in self.nodes:
            assert isinstance(node.target, ir.OpOverload) or ir.is_getitem(node) or ir.is_scalar(node)
            assert "assert" not in ir.op_name(node)

    def run(self, region, *args, **kwargs):
        tensors, structure = Call(args, kwargs).flatten()
        for trace in region.traces:
            if trace.signature.mismatch(tensors, structure) is None:
                self.hits += 1
                return unflatten(ir.execute(trace.graph, tensors), trace.outputs)
        self.misses += 1
        return region.original(*args, **kwargs)

    @torch.no_grad()
    def check(self, model, *calls, misses=0):
        """Successive calls give what the model gives, in the same containers."""
        results = []
        for function in (self.forward, model):
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            given = [Call(call if isinstance(call, tuple) else (call,), {}).clone() for call in calls]
            results.append(flatten([call.run(function) for call in given]))
        assert results[0][1] == results[1][1]
        torch.testing.assert_close(
            results[0][0], results[1][0], atol=2e-3 if self.on_gpu else 1e-5, rtol=1e-4
        )
        assert self.hits and self.misses == misses

    @property
    def on_gpu(self):
        return self.source.device is not None and self.source.device.type == "cuda"


def net(forward, **attributes):
    """A module with two linear children, the given `forward(self, x)` and attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    model.a, model.b = nn.Linear(4, 4), nn.Linear(4, 4)
    model.register_buffer("total", torch.zeros(4))
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval()


def xs(count=3):
    return [torch.randn(2, 4) for _ in range(count)]


Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Result:
    pair: Pair
    size: int
    nothing: None = None


def test_export_keeps_origins_state_and_output_classes(device):
    def forward(self, x, y):
        self.total += x.sum(0)
        return Result(Pair(self.a(x).relu() * self.scale.item(), y + self.total), x.size(0))

    model = net(forward, scale=torch.tensor(2.0)).to(device)
    x, y, z = (tensor.to(device) for tensor in xs())
    captured = Captured(model, (x, x))
    origins = {ir.origin(node).op: ir.origin(node) for node in captured.nodes}
    assert captured.route == "export" and origins["aten::linear"].module == "a"
    assert origins["aten::relu"].source == f"{__file__}:{forward.__code__.co_firstlineno + 2}"
    (state,) = [node for node in captured.traces[0].graph.graph.nodes if node.meta.get("state")]
    assert ir.attribute(state) is captured.source.module.total
    captured.check(model, (x, y), (y, z), (z, z))


@pytest.mark.parametrize("form", ["module", "exported"])
def test_autocast_and_grad_mode_are_inlined(form, device):
    def forward(self, x):
        with torch.autocast(device, dtype=torch.bfloat16):
            y = self.a(x).softmax(-1) @ x.mT
            with torch.autocast(device, enabled=False), torch.no_grad():
                z = self.b(x)
        return y, z

    model, inputs = net(forward).to(device), [x.to(device) for x in xs()]
    given = model if form == "module" else torch.export.export(model, (inputs[0],))
    captured = Captured(given, inputs[0])
    assert captured.route == "export", captured.capture.notes
    captured.check(model, *inputs)


def test_graphs_and_programs_are_captured_with_their_origins():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    batch = ({0: torch.export.Dim("batch")},)
    for given in (fx.symbolic_trace(model), torch.export.export(model, (xs()[0],), dynamic_shapes=batch)):
        captured = Captured(given, torch.randn(1, 4), torch.randn(8, 4))
        assert [ir.origin(node).module for node in captured.nodes] == ["0", "1"]
        captured.check(model, torch.randn(1, 4), torch.randn(5, 4))


def test_a_branch_on_a_size_gets_a_graph_for_each_side():
    model = net(lambda self, x: self.a(x) if x.size(0) > 3 else self.b(x))
    captured = Captured(model, torch.randn(8, 4), torch.randn(1, 4))
    assert len(captured.traces) == 2
    captured.check(model, *(torch.randn(n, 4) for n in range(1, 9)))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_stay_whole(layer, device):
    model = layer(4, 4, 2, batch_first=True, bidirectional=True).eval().to(device)
    captured = Captured(model, torch.randn(8, 50, 4, device=device), torch.randn(1, 1, 4, device=device))
    assert len(captured.traces) == 1 and len(captured.nodes) < 12
    captured.check(model, torch.randn(3, 7, 4, device=device), torch.randn(1, 50, 4, device=device))


def test_flattening_a_recurrent_layer_is_no_write(device):
    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.lstm(x)[0]

    model, x = net(forward, lstm=nn.LSTM(4, 4)).to(device), torch.randn(3, 2, 4, device=device)
    captured = Captured(model, x)
    assert captured.route == "export" and not ir.state(captured.traces[0].graph)
    captured.check(model, x * 2)


def test_transformer_encoder_with_masks():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, right = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    padded = Captured(model, (x, None, torch.zeros_like(right)))
    padded.check(model, (x, None, right), (x, None, right.flip(1)))
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    masked = Captured(model, (x, causal))
    masked.check(model, (x, causal), (x, causal.T))
    assert padded.route == masked.route == "export"


def test_bert_uses_its_mask_at_every_length():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=50, initializer_range=1.0, **sizes)
    ).eval()

    def batch(size, length, kept):
        return torch.randint(50, (size, length)), (torch.arange(length) < kept).long().repeat(size, 1)

    captured = Captured(model, batch(4, 512, 512), batch(1, 8, 8), batch(1, 128, 128))
    (trace,) = captured.traces
    assert captured.route == "export" and len({spec.shape[1] for spec in trace.signature.tensors}) == 1
    captured.check(model, batch(3, 19, 7), batch(1, 512, 100))


def counter(self, x):
    self.n += 1
    return self.a(x) * self.n


def previous(self, x):
    y = self.a(x) + self.last
    self.last = x
    return y


def first_input(self, x):
    if self.cache is None:
        self.cache = x.mean()
    return self.a(x) - self.cache


def first_call(self, x):
    y = self.a(x) * (2 if self.n == 0 else 1)
    self.n = 1
    return y


def lazy_noise(self, x):
    if self.cache is None:
        self.cache = torch.randn(4)
    return self.a(x) + self.cache


def growing(self, x):
    self.seen.append(1)
    return self.a(x) * len(self.seen)


def reassigned(self, x):
    self.total = self.total + 1
    return self.a(x) + self.total


def eager_only(self, x):
    if not torch.jit.is_scripting():
        self.n += 1
    return self.a(x) * self.n


def through_numpy(self, x):
    self.total.numpy()[0] += 1
    return self.a(x) + self.total


def python_random(self, x):
    return self.a(x) * random.random()


def numpy_random(self, x):
    return self.a(x) * np.random.rand()


def iterator(self, x):
    return self.a(x) * next(self.numbers)


STATEFUL = [counter, previous, first_input, first_call, lazy_noise, growing, reassigned, eager_only]


@pytest.mark.parametrize("forward", [*STATEFUL, through_numpy, python_random, numpy_random])
def test_python_state_is_never_frozen(forward):
    model = net(forward, n=0, last=torch.zeros(2, 4), cache=None, seen=[])
    captured = Captured(model, *xs(2))
    assert captured.route != "export" and "passed over export" in captured.capture.notes[0]
    with pytest.raises(CaptureError):
        Captured(model, *xs(1), preprocess_mode=1)
    captured.check(model, *xs())


def test_state_that_cannot_be_seen_shows_in_the_results():
    captured = Captured(net(iterator, numbers=itertools.count(1)), *xs(1))
    assert captured.route == "children"


def test_caches_do_not_cost_the_route():
    def forward(self, x):
        if self.cache is None:
            self.cache = torch.arange(4.0)
        return self.b(self.a(x)) + self.cache

    model = net(forward, cache=None, b=nn.utils.weight_norm(nn.Linear(4, 4)))
    captured = Captured(model, *xs(1))
    assert captured.route == "export" and captured.source.module.cache is None
    captured.check(model, *xs())


def test_a_hook_keeps_its_side_effect():
    model, seen = net(lambda self, x: self.b(self.a(x))), []
    model.a.register_forward_hook(lambda module, args, output: seen.append(output))
    captured, x = Captured(model, *xs(1)), xs()[0]
    assert captured.route == "children" and seen == []
    captured.check(model, x)
    torch.testing.assert_close(*seen)


def branching(self, x):
    y = self.a(x)
    if x.sum() > 0:
        y = self.b(y)
    result = OrderedDict()
    result["y"] = y
    return result


def test_a_data_dependent_branch_is_scripted_and_never_traced():
    model, x = net(branching), torch.ones(2, 4)
    captured = Captured(model, x, -x)
    assert captured.route == "script"
    captured.check(model, x, -x)
    assert next(captured.remaining).route == "children"
    with pytest.raises(CaptureError, match=r"script: its results differ.*children: its results differ"):
        next(captured.remaining)
    with pytest.raises(CaptureError, match=rf"data-dependent branch.*{__file__}.*preprocess_mode"):
        Captured(model, x, preprocess_mode=1)


def test_scripting_returns_what_eager_returns():
    class Auxiliary(nn.Linear):
        def forward(self, x) -> tuple[torch.Tensor | None, torch.Tensor]:
            y = F.linear(x, self.weight)
            if torch.jit.is_scripting():
                return None, y
            return y

    model = Auxiliary(4, 4).eval()
    Captured(model, *xs(1), preprocess_mode=0).check(model, *xs(), torch.randn(3, 4), misses=1)


class Parent(nn.Module):
    """Neither exportable nor scriptable, at two levels."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([net(branching), net(python_random), nn.Flatten()])
        self.head = nn.utils.weight_norm(nn.Linear(4, 4))
        self.scripted = torch.jit.script(nn.Linear(4, 4))

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](x)["y"]) * float(np.tanh(x.cpu().numpy()).sum())
        self.blocks[2](x).mul_(0.1)
        return self.head(x) + self.head(x[:1]) + self.scripted(x) / self.head.out_features


def test_children_are_captured_where_the_parent_cannot_be(device):
    model = Parent().eval().to(device)
    inputs = [torch.full((n, 4), sign / n, device=device) for n in (2, 6, 4) for sign in (0.25, -0.25)]
    captured = Captured(model, *inputs[:4])
    regions = {region.name: region for region in captured.capture.regions}
    assert captured.route == "children" and {"blocks.1.a", "head", "scripted"} <= regions.keys()
    assert [len(trace.signature.symbols) for trace in regions["head"].traces] == [1, 0]
    assert any("blocks.1 runs in Python: it draws" in op.reason for op in captured.capture.shell.ops)
    assert "blocks.0.a" in {ir.origin(node).module for node in captured.nodes if ir.origin(node)}
    captured.check(model, *inputs)
    captured.capture.original(inputs[0])  # This assigns the weight of `head` anew, which must not disable it.
    hits = captured.hits
    captured.forward(inputs[0])
    assert captured.hits - hits == len(captured.traces)


def test_a_child_sees_what_its_parent_changes():
    def forward(self, x):
        self.norm.running_mean.add_(float(x.numpy().sum()))
        self.leaky.negative_slope = random.random()
        if x.sum() > 100:
            self.soft.beta = 5.0
        return self.soft(self.leaky(self.norm(self.a(x))))

    model = net(forward, norm=nn.BatchNorm1d(4), leaky=nn.LeakyReLU(), soft=nn.Softplus())
    captured = Captured(model, *xs(1))
    assert [region.name for region in captured.capture.regions] == ["a", "norm", "soft"]
    captured.check(model, *xs(), torch.full((2, 4), 13.0), *xs())


def test_bindings_share_state_and_keep_their_own_regions():
    def forward(self, x):
        self.seen.append(threading.get_ident())
        return self.a(x)

    captured = Captured(net(forward, seen=[]), *xs(1))
    one, two = (captured.capture.shell.bind([lambda x, n=n: n]) for n in (1, 2))
    assert (one(xs()[0]), two(xs()[0])) == (1, 2)
    assert captured.source.module(xs()[0]).shape == (2, 4) and len(captured.source.module.seen) == 3


@pytest.mark.parametrize("form", ["module", "exported"])
def test_what_surrounds_torch_cond_is_captured(form):
    def forward(self, x):
        return self.b(torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.a(x),)))

    model, x = net(forward), torch.ones(2, 4)
    captured = Captured(model if form == "module" else torch.export.export(model, (x,)), x)
    assert [ir.op_name(node) for node in captured.nodes].count("aten::linear") == 2
    captured.check(model, x, -x)


def test_where_nothing_can_be_captured_the_error_says_why():
    with pytest.raises(CaptureError, match=r"export: it draws from Python's random.*script: .*children: "):
        Captured(lambda x: x * random.random(), *xs(1))
