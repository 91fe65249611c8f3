"""ONNX files that draw noise, and quantised ones."""

import numpy as np
import pytest
import torch

import porosx
from porosx.engines.onnx.onnxruntime import OnnxRuntimeEngine, OnnxRuntimeExecutable
from tests.support.onnx_models import error, run, write

DRAWS = {
    "normal": "noise = RandomNormalLike<scale = 0.1>(hidden)",
    "uniform": "noise = RandomUniform<shape = [4, 8], low = -0.1, high = 0.1>()",
    "in a branch": """yes = Constant<value = bool {1}>()
        noise = If(yes) <
            then_branch = drawn () => (float[4, 8] a) { a = RandomNormalLike<scale = 0.1>(hidden) },
            else_branch = plain () => (float[4, 8] b) { b = Identity(hidden) }>""",
    "discrete": """chances = Sigmoid(hidden)
        drawn = Multinomial<sample_size = 8>(chances)
        wide = Cast<to = 1>(drawn)
        small = Constant<value = float {0.02}>()
        noise = Mul(wide, small)""",
}
ON_CPU = porosx.PorosOptions(device="CPU")


def noisy(folder, draw="normal"):
    graph = f"""noisy (float[4, 8] x) => (float[4, 8] y) {{
        hidden = MatMul(x, weight)
        {DRAWS[draw]}
        y = Add(hidden, noise)
    }}"""
    return write(folder / "noisy.onnx", graph, {"weight": (8, 8)})


@pytest.mark.parametrize("draw", DRAWS)
def test_noise_is_inconclusive_and_stays_noise(draw, tmp_path):
    path, x = noisy(tmp_path, draw), torch.randn(4, 8)
    module = porosx.compile(path, x, ON_CPU)
    check = module.report.check
    assert check.verdict == "inconclusive" and "noise" in check.detail and not module.report.notes
    assert not torch.equal(module(x), module(x))
    assert error(module(x), run(path, x)[0]) < 0.3


def test_a_wrong_engine_shows_through_the_noise(tmp_path, monkeypatch):
    class Wrong(OnnxRuntimeExecutable):
        def run(self, tensors):
            return [result * 1.01 for result in super().run(tensors)]

    monkeypatch.setattr(OnnxRuntimeEngine, "load_with", lambda self, plan, *rest: Wrong(plan))
    with pytest.raises(porosx.PorosError, match="with its noise fixed"):
        porosx.compile(noisy(tmp_path), torch.randn(4, 8), ON_CPU)


def test_compare_times_a_file_with_noise_and_gives_no_error(tmp_path):
    rows = porosx.compare(noisy(tmp_path), torch.randn(4, 8), ON_CPU, runs=1).rows
    assert not any("require_full_compilation" in (row.reason or "") for row in rows)
    assert rows[-1].median_ms and rows[-1].max_error is None and "noise" in rows[-1].note


QUANTISED = {
    "dynamic": """q, scale, zero = DynamicQuantizeLinear(x)
        product = MatMulInteger(q, weight, zero)
        wide = Cast<to = 1>(product)
        y = Mul(wide, scale)""",
    "static": """q = QuantizeLinear(x, step)
        back = DequantizeLinear(q, step)
        wide = DequantizeLinear(weight, step)
        y = MatMul(back, wide)""",
    "weights": """wide = DequantizeLinear(weight, step)
        sum = Add(x, wide)
        y = Relu(sum)""",
}


@pytest.mark.parametrize(("kind", "bound"), [("dynamic", 3e-2), ("static", 3e-2), ("weights", 1e-4)])
def test_a_quantised_file_has_its_own_precision_and_bound(kind, bound, tmp_path):
    weights = {"weight": np.arange(-32, 32, dtype=np.int8).reshape(8, 8), "step": np.array(0.02, np.float32)}
    graph = f"quantised (float[8, 8] x) => (float[8, 8] y) {{ {QUANTISED[kind]} }}"
    path, x = write(tmp_path / "quantised.onnx", graph, weights), torch.randn(8, 8)
    module = porosx.compile(path, x, ON_CPU)
    assert module.report.precision == porosx.explain(path, x, ON_CPU).precision == "int8"
    assert (module.report.check.verdict, module.report.check.bound) == ("verified", bound)
    assert error(module(x), run(path, x)[0]) < 1e-5
