"""Each format on each engine, and what a quantised module can do."""

import contextlib
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import porosx
from porosx.engines.onnx import onnxruntime
from porosx.errors import RefitError
from porosx.lowering.quantization import calibration, search
from tests.quantization.tools import Residual, batches, error, formats, fused_ops, mlp, quantized
from tests.support.small import compiled, in_torch

pytestmark = pytest.mark.filterwarnings("error::porosx.PorosWarning")


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_int8(engine, tmp_path):
    model, data = Residual(), batches(shape=(2, 3, 8, 8))
    module, x = quantized(model, data, engine=engine), torch.randn(2, 3, 8, 8)
    layers = [(layer.name, layer.format) for layer in module.report.quantization]
    assert layers == [("stem.0", "int8"), ("inner", "int8"), ("head", "int8")]
    assert (module.report.precision, module.report.check.verdict) == ("int8", "verified")
    assert 1e-3 < error(module(x), model(x)) < 0.05
    assert (module.stats.engine_calls, in_torch(module)) == (1, [])
    if engine == "onnxruntime":
        ops = fused_ops(module, tmp_path)
        assert (ops.count("QLinearConv"), ops.count("QGemm")) == (2, 1)
        assert ("Pad" in ops) != onnxruntime._saturates()  # The image gets a fourth channel.
    module.report.save(tmp_path / "report.html")
    assert "<td>stem.0</td><td>int8</td><td>calibrated input" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_int8_weights_needs_no_data(engine):
    model, x = Residual(), torch.randn(2, 3, 8, 8)
    module = compiled(model, x, quantize="int8_weights", engine=engine)
    assert formats(module) == ["fp32", "fp32", "int8_weights"]
    assert 1e-4 < error(module(x * 9), model(x * 9)) < 0.02
    assert module.stats.engine_calls == 1


def test_without_data_the_examples_serve_and_tokens_are_scaled():
    model, x = mlp(), torch.randn(4, 32)
    with pytest.warns(porosx.PorosWarning, match="no calibration data"):
        module = compiled(model, x, quantize="int8")
    assert all("by token" in layer.reason for layer in module.report.quantization)
    assert 1e-4 < error(module(x * 100), model(x * 100)) < 0.03


@pytest.mark.parametrize("shape", [(64, 32), (2, 3, 8, 8)], ids=["linear", "convolution"])
def test_an_outlying_channel_is_smoothed_into_the_weights(shape):
    layers = (nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 8, 3)) if len(shape) == 4 else mlp()
    model, data = nn.Sequential(*layers).eval().requires_grad_(False), batches(shape=shape)
    model[0].weight[0] *= 200
    model[2].weight[:, 0] /= 200
    model[0].bias[1:4] = -100  # Trained networks have channels that are never positive.
    module, x = quantized(model, data), torch.randn(shape)
    assert formats(module) == ["int8"] * 2
    assert "smoothed" in module.report.quantization[1].reason
    assert error(module(x), model(x)) < 0.05


def test_a_channel_that_was_quiet_in_calibration_is_not_clipped():
    model, data, x = mlp(64, 16), batches(shape=(64, 64)), torch.randn(64, 64)
    for one in data:
        one[:, :56] /= 20
        one[:, -1] *= 20
    module = quantized(model, data)
    assert "calibrated input, smoothed" in module.report.quantization[0].reason
    assert error(module(x), model(x)) < 0.1


def test_a_data_loader_with_labels_and_a_range_saved_and_loaded(tmp_path):
    model, rows = mlp(), TensorDataset(torch.randn(500, 32), torch.arange(500))
    options = {
        "quantize": "int8",
        "calibration": DataLoader(rows, 24),
        "metric": lambda m: 1 + 0 * m(x).sum(),
    }
    x = torch.randn(5, 32)
    module = compiled(model, porosx.Input(min_shape=(1, 32), max_shape=(16, 32)), **options)
    porosx.save(module, tmp_path / "m.pt")
    for other in (porosx.load(tmp_path / "m.pt"), pickle.loads(pickle.dumps(module))):
        assert other.report.quantization == module.report.quantization
        assert (other.options.calibration, other.options.metric) == (None, None)
        for size in (1, 7, 16):
            x = torch.randn(size, 32)
            assert torch.equal(other(x), module(x))
            assert 1e-4 < error(other(x), model(x)) < 0.1
        assert other.stats.misses == 0


