"""Models that come quantised."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import porosx
from tests.quantization.tools import Residual, error, formats, fused_ops, mlp
from tests.support import onnx_models
from tests.support.small import compiled, in_torch

pytestmark = pytest.mark.filterwarnings("error::porosx.PorosWarning", "ignore::UserWarning:torch")


def trained(backend, version, x):
    scheme = quantization.get_default_qat_qconfig_mapping(backend, version)
    model = quantize_fx.prepare_qat_fx(Residual().train(), scheme, (x,))
    model(torch.randn(16, *x.shape[1:]))
    return model.apply(quantization.disable_observer).eval()


@pytest.mark.parametrize(
    ("backend", "version", "traced"), [("x86", 1, False), ("qnnpack", 0, False), ("x86", 1, True)]
)
def test_frozen_fake_quantisers_become_integer_kernels(backend, version, traced, tmp_path):
    x = torch.randn(2, 3, 8, 8)
    model = trained(backend, version, x)
    module = compiled(torch.jit.trace(model, x) if traced else model, x)
    assert (formats(module), in_torch(module), module.report.precision) == (["int8"] * 3, [], "int8")
    ops = fused_ops(module, tmp_path)
    assert (ops.count("QLinearConv"), ops.count("QGemm")) == (2, 1)
    assert error(module(x * 2), model(x * 2)) < 0.02


def test_new_ranges_reach_the_engine_and_a_live_observer_stays_live():
    x = torch.randn(4, 8)
    model = nn.Sequential(quantization.FusedMovingAvgObsFakeQuantize(), nn.Linear(8, 8)).eval()
    model(x)
    live, wider = compiled(model, x), copy.deepcopy(model)
    module = compiled(model.apply(quantization.disable_observer), x)
    assert error(live(x * 100), wider(x * 100)) < 1e-5 < 0.1 < error(model(x * 3), wider(x * 3))
    module.load_state_dict(wider.apply(quantization.disable_observer).state_dict())
    assert error(module(x * 3), wider(x * 3)) < 1e-2


@pytest.mark.parametrize(
    ("scheme", "form", "engine"),
    [
        (quantization.default_dynamic_qconfig, copy.copy, "onnxruntime"),
        (
            quantization.per_channel_dynamic_qconfig,
            lambda model: torch.jit.script(model.eval()),
            "onnxruntime",
        ),
        (quantization.float16_dynamic_qconfig, copy.copy, "onnxruntime"),
        (quantization.default_dynamic_qconfig, copy.copy, "openvino"),
    ],
    ids=["tensor", "scripted", "float16", "openvino"],
)
def test_quantize_dynamic(scheme, form, engine, tmp_path):
    model, other = (form(quantization.quantize_dynamic(mlp(), {nn.Linear: scheme})) for _ in range(2))
    module = compiled(model, porosx.Input(min_shape=(1, 32), max_shape=(8, 32)), engine=engine)
    x = torch.randn(5, 32) * 7
    assert error(module(x), model(x)) < 5e-3
    assert (module.stats.engine_calls, in_torch(module)) == (1, [])
    if engine == "onnxruntime" and scheme is not quantization.float16_dynamic_qconfig:
        assert (formats(module), fused_ops(module, tmp_path).count("QGemm")) == (["int8"] * 2, 2)
    porosx.save(module, tmp_path / "m.pt")
    assert torch.equal(porosx.load(tmp_path / "m.pt")(x), module(x))
    if form is copy.copy:
        module.load_state_dict(other.state_dict())
        assert error(module(x), other(x)) < 5e-3


def test_a_quantised_recurrent_layer_stays_in_pytorch():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GRU(8, 8)

        def forward(self, x):
            return self.layer(x)[0]

    model, x = quantization.quantize_dynamic(Recurrent().eval()), torch.randn(3, 2, 8)
    with pytest.warns(porosx.PorosWarning, match="nothing was lowered"):
        assert torch.equal(porosx.compile(model, x)(x), model(x))


def test_the_layers_of_an_onnx_file(tmp_path):
    graph = """g (float[8, 8] x) => (float[8, 8] y) {
        q = QuantizeLinear(x, step)
        back = DequantizeLinear(q, step)
        wide = DequantizeLinear(weight, step)
        both = MatMul(back, wide)
        one = MatMul(both, wide)
        plain = MatMul(one, floats)
        y = MatMul(plain, x)
    }"""
    weights = {
        "step": np.float32(0.1),
        "weight": np.eye(8, dtype=np.int8),
        "floats": np.eye(8, dtype=np.float32),
    }
    report = porosx.explain(onnx_models.write(tmp_path / "m.onnx", graph, weights), options={"device": "CPU"})
    layers = [(layer.name, layer.format) for layer in report.quantization]
    assert layers == [("both", "int8"), ("one", "int8_weights"), ("plain", "fp32")]
