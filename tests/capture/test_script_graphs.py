"""Straight-line ScriptModules become one graph that obeys the conventions and holds over the whole range."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import porosx
from porosx import ir
from porosx.calls.signature import Range, ShapeRange
from porosx.capture.torchscript.building import module_of
from tests.support.scripts import Captured, reloaded


def function(source, *examples):
    captured = Captured(module_of(torch.jit.script(source)), *examples)
    assert captured.shell is None, captured.shell.ops
    return captured


def made(model, how, example):
    module = torch.jit.script(model.eval()) if "script" in how else torch.jit.trace(model.eval(), example)
    return reloaded(module) if "load" in how else module


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
        self.up = nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1)
        self.line = nn.Conv1d(2, 2, 3, padding="same")

    def forward(self, x):
        y = self.up(F.max_pool2d(self.body(x), 2))
        y = F.interpolate(y, size=[x.size(2), x.size(3)], mode="bilinear") * 0.5
        return self.line(y.view(x.size(0) * 2, y.size(1) // 2, -1)) / x.size(0)


@pytest.mark.parametrize("how", ["script", "script and load", "trace", "trace and load"])
def test_every_kind_of_module_gives_the_same_high_level_graph(how, device):
    def image(*shape):
        return torch.randn(shape, device=device)

    module = made(Small().to(device), how, image(2, 3, 8, 8))
    captured = Captured(module, image(20, 3, 12, 16), image(1, 3, 4, 4), image(1, 3, 8, 8))
    captured.check(image(1, 3, 5, 9), image(17, 3, 12, 4), atol=1e-3, rtol=1e-3)
    assert captured.shell is None and not captured.capture.notes and not captured.signature.conditions
    graph = captured.traces[0].graph
    ops = [node for node in ir.calls(graph) if not ir.is_scalar(node)]
    assert [ir.op_name(node).removeprefix("aten::") for node in ops] == [
        *("conv2d", "batch_norm", "relu", "max_pool2d", "conv_transpose2d", "upsample_bilinear2d"),
        *("mul", "view", "conv1d", "div"),
    ]
    assert [ir.origin(node).module for node in ops[:5]] == ["body.0", "body.1", "body.2", "", "up"]
    assert "test_script_graphs.py:" in ir.origin(ops[6]).source
    assert ir.placeholders(graph)[0].meta["range"] == ShapeRange((1, 3, 4, 4), (1, 3, 8, 8), (20, 3, 12, 16))
    fakes = [tensor for node in graph.graph.nodes for tensor in ir.tensors(node)]
    assert {(t.fake_mode, t.device.type, t.requires_grad) for t in fakes} == {
        (ir.fake_mode(graph), device, False)
    }


def test_a_module_that_has_run_without_optimisation_is_still_inlined():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ModuleList([nn.Sequential(nn.Linear(2, 2), nn.Softsign())])

        def forward(self, x):
            return self.inner[0](x)

    with torch.jit.optimized_execution(False):
        module = torch.jit.script(Outer().eval())
        module(torch.randn(2))
    captured = Captured(module, torch.randn(2)).check(torch.randn(2))
    assert ir.origin(next(ir.calls(captured.traces[0].graph))).module == "inner.0.0"
    assert captured.shell is None


class Pair(NamedTuple):
    first: Tensor
    second: Tensor | None


def test_containers_numbers_and_none():
    def nested(items: dict[str, list[Tensor]], pair: tuple[Tensor, float], flag: bool = True):
        total = torch.stack(items["a"]).sum(0) * pair[1]
        return {"y": [total, pair[0]]}, Pair(total + 1 if flag else total, None), total.size(0), 2.5

    def call(n):
        return {"a": [torch.randn(n), torch.randn(n)]}, (torch.randn(2), 3)

    function(nested, call(2), call(5)).check(call(3))


def test_dtypes_devices_and_literals(device):
    def literals(x):
        y = torch.zeros(x.size(0), dtype=x.dtype, device=x.device) + torch.tensor([0.5], device=x.device)
        fresh = torch.tensor([1, 2])
        fresh += 1
        x = x.clone(memory_format=torch.contiguous_format)
        x[0] = 3
        sizes = torch.tensor([x.size(0), 2]).to(x.device)
        return (x + y).to(torch.float64).cpu(), fresh, sizes, x * 2 if x.is_cuda else x, x.type_as(fresh)

    function(literals, *(torch.randn(n, device=device) for n in (2, 6))).check(
        *(torch.randn(n, device=device) for n in (3, 4))
    )


def test_the_value_of_a_constant_tensor_can_steer_the_graph():
    class Steered(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("repeats", torch.tensor([2, 3]))

        def forward(self, x):
            scale = torch.tensor(x.shape).min().item()
            return x.repeat(int(self.repeats.sum()), 1) * scale if bool(self.repeats[0] > 1) else x

    assert Captured(Steered(), torch.randn(2, 3)).check(torch.randn(2, 3)).shell is None


def test_written_buffers_are_state_and_the_modules_own():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))
            for name in ("total", "window", "rarely", "elsewhere"):
                self.register_buffer(name, torch.ones(3))

        def forward(self, x, reset: bool = False):
            self.total += x
            self.window[1:].mul_(2)
            if reset:
                self.rarely.zero_()
            with torch.no_grad():
                return x.add_(1) * self.weight + self.total + self.window + self.rarely + self.elsewhere

        @torch.jit.export
        def clear(self):
            self.elsewhere.zero_()

    captured = Captured(Running(), torch.randn(3))
    assert captured.shell is None and captured.module.total.tolist() == [1, 1, 1]
    nodes = captured.traces[0].graph.graph.find_nodes(op="get_attr")
    state = {id(ir.attribute(node)) for node in nodes if node.meta.get("state")}
    assert state == set(map(id, captured.module.buffers())) and len(nodes) == 5
    captured.check(torch.randn(3), (torch.randn(3), True), torch.randn(3), may_miss=True)


def test_a_batch_norm_traced_in_training_keeps_updating_its_statistics():
    captured = Captured(
        torch.jit.trace(nn.BatchNorm1d(3), torch.randn(4, 3), check_trace=False), torch.randn(4, 3)
    )
    captured.check(torch.randn(4, 3), torch.randn(4, 3))
    nodes = captured.traces[0].graph.graph.find_nodes(op="get_attr")
    assert any(ir.attribute(node) is captured.module.running_mean and node.meta["state"] for node in nodes)
    torch.testing.assert_close(captured.module.running_mean, captured.twin.running_mean)


def double_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output * 2


def test_hooks_of_the_outermost_module_are_captured():
    model = nn.Linear(3, 2)
    model.register_forward_hook(double_output)
    captured, x = Captured(model, torch.randn(1, 3)), torch.randn(1, 3)
    torch.testing.assert_close(captured.forward(x), model(x))


def test_a_custom_op_stays_a_node():
    @torch.library.custom_op("porosx_script_test::triple", mutates_args=())
    def triple(x: Tensor) -> Tensor:
        return x * 3

    def source(x):
        return torch.ops.porosx_script_test.triple(x.relu()).reshape(x.size(0), -1)

    examples = torch.randn(1, 2, 2), torch.randn(5, 2, 2)
    without_shapes = Captured(module_of(torch.jit.script(source)), *examples, threshold=0)
    assert without_shapes.check(torch.randn(3, 2, 2)).shell_ops() == {"porosx_script_test::triple"}
    triple.register_fake(torch.empty_like)
    assert function(source, *examples).check(torch.randn(3, 2, 2)).ops()["porosx_script_test::triple"] == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_stay_whole_with_a_dynamic_length(kind, device):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.tag = nn.Embedding(9, 4), nn.Linear(6, 2)
            self.rnn = kind(4, 3, num_layers=2, bidirectional=True, batch_first=True)

        def forward(self, words):
            return self.tag(self.rnn(self.embed(words))[0]).log_softmax(-1)

    def words(*shape):
        return torch.randint(9, shape, device=device)

    captured = Captured(Tagger().to(device), words(1, 1), words(4, 90), words(1, 7))
    captured.check(words(3, 1), words(1, 50), atol=1e-3, rtol=1e-3)
    assert captured.shell is None and captured.ops()["aten::linear"] == 1


def test_recurrent_cells_take_a_dynamic_batch(device):
    class Cells(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.lstm = nn.GRUCell(3, 4), nn.LSTMCell(4, 2, bias=False)

        def forward(self, x):
            return self.lstm(self.gru(x))

    captured = Captured(Cells().to(device), *(torch.randn(n, 3, device=device) for n in (1, 6)))
    assert captured.check(torch.randn(4, 3, device=device)).shell is None


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_path_of_a_transformer_encoder_is_expanded(norm_first, device):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(
                8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first
            )
            self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first)

        def forward(self, x, padding):
            return self.encoder(x, src_key_padding_mask=padding)

    def call(*rows):
        padding = torch.tensor(rows, device=device).bool()
        return torch.randn(*padding.shape, 8, device=device), padding

    captured = Captured(Encoder().to(device), call([0, 0], [0, 1]), call([0] * 5, [0] * 5, [0] * 5))
    captured.check(call([0, 0, 1, 1], [0, 0, 0, 1]), call([0, 1, 0], [0, 0, 1]), atol=2e-3, rtol=2e-3)
    assert captured.shell is None and captured.ops()["aten::scaled_dot_product_attention"] == 2
    graph = captured.traces[0].graph
    attention = [node for node in ir.calls(graph) if ir.op_name(node) == "aten::layer_norm"]
    assert len({ir.origin(node) for node in attention}) == 2


@pytest.mark.parametrize("weights", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "both"])
def test_the_fast_path_of_multi_head_attention_is_expanded(weights, masks):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
            nn.init.normal_(self.attention.in_proj_bias)
            self.weights = weights

        def forward(self, x, padding: Tensor | None, mask: Tensor | None):
            y, found = self.attention(x, x, x, padding, self.weights, mask)
            return y, found if self.weights else None

    def call():
        padding = torch.tensor([[False, False, True], [False, True, False]]) if masks != "none" else None
        return torch.randn(2, 3, 8), padding, torch.ones(3, 3).bool().triu(1) if masks == "both" else None

    captured = Captured(Attend(), call()).check(call(), atol=1e-5, rtol=1e-4)
    assert captured.shell is None and captured.ops()["aten::linear"] == 2


def vectors(*sizes):
    return tuple(torch.randn(size) for size in sizes)


def test_dimensions_that_the_model_ties_share_a_symbol():
    def tied(a, b, c, d):
        assert c.size(0) == a.size(0) and c.size(0) > 0
        return a + b, c.sum() + d.sum()

    captured = function(tied, vectors(1, 1, 1, 1), vectors(6, 6, 6, 6)).check(vectors(1, 1, 1, 5))
    a, b, c, d = (spec.shape for spec in captured.signature.tensors)
    assert a == b == c != d and not captured.signature.conditions and not captured.capture.notes


def test_a_guard_that_matters_becomes_a_condition():
    def halves(x):
        return x.view(-1, 4).sum(1).repeat_interleave(4) + x

    captured = function(halves, *vectors(4, 32)).check(*vectors(8, 20))
    assert captured.signature.conditions and captured.signature.symbols == {"d0": Range(4, 32, 32)}
    assert captured.signature.mismatch(vectors(6), captured.signature.structure)


def test_a_graph_that_holds_for_part_of_the_range_says_so():
    def squeezed(x):
        return x.squeeze() * 2

    captured = function(squeezed, torch.randn(1, 3), torch.randn(8, 3))
    assert captured.signature.symbols == {"d0": Range(2, 8, 8)} and "2..8" in captured.capture.notes[0]
    assert len(captured.traces[0].examples) == 1
    captured.check(torch.randn(1, 3), torch.randn(2, 3), may_miss=True)


def test_slices_and_global_pooling_hold_over_the_whole_range():
    def clamped(x):
        pooled = F.avg_pool1d(x, x.size(2)), F.max_pool1d(x, x.size(2)), F.max_pool1d(x, 1)
        return x[:, :, :5] + 1, x[:, :, -3:] * 2, x[:, :, 4:].sum(), pooled

    captured = function(clamped, torch.randn(1, 2, 1), torch.randn(1, 2, 9))
    captured.check(*(torch.randn(1, 2, n) for n in range(1, 10)))


def test_a_trace_whose_sizes_are_computed_from_tensor_constants():
    """TorchScript compares those constants as it inlines, and a dispatch mode gets them as numbers."""
    model, x = torch.nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    module = porosx.compile(torch.jit.trace(model, x, check_trace=False), [x])
    assert module.report.coverage == 1 and module.report.check.verdict == "verified"
    torch.testing.assert_close(module(x), model(x).detach(), rtol=1e-4, atol=1e-4)