def test_the_cache_keeps_the_choice_for_the_same_data(tmp_path, timings):
    model, data = mlp(), batches()
    first = quantized(model, data, cache_dir=tmp_path)
    timings["layer"] = [1.0, 2.0]
    again = quantized(model, data, cache_dir=tmp_path)
    assert all(segment.cached for segment in again.report.segments)
    assert torch.equal(again(data[0]), first(data[0]))
    with pytest.warns(porosx.PorosWarning, match="no layer is faster"):
        quantized(model, [data[0], *batches()], cache_dir=tmp_path)


def test_calibration_holds_few_calls_and_judges_by_none_that_it_has_used(monkeypatch):
    monkeypatch.setattr(calibration, "HELD_CALLS", 4)
    alive, used, most, read = weakref.WeakSet(), set(), [0], search.Calibration.stream

    def stream(self, calls):
        def watched():
            for call in calls:
                alive.add(call.args[0])
                most[0] = max(most[0], len(alive))
                yield call

        add = self.add
        self.add = lambda call: (used.add(float(call.args[0].sum())), add(call))
        read(self, watched())
        assert len(used) + len(self.held) == 60
        assert used.isdisjoint(float(call.args[0].sum()) for call in self.held)

    monkeypatch.setattr(search.Calibration, "stream", stream)
    module = compiled(mlp(), torch.randn(4, 32), quantize="int8", calibration=iter(batches(60)))
    assert formats(module) == ["int8"] * 2
    assert 0 < most[0] <= 12


def test_new_weights_are_quantised_too():
    module, other, x = quantized(mlp(), batches()), mlp(), torch.randn(4, 32)
    module.load_state_dict(other.state_dict())
    assert 1e-4 < error(module(x), other(x)) < 0.1
    assert module.stats.misses == 0


@pytest.mark.parametrize("drop", [0.05, 0])
def test_generate(drop):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_head": 2, "n_embd": 64, "vocab_size": 64, "bos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, eos_token_id=None)).eval()
    given = {"input_ids": torch.tensor([[3, 9, 27]]), "max_new_tokens": 4, "pad_token_id": 0}
    given |= {"output_logits": True, "return_dict_in_generate": True}

    def metric(module):
        return 1 - error(*(torch.cat(one.generate(**given).logits) for one in (module, model)))

    with contextlib.nullcontext() if drop else pytest.warns(porosx.PorosWarning, match="not quantised"):
        module = porosx.compile(
            model, None, {"quantize": "int8_weights", "metric": metric, "max_metric_drop": drop}
        )
    assert formats(module) == ["int8_weights" if drop else "fp32"] * 5
    assert (0.95 < metric(module) < 0.9999) == bool(drop)
    assert (module.stats.engine_calls, module.stats.misses) == (4, 0)


def test_generate_takes_new_weights_within_its_metric():
    from tests.support.language_models import prompts, tiny

    old, new = (tiny("gpt2", seed, hidden_size=64, initializer_range=0.05) for seed in range(2))
    call, penalty = prompts(1), [0.0]

    def metric(module):
        module(**call)
        return 1 - penalty[0] * isinstance(module, porosx.PorosModule)

    def off(module, model):
        return error(module(**call).logits, model(**call).logits)

    module = porosx.compile(old, None, {"quantize": "int8_weights", "metric": metric})
    loaded, before, penalty[0] = porosx.load(io.BytesIO(module.save_to_buffer())), module.report.check, 0.5
    with pytest.raises(RefitError, match=r"the metric is 0\.5 in 8 bits"):
        module.load_state_dict(new.state_dict())
    assert off(module, old) < 0.05 < off(module, new)
    penalty[0] = 0.0
    for one in (module, loaded):
        one.load_state_dict(new.state_dict())
        assert 1e-4 < off(one, new) < 0.05 and formats(one) == ["int8_weights"] * 5 and not one.stats.misses
        assert one.report.check.error != before.error
        assert any("by the metric" in note for note in one.report.notes) == (one is module)


@pytest.mark.parametrize("shape", [(64, 32), (2, 32, 32)])
def test_a_layer_before_a_relu_gets_the_integer_kernel_too(shape, tmp_path):
    module = quantized(mlp().append(nn.ReLU6()).eval(), batches(shape=shape))
    assert all("calibrated" in layer.reason for layer in module.report.quantization)
    assert fused_ops(module, tmp_path).count("QGemm") == 2
