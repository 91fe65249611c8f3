"""`compare` and the command line, with real data."""

import numpy as np
import pytest
import torch

import porosx
from porosx.cli import main
from porosx.cli.shapes import parse_input
from porosx.compare import torch_variants
from porosx.compare.config import read_config
from porosx.compare.variants import Setting
from tests.quantization.tools import batches, error, formats, mlp
from tests.support import onnx_models

SYNTHESISER = """g (float[1, 2] x, int64[1] count) => (float[n, 2] y) {
    times = Concat<axis = 0>(count, one)
    y = Tile(x, times)
}"""


def test_a_pytorch_model_on_data_and_by_a_metric(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_variants, "settings", lambda device: [Setting("onnxruntime", fp16_io=True)])
    model, data = mlp(), batches()

    def metric(module):
        result = module(input=data[0])
        assert result.dtype == torch.float32
        return 10 - error(result, model(data[0]))

    labelled = ((x, torch.arange(4)) for x in data)
    result = porosx.compare(model, data[0], data=labelled, metric=metric, runs=1, output=tmp_path)
    rows = {row.variant: row for row in result.rows}
    assert (result.rows[0].data_error, result.rows[0].metric) == (0, 10)
    assert rows["onnxruntime fp32"].data_error < 1e-6 < rows["onnxruntime fp32, fp16 I/O"].data_error < 1e-3
    assert 9.999 < rows["onnxruntime fp32, fp16 I/O"].metric < 10
    for row in (rows["onnxruntime int8"], rows["openvino int8"]):
        loaded = porosx.load(tmp_path / row.file)
        assert row.data_error == pytest.approx(
            error(torch.cat([*map(loaded, data)]), model(torch.cat(data))), 1e-3
        )
        assert 9.9 < row.metric < 9.999
        assert row.note == "2 of 2 layers are quantised; it was calibrated on the same data"
    openpyxl = pytest.importorskip("openpyxl")
    titles, *cells = openpyxl.load_workbook(tmp_path / "summary.xlsx")["Summary"].values
    assert titles[-3:] == ("Data error", "Metric", "Note")
    assert cells[-1][-3:-1] == pytest.approx((result.rows[-1].data_error, result.rows[-1].metric))


@pytest.mark.parametrize(("rows", "is_scored"), [(10, True), (3, False)])
def test_a_metric_may_end_on_a_short_batch(rows, is_scored):
    def metric(module):
        return sum(float(module(batch).sum()) for batch in torch.ones(rows, 32).split(4))

    result = porosx.compare(mlp(), torch.randn(4, 32), metric=metric)
    missed = [row for row in result.rows if "1 of the metric's" in row.note]
    assert missed and all(
        row.metric == (pytest.approx(result.rows[0].metric, rel=0.1) if is_scored else None) for row in missed
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": []}, "data is empty"),
        ({"data": [torch.ones(4, 3)]}, "item 0 of data"),
        ({"data": 3}, "data must be"),
        ({"metric": 3}, "metric must be"),
        ({"metric": lambda module: float("nan")}, "metric gave nan on original"),
    ],
)
def test_bad_data_or_a_bad_metric(given, message):
    with pytest.raises(porosx.PorosError, match=message):
        porosx.compare(mlp(), torch.randn(4, 32), **given)


def test_an_onnx_file_on_data(tmp_path):
    graph = "g (float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, weight) }"
    path = onnx_models.write(tmp_path / "m.onnx", graph, {"weight": torch.randn(32, 32).numpy()})
    row = porosx.compare(path, options={"device": "CPU"}, data=torch.randn(10, 32), runs=1).rows[-2]
    assert (row.variant, row.reason) == ("onnxruntime int8", None)
    assert 1e-3 < row.data_error < 0.05


def test_real_values_in_a_config(tmp_path):
    path = onnx_models.write(tmp_path / "m.onnx", SYNTHESISER, {"one": np.ones(1, np.int64)})
    np.save(tmp_path / "x.npy", np.array([0.5, 2]))
    entries = "x: {values: x.npy, use_shape: [1, 2], dtype: float32}, count: {values: [3]}"
    (tmp_path / "c.yml").write_text(f"device: cpu\ninput: {{{entries}}}")
    for row in porosx.compare(path, config=tmp_path / "c.yml", runs=1).rows:
        assert [sample.shape for sample in row.outputs] == [[3, 2]], row
    assert read_config(tmp_path / "c.yml").inputs["x"].tolist() == [[0.5, 2]]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("values: [[1], [2, 3]]", "lists of equal length"),
        ("values: [a, b]", "is not numbers"),
        ("values: missing.npy", "does not exist"),
        ("values: c.yml", "cannot be read as a .npy"),
        ("values: [1.5], dtype: int64", "cannot hold"),
        ("values: [1, 2], use_shape: [3]", "use_shape is"),
        ("values: [1, 2], max_shape: [3]", "have one shape"),
        ("use_shape: [1], dtype: real", "is not a type"),
    ],
)
def test_bad_values_in_a_config(entry, message, tmp_path):
    (tmp_path / "c.yml").write_text(f"input: {{x: {{{entry}}}}}")
    with pytest.raises(porosx.PorosError, match=f"input.x.*{message}"):
        read_config(tmp_path / "c.yml")


def test_values_and_calibration_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name, values = parse_input("a:0=@[[1, 2]]:fp16")
    assert (name, values.tolist(), values.dtype) == ("a:0", [[1, 2]], torch.float16)
    torch.jit.script(mlp()).save("m.pt")
    np.save("x.npy", torch.randn(4, 32).numpy())
    torch.save(torch.randn(40, 32), "rows.pt")
    torch.save(mlp(), "module.pt")
    command = (
        "compile m.pt -i @x.npy --device cpu --unconst-ops-thres 0 -o out.pt --quantize int8 --calibration"
    )
    assert main([*command.split(), "rows.pt"]) == 0
    assert formats(porosx.load("out.pt")) == ["int8"] * 2
    assert main([*command.split(), "module.pt"]) == 1
    assert "it holds other objects" in capsys.readouterr().err
