import csv
import json
import math
import sys

import onnx
import pytest
import torch
from torch import nn

import porosx
from porosx.calls.signature import Call
from porosx.compare import Comparison
from porosx.compare.result import Row, Sample
from porosx.compare.timing import Timer, interleave
from porosx.engines import make_engine
from tests.support import onnx_models

FOUR = ["fp32", "fp16", "fp32, fp16 I/O", "fp16, fp16 I/O"]
ENGINE = {"cpu": "openvino", "cuda": "tensorrt"}


def assert_measured(comparison, batch):
    original = comparison.rows[0]
    assert (original.speedup, original.max_error) == (1.0, 0.0)
    for row in comparison.rows:
        if row.reason and row.variant.startswith("openvino"):
            assert (
                row.reason
                == make_engine("openvino", porosx.PorosOptions(), torch.device("cpu")).unavailable()
            )
            continue
        assert row.reason is None, comparison
        assert 0 < row.median_ms <= row.p99_ms
        assert row.throughput == pytest.approx(batch * 1000 / row.median_ms)
        assert row.speedup == pytest.approx(original.median_ms / row.median_ms)
        assert row.mean_error <= row.max_error < 0.02, comparison
        assert row.max_error > 1e-5 or "fp16" not in row.variant, comparison
        assert row.outputs[0].dtype == ("float16" if "I/O" in row.variant else "float32")
        assert row.outputs[0].values == pytest.approx(original.outputs[0].values, abs=0.02)


def test_an_onnx_model_with_a_config(tmp_path, device):
    openpyxl = pytest.importorskip("openpyxl")
    model = onnx_models.denoiser(tmp_path / "m.onnx", rename={"sample": "=1+1", "pooled": "=2+2"})
    shapes = "{min_shape: [1, 9, 4, 4], max_shape: [4, 9, 8, 8], use_shape: [2, 9, 8, 8]}"
    config = tmp_path / "config.yml"
    config.write_text(f"device: {'cpu' if device == 'cpu' else 0}\ninput:\n  =1+1: {shapes}\n")
    folder = tmp_path / "out"
    comparison = porosx.compare(model, config=config, output=folder, runs=5)

    variants = ["original (onnxruntime)", *(f"{ENGINE[device]} {one}" for one in FOUR), "onnxruntime fp16"]
    assert [row.variant for row in comparison.rows] == variants
    assert_measured(comparison, batch=2)
    assert all(row.file_bytes == (folder / row.file).stat().st_size for row in comparison.rows if row.file)
    onnx.checker.check_model(folder / comparison.rows[-1].file, full_check=True)
    book = openpyxl.load_workbook(folder / "summary.xlsx")
    assert [row[0] for row in book["Summary"].iter_rows(min_row=2, values_only=True)] == variants
    assert book["Summary"]["C2"].value == pytest.approx(comparison.rows[0].median_ms)
    assert len(book["Summary"]._charts) == 1
    assert {row[0].value for row in book.worksheets[1].iter_rows(min_row=2)} == {"out_sample", "=2+2"}
    assert not [cell for sheet in book for row in sheet for cell in row if cell.data_type == "f"]
    assert json.loads((folder / "summary.json").read_text())["inputs"][0] == "=1+1: float32[2, 9, 8, 8]"


def test_an_onnx_model_with_arrays(tmp_path, device):
    inputs = {"timestep": torch.tensor([7]).numpy(), "sample": torch.randn(3, 9, 8, 8).numpy()}
    options = {"device": "GPU" if device == "cuda" else "CPU"}
    assert_measured(
        porosx.compare(onnx_models.denoiser(tmp_path / "m.onnx"), inputs, options, runs=5), batch=3
    )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)

    def forward(self, x, scale: float = 1.0):
        return {"maps": self.conv(x).relu() * scale}


@pytest.mark.parametrize("form", [torch.jit.script, lambda model: model], ids=["scripted", "module"])
def test_a_pytorch_model(tmp_path, device, form):
    x = torch.randn(2, 3, 8, 8, device=device)
    comparison = porosx.compare(form(Net().eval().to(device)), (x, 2.0), runs=5)
    assert comparison.rows[0].variant == "original (eager)"
    assert [row.variant for row in comparison.rows[-4:]] == [f"{ENGINE[device]} {one}" for one in FOUR]
    assert_measured(comparison, batch=2)
    assert all(row.file_bytes for row in comparison.rows if not row.reason), comparison
    assert comparison.rows[0].outputs[0].name == "output['maps']"
    assert "Speed-up" in str(comparison)


def test_a_variant_that_fails_is_a_row_with_its_reason(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    path = onnx_models.write(tmp_path / "m.onnx", "g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }")
    rows = porosx.compare(path, options={"device": "CPU"}, runs=5).rows
    assert [row.median_ms is None for row in rows] == [False, True, True, True, True, False]
    assert "pip install" in rows[1].reason


def test_variants_take_turns():
    order = []
    timers = [Timer(lambda n=n: order.append(n), [Call((), {})], torch.device("cpu")) for n in "ab"]
    interleave(timers, runs=20, seconds=1000)
    assert [len(timer.latencies) for timer in timers] == [20, 20]
    assert "".join(order).count("ab") > 10


def test_users_text_stays_text_in_every_format(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    sample = Sample("=1+1\x07", "float32", [2], [math.nan, 1.0])
    rows = [
        Row("=A1", max_error=math.nan, note="@SUM(1)", outputs=[sample]),
        Row("b", reason="<script>|[x](y)\n"),
    ]
    comparison = Comparison("<script>", "cpu", ["=1+1: float32[2]", "[bold]"], 1, rows)
    comparison.save(tmp_path)
    book = openpyxl.load_workbook(tmp_path / "summary.xlsx")
    assert (book["Outputs"]["A2"].value, book["Outputs"]["A2"].data_type) == ("=1+1\\x07", "s")
    with open(tmp_path / "summary.csv", newline="") as file:
        first = list(csv.reader(file))[1]
    assert (first[0], first[-1]) == ("'=A1", "'@SUM(1)")
    markdown = (tmp_path / "summary.md").read_text()
    assert "<" not in markdown
    assert r"&lt;script&gt;\|\[x\](y)" in markdown
    data = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert (data["model"], data["rows"][0]["max_error"]) == ("<script>", "NaN")
    assert "[bold]" in str(comparison)
    with pytest.raises(porosx.PorosError, match=r"\.xlsx, \.csv"):
        comparison.save(tmp_path / "summary.pdf")


@pytest.mark.parametrize("wrong", [{"runs": 0}, {"seconds": -1}, {"peers": ["tvm"]}])
def test_wrong_arguments(wrong):
    with pytest.raises(porosx.PorosError, match=next(iter(wrong))):
        porosx.compare(Net().eval(), torch.randn(1, 3, 8, 8), **wrong)
