"""What a report says is true of the model, and its advice can be followed."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import porosx
from porosx.report.records import TORCH
from tests.support import onnx_models
from tests.support.small import Function, assert_near, compiled, engines


def in_engines(report):
    return sum(segment.flops for segment in report.segments if segment.engine != TORCH)


def ops(report):
    return {op.name: op for segment in report.segments for op in segment.details}


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Linear(8, 32), nn.LSTM(32, 64, batch_first=True)

    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(self.embed(x), lengths, batch_first=True)
        return rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]


def test_a_packed_lstm_counts_as_pytorchs_work(device):
    inputs = torch.randn(3, 20, 8, device=device), torch.tensor([20, 5, 3])
    report = porosx.explain(Packed().to(device).eval(), inputs)
    assert ops(report)["aten::lstm"].flops == 2 * 28 * 4 * 64 * (32 + 64)
    assert in_engines(report) < 0.05 * report.flops


class InPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.weight = nn.Linear(8, 8), nn.Parameter(torch.randn(8, 100))

    def forward(self, x):
        for _ in range(3):
            x = self.child(x)
        return torch.from_numpy(x.detach().numpy().copy()) @ self.weight


def test_python_and_repeated_calls_count_too():
    report = porosx.explain(InPython().eval(), torch.randn(2, 8))
    assert report.route == "children"
    assert ops(report)["aten::matmul"].flops == 2 * 2 * 8 * 100
    assert in_engines(report) == 3 * 2 * 2 * 8 * 8


class Rarely(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        if x.abs().max() > 1000:
            x = self.linear(x)
        return x.tanh()


def test_an_engine_that_no_example_reaches_earns_no_credit(device, tmp_path):
    model, x = Rarely().to(device).eval(), torch.randn(2, 8, device=device)
    with pytest.warns(porosx.PorosWarning, match="no example takes"):
        module = porosx.compile(model, x)
    assert_near(module(x), model(x))
    assert module.stats.engine_calls == module.report.coverage == in_engines(module.report) == 0
    assert [segment.reached for segment in engines(module)] == [False]
    for suffix in ("txt", "html", "dot"):
        module.report.save(tmp_path / f"r.{suffix}")
        assert "a branch that no example takes" in (tmp_path / f"r.{suffix}").read_text()
    assert_near(module(x * 1e4), model(x * 1e4), 0.1)
    assert module.stats.engine_calls == 1


@pytest.mark.filterwarnings("ignore")
def test_frozen_fake_quantisation():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.FakeQuantize(), nn.Linear(8, 8), quantization.FakeQuantize()).eval()
    model(x := torch.randn(4, 8))
    module = compiled(model.apply(quantization.disable_observer), x)
    module(x)
    assert module.stats.engine_calls == sum(segment.reached for segment in engines(module)) > 0


@pytest.mark.parametrize(
    ("function", "name", "advice"),
    [
        (lambda x: torch.fft.fft(torch.view_as_complex(x.relu())), "view_as_complex", "real and imaginary"),
        (lambda x: x.relu().as_strided((2, 2), (1, 1)), "as_strided", "in place of aten::as_strided"),
        (lambda x: x[x > 0], "index", "use a mask"),
        (lambda x: x.lgamma(), "lgamma", 'try engine="inductor"'),
    ],
)
def test_the_advice_fits_the_op_and_the_engine(function, name, advice):
    report = porosx.explain(Function(function), torch.randn(4, 2))
    assert advice in ops(report)[f"aten::{name}"].advice
    assert not re.search("clone|converter", str(report))


def test_tensorrt_is_offered_a_converter():
    options = porosx.PorosOptions(engine="tensorrt")
    report = porosx.explain(Function(torch.special.i0e), torch.randn(4, 2), options)
    assert "register_converter" in ops(report)["aten::special_i0e"].advice


def test_a_condition_on_sizes_names_the_axes():
    model = Function(lambda x: x.relu() if x.shape[0] * x.shape[1] > 30 else x.tanh())
    report = porosx.explain(model, porosx.Input(min_shape=(2, 2), max_shape=(8, 8)))
    assert "x.shape[0]*x.shape[1] > 30" in " ".join(report.notes)
    assert not re.search(r"\b[dsu]\d+\b", str(report))


def test_an_onnx_files_sizes_are_ranges_not_formulas(tmp_path):
    graph = """g (float[s77, s53] x) => (float[s77, "(((s53 - 1)//2)) + 1"] y) {
        y = Slice(x, start, end, axis, step)
    }"""
    weights = {k: torch.tensor([v]).numpy() for k, v in {"start": 0, "end": 99, "axis": 1, "step": 2}.items()}
    path = onnx_models.write(tmp_path / "m.onnx", graph, weights)
    report = porosx.explain(path, porosx.Input(min_shape=(1, 4), max_shape=(3, 8)))
    assert report.segments[0].outputs[0].shape == ["1..3", "?"]
