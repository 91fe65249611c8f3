import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import porosx
from porosx.calls.signature import ShapeRange
from porosx.capture.onnx.source import OnnxSource
from porosx.engines import make_engine
from porosx.engines.onnx import plans
from porosx.engines.onnx.openvino import OpenVinoExecutable
from porosx.engines.tensorrt import library
from porosx.errors import FileError, InputError, ShapeMissError
from porosx.lowering.onnx import segment
from tests.support import onnx_models
from tests.support.onnx_models import error, run, write

pytestmark = pytest.mark.filterwarnings("error::porosx.PorosWarning")
DEFAULT = {"cpu": "onnxruntime", "cuda": "tensorrt"}
needs_rtx = pytest.mark.skipif(not library.is_rtx(), reason="only TensorRT-RTX builds without a GPU")


@pytest.fixture
def denoiser(tmp_path):
    return onnx_models.denoiser(tmp_path / "denoiser.onnx")


@pytest.fixture(params=["onnxruntime", "openvino", pytest.param("tensorrt", marks=pytest.mark.gpu)])
def target(request):
    """An engine, and its device."""
    if request.param == "openvino":
        pytest.importorskip("openvino")
    return request.param, "cuda" if request.param == "tensorrt" else "cpu"


def example(device="cpu", batch=1, size=8):
    return torch.randn(batch, 9, size, size, device=device), torch.randint(1000, (1,), device=device)


def assert_matches(compiled, path, inputs, bound=2e-3):
    got = compiled(*inputs)
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], run(path, *inputs), strict=True):
        assert (ours.device, ours.dtype, ours.shape) == (inputs[0].device, theirs.dtype, theirs.shape)
        assert error(ours, theirs) < bound, compiled.report


def test_runs_in_the_engine_and_prints_nothing(denoiser, target, capfd):
    engine, device = target
    compiled = porosx.compile(denoiser, example(device), {"engine": engine})
    assert capfd.readouterr() == ("", "")
    assert_matches(compiled, denoiser, example(device))
    (segment,) = compiled.report.segments
    assert (segment.engine, segment.ops[:2]) == (engine, ["onnx::Gather", "onnx::Conv"])
    assert (compiled.report.coverage, compiled.report.check.verdict) == (1.0, "verified")
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (1, 0)
    assert compiled.stats.graph_captures == (device == "cuda")
    assert compiled.profile(*example(device)).segments[0].milliseconds > 0


def test_dynamic_axes_and_a_miss(denoiser, target):
    engine, device = target
    sample = porosx.Input(min_shape=(1, 9, 4, 4), opt_shape=(2, 9, 8, 8), max_shape=(4, 9, 12, 12))
    compiled = porosx.compile(
        denoiser, {"timestep": porosx.Input((1,)), "sample": sample}, {"engine": engine}
    )
    assert compiled.report.inputs[0].shape == ["1..4", "9", "4..12", "4..12"]
    for batch, size in [(1, 4), (3, 7), (4, 12)]:
        assert_matches(compiled, denoiser, example(device, batch, size))
    with pytest.warns(porosx.PorosWarning, match="sample is float32"):
        assert_matches(compiled, denoiser, example(device, batch=5))
    assert (compiled.stats.engine_calls, compiled.stats.misses) == (3, 1)
    with pytest.raises(ShapeMissError, match="does not take this call"):
        compiled(torch.randn(1, 3, 8, 8, device=device), example(device)[1])


def test_names_and_numpy(tmp_path, device):
    path = onnx_models.denoiser(tmp_path / "odd.bin", rename={"sample": "=1+1", "timestep": "t.1"})
    sample, timestep = example()
    arrays = {"t.1": timestep.numpy(), "=1+1": sample.numpy()}
    compiled = porosx.compile(str(path), arrays, {"device": "GPU" if device == "cuda" else "CPU"})
    assert compiled.report.engine == DEFAULT[device]
    expected = run(path, sample, timestep)[0]
    backwards = sample.flip(-1).numpy()[..., ::-1]
    results = [compiled(arrays), compiled(**arrays), compiled(backwards, **{"t.1": timestep.to(device)})]
    tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
    for _ in range(2):  # The second call of each form goes by what the first has shown.
        results += [compiled(tensors), compiled(**tensors), compiled(**arrays)]
    assert max(error(result[0], expected) for result in results) < 2e-3
    assert compiled.stats.misses == 0
    with pytest.raises(porosx.PorosError, match="there is no input 'time'"):
        compiled(sample, time=timestep)


def test_each_example_shape_gets_an_engine(denoiser):
    compiled = porosx.compile(denoiser, [example(size=4), example(size=6)])
    assert len(compiled.report.segments) == 2
    assert_matches(compiled, denoiser, example(size=4))
    assert_matches(compiled, denoiser, example(size=6))


