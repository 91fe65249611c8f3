"""`report.speedup`. No test depends on what the clock says."""

import io
import warnings

import pytest
import torch
from torch import nn

import porosx
from porosx.frontends import speedup
from porosx.report.report import Report
from tests.support import onnx_models
from tests.support.small import assert_near, compiled, convnet, image


def test_is_measured_shown_saved_and_cached(device, tmp_path):
    model, x = torch.jit.script(convnet(device)), image(device)
    module = compiled(model, x)
    report = module.report
    assert report.speedup > 0 and module.stats.engine_calls == module.stats.graph_replays == 0
    report.save(tmp_path / "report.html")
    for shown in (str(report), (tmp_path / "report.html").read_text()):
        assert f"{report.speedup:.2f}x against eager" in shown
    assert porosx.load(io.BytesIO(module.save_to_buffer())).report.speedup == report.speedup
    assert compiled(model, x).report.speedup == report.speedup


def test_is_none_from_explain_and_older_reports():
    report = porosx.explain(convnet(), image())
    older = {key: value for key, value in report.to_dict().items() if key != "speedup"}
    assert report.speedup is None and Report.from_dict(older).speedup is None
    assert "Speed-up" not in str(report)


def test_an_onnx_file_is_timed_against_onnx_runtime(device, tmp_path):
    path = onnx_models.write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    module = compiled(path, torch.randn(2, device=device))
    assert module.report.speedup > 0 and "against plain ONNX Runtime" in str(module.report)
    assert module.stats.engine_calls == 0


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.linear(x.mul_(2)) * self.calls + torch.rand_like(x)


def test_leaves_state_examples_and_generators_alone(device):
    model, x = Counting().to(device).eval(), torch.ones(2, 4, device=device)
    torch.manual_seed(1)
    module = compiled(model, x)
    assert module.report.speedup and bool((x == 1).all())
    got = module(x.clone())
    torch.manual_seed(1)
    assert_near(got, model(x))


@pytest.mark.parametrize(
    ("where", "before", "after", "slower"),
    [
        ("cpu", 100, 125, True),
        ("cpu", 20, 25, True),
        ("cpu", 1, 4, True),
        ("cpu", 0.3, 1.5, False),
        ("cpu", 1000, 1090, False),
        ("cpu", 90, 30, False),
        ("cuda:0", 1, 2.5, True),
        ("cuda:0", 20, 29, True),
        ("cuda:0", 0.3, 0.9, False),
        ("cuda:0", 20, 22, False),
    ],
)
def test_only_a_loss_beyond_noise_and_overhead_counts(where, before, after, slower):
    report = Report("m", where, "onnxruntime", "fp32", speedup=before / after, original_milliseconds=before)
    assert speedup.is_slower(report) == slower


def test_a_loss_is_one_warning_that_says_what_to_try(monkeypatch):
    times = iter([0.1, 0.2] * 2)
    monkeypatch.setattr(speedup, "least_seconds", lambda *settings: next(times))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(convnet(), image())
    (message,) = [str(one.message) for one in caught if one.category is porosx.PorosWarning]
    assert "slower than eager" in message and "0.50" in message and 'engine="openvino"' in message