def test_external_data(tmp_path, target, denoiser):
    engine, device = target
    saving = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    path = onnx_models.denoiser(tmp_path / "split.onnx", **saving)
    compiled = porosx.compile(path, example(device), {"engine": engine})
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-100])
    assert_matches(compiled, denoiser, example(device))
    with pytest.raises(FileError, match="external data"):
        porosx.compile(path, example(device))
    data.unlink()
    with pytest.raises(FileError, match=r"weights\.bin, which is missing"):
        porosx.compile(path, example(device))


def test_a_model_too_large_for_protobuf(denoiser, target, monkeypatch):
    engine, device = target
    monkeypatch.setattr(plans, "INLINE_WEIGHT_BYTES", 1000)
    compiled = porosx.compile(denoiser, example(device), {"engine": engine, "use_fp16": True})
    assert (compiled.report.engine, compiled.report.precision) == (engine, "fp16")
    assert_matches(compiled, denoiser, example(device), bound=4e-3)


def overflowing(path, dtype):
    """A norm of large values, a mask of the most negative number, and a product beyond fp16's range."""
    kind = "float16" if dtype == np.float16 else "float"
    graph = f"""g ({kind}[4, 32] x) => ({kind}[4, 32] y) {{
        big = MatMul(x, large)
        square = Mul(big, big)
        variance = ReduceMean(square, last)
        deviation = Sqrt(variance)
        normal = Div(big, deviation)
        scores = MatMul(normal, small)
        masked = Add(scores, mask)
        y = Softmax(masked)
    }}"""
    random = np.random.default_rng(0)
    weights = {
        "large": random.standard_normal((32, 32)) * 200,
        "small": random.standard_normal((32, 32)) / 8,
        "mask": np.where(np.arange(32) % 4 == 0, np.finfo(dtype).min, 0),
    }
    return write(
        path, graph, {name: one.astype(dtype) for name, one in weights.items()} | {"last": np.array([-1])}
    )


@pytest.mark.parametrize("stored", [np.float32, np.float16])
def test_fp16_has_no_nan(tmp_path, target, stored):
    engine, device = target
    x = torch.from_numpy(np.random.default_rng(1).standard_normal((4, 32)).astype(stored)).to(device)
    compiled = porosx.compile(
        overflowing(tmp_path / "m.onnx", stored), x, {"engine": engine, "use_fp16": True}
    )
    assert (compiled.report.engine, compiled.report.precision) == (engine, "fp16")
    (expected,) = run(overflowing(tmp_path / "wide.onnx", np.float32), x.float())
    assert compiled(x).dtype == x.dtype
    assert error(compiled(x), expected) < 4e-3


def test_fp16_converts_products_and_what_lies_between_them(denoiser):
    compiled = porosx.compile(denoiser, example(), {"use_fp16": True})
    model = onnx.load_from_string(compiled._compiled.programs[0].parts[0].plan)
    onnx.checker.check_model(model, full_check=True)
    assert sorted(weight.data_type for weight in model.graph.initializer) == [1, 10, 10]
    assert 0 < compiled.report.error < 4e-3


def unparsed(path):
    return write(path, "g (float[2, 3, 3] x) => (float[2] y) { y = Det(x) }")


@pytest.mark.gpu
def test_falls_back_to_onnxruntime_and_says_why(tmp_path):
    path, x = unparsed(tmp_path / "det.onnx"), torch.randn(2, 3, 3, device="cuda")
    with pytest.warns(porosx.PorosWarning, match="onnxruntime.*CPU.*onnx::Det"):
        compiled = porosx.compile(path, x)
    assert compiled.report.segments[0].engine == "onnxruntime"
    assert "onnx::Det" in compiled.report.notes[0]
    assert_matches(compiled, path, [torch.randn_like(x)])
    with pytest.raises(porosx.PorosError, match="onnx::Det"):
        porosx.compile(path, x, {"require_full_compilation": True})


@pytest.mark.gpu
def test_an_op_that_the_parser_gets_wrong_is_still_right(tmp_path):
    graph = """g (float[1, 2, 6, 6] x, float[1, 5, 5, 2] grid) => (float[1, 2, 5, 5] y) {
        y = GridSample<mode = "linear">(x, grid)
    }"""
    path = write(tmp_path / "sample.onnx", graph, opset=20)
    inputs = torch.randn(1, 2, 6, 6, device="cuda"), torch.rand(1, 5, 5, 2, device="cuda") * 2 - 1
    with warnings.catch_warnings(action="ignore"):  # Whether it falls back depends on TensorRT's version.
        compiled = porosx.compile(path, inputs)
    assert_matches(compiled, path, inputs)


@pytest.mark.gpu
def test_a_second_compilation_comes_from_the_cache(denoiser):
    first, second = (porosx.compile(denoiser, example("cuda")) for _ in range(2))
    assert [one.report.segments[0].cached for one in (first, second)] == [False, True]
    assert_matches(second, denoiser, example("cuda"))


def test_an_engine_that_does_not_match_is_rejected(denoiser):
    options = {"use_fp16": True, "tolerance": 1e-5}
    with pytest.warns(porosx.PorosWarning, match="onnxruntime in fp16 failed: .* does not match"):
        compiled = porosx.compile(denoiser, example(), options)
    assert compiled.report.precision == "fp32"
    assert_matches(compiled, denoiser, example(), bound=1e-5)


def test_the_bound_follows_the_error_that_rounding_costs(tmp_path):
    graph = "g (float[8, 16] x) => (float[8, 16] y) { a = MatMul(x, w) b = MatMul(x, near) y = Sub(a, b) }"
    weight = np.random.default_rng(0).standard_normal((16, 16)).astype(np.float32)
    path = write(tmp_path / "close.onnx", graph, {"w": weight, "near": weight * np.float32(1.02)})
    report = porosx.compile(path, torch.randn(8, 16), {"use_fp16": True}).report
    assert (report.precision, report.check.verdict) == ("fp16", "verified")
    assert 4e-3 < report.error < report.check.bound < 0.2


@needs_rtx
def test_explain_asks_the_parser_without_a_gpu(tmp_path, denoiser):
    assert porosx.explain(denoiser, example(), {"engine": "tensorrt"}).segments[0].engine == "tensorrt"
    report = porosx.explain(unparsed(tmp_path / "det.onnx"), torch.randn(2, 3, 3), {"engine": "tensorrt"})
    assert report.segments[0].engine == "onnxruntime"
    assert "onnx::Det" in report.notes[0]
    assert report.compile_seconds is None


@needs_rtx
def test_tensorrt_builds_a_dynamic_fp16_model(denoiser):
    from porosx.capture.onnx import examples

    source, options = OnnxSource.open(denoiser), porosx.PorosOptions()
    (group,) = examples.gather(source, [example(batch=1), example(batch=3)], lambda call: None, True)
    model = segment.OnnxSegment(source, group, torch.float16, list).model
    ranges = {"sample": ShapeRange((1, 9, 8, 8), (3, 9, 8, 8), (3, 9, 8, 8))}
    assert len(make_engine("tensorrt", options, examples.CPU).build_onnx(model, ranges)) > 1000


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (torch.zeros(1, 9, 8, 8), "'timestep' is missing"),
        ((torch.zeros(1, 3, 8, 8), torch.tensor([1])), "'sample' has the size 3 on axis 1"),
        ((torch.zeros(9, 8, 8), torch.tensor([1])), "'sample' has 3 axes"),
        ((np.zeros((1, 9, 8, 8)), torch.tensor([1])), "'sample' is float64, and the model takes float32"),
        ((torch.zeros(1, 9, 8, 8), 5), "'timestep' must be a tensor"),
        ((torch.zeros(1, 9, 8, 8), torch.tensor([5000])), "does not run on the example"),
        (None, "'sample' is dynamic"),
    ],
)
def test_inputs_that_do_not_fit(denoiser, inputs, message):
    with pytest.raises(InputError, match=message):
        porosx.compile(denoiser, inputs)


def test_every_truncation_is_a_clear_error(tmp_path, capfd):
    content = unparsed(tmp_path / "whole.onnx").read_bytes()
    for length in range(len(content)):
        (tmp_path / "cut.onnx").write_bytes(content[:length])
        with pytest.raises(FileError, match=r"cut\.onnx.*(truncated|empty)"):
            porosx.compile(tmp_path / "cut.onnx", torch.randn(2, 3, 3))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g (float[2] x) => (float[2] y) { y = Nonsense(x) }", "Nonsense"),
        ("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", "'y' of m.onnx has the type"),
    ],
)
def test_models_that_cannot_run(tmp_path, graph, message):
    with pytest.raises(porosx.PorosError, match=message):
        porosx.compile(write(tmp_path / "m.onnx", graph), torch.randn(2))


@pytest.mark.parametrize(("dtype", "name"), [(None, "f32"), (torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_openvino_computes_in_the_type_asked_for_or_in_float32(denoiser, dtype, name):
    pytest.importorskip("openvino")
    executable = OpenVinoExecutable(Path(denoiser).read_bytes(), dtype)
    model, _ = executable._model.get()
    assert model.get_property("INFERENCE_PRECISION_HINT").get_type_name() in (name, "f32")
