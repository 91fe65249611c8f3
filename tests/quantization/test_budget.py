"""Which layers stay in floats, and what bad input gets."""

import math

import pytest
import torch
from torch import nn

import porosx
from benchmarks import quantization_reference
from porosx.lowering.quantization import search
from tests.quantization.tools import batches, error, formats, mlp, quantized
from tests.support import onnx_models
from tests.support.small import compiled

pytestmark = pytest.mark.filterwarnings("error::porosx.PorosWarning")


class Fragile(nn.Module):
    """The signal is a small part of what `middle` reads, so no scale can keep it."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = (nn.Linear(32, 32, bias=False) for _ in range(3))
        self.eval().requires_grad_(False)
        self.middle.weight -= self.middle.weight.mean(1, keepdim=True)

    def forward(self, x):
        return self.last(self.middle(self.first(x).tanh() + 100).tanh())


@pytest.mark.parametrize("by_metric", [False, True])
def test_the_most_harmful_layer_returns(by_metric):
    model, data, x = Fragile(), batches(), torch.randn(4, 32)
    budget = {"metric": lambda m: 1 - error(m(x), model(x)), "max_metric_drop": 0.04}
    module = quantized(model, data, **(budget if by_metric else {"tolerance": 0.04}))
    assert formats(module) == ["int8", "fp32", "int8"]
    assert "returned to keep the budget" in module.report.quantization[1].reason
    assert 1e-4 < error(module(x), model(x)) < 0.04


@pytest.mark.parametrize(
    ("slow", "options", "cause"),
    [
        (None, {"tolerance": 1e-5}, "no choice of layers keeps to the budget"),
        ("layer", {}, "no layer is faster"),
        ("model", {}, "as a whole it would run at 0.50"),
    ],
)
def test_else_the_result_is_not_quantised_with_one_warning(slow, options, cause, timings):
    model, data = mlp(), batches()
    timings[slow] = [1.0, 2.0]
    with pytest.warns(porosx.PorosWarning, match=cause) as caught:
        module = quantized(model, data, **options)
    assert len([one for one in caught if one.category is porosx.PorosWarning]) == 1
    assert (formats(module), module.report.precision) == (["fp32"] * 2, "fp32")
    assert error(module(data[1]), model(data[1])) < 1e-5
    assert module.stats.engine_calls == 1


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.cache = mlp(), nn.Buffer(torch.zeros(8, 16))
        self.eval()

    def forward(self, x):
        return self.cache.index_copy_(0, torch.arange(4), self.layers(x)) * 2


def test_on_a_gpu_a_step_with_a_cache_takes_8_bit_weights_untimed(monkeypatch):
    for owner, name in ((search.LayerTimer, "seconds"), (search.Search, "_race")):
        monkeypatch.setattr(owner, name, lambda *given: pytest.fail("it was timed"))
    model, x = Cached(), torch.randn(4, 32)
    module = quantization_reference.compile(model, [x], porosx.PorosOptions(quantize="int8_weights"))
    assert formats(module) == ["int8_weights"] * 2
    assert 1e-4 < error(module(x), model(x)) < 0.02


def test_data_whose_squares_overflow():
    with pytest.warns(porosx.PorosWarning, match="not quantised"):
        module = quantized(mlp(), [torch.randn(4, 32), *(one * 1e30 for one in batches())])
    assert all("huge" in layer.reason for layer in module.report.quantization)


def failing():
    yield torch.randn(4, 32)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": [torch.zeros(0, 32)]}, "calibration"),
        ({"calibration": [torch.randn(4, 32), torch.randn(4, 31)]}, "item 1 of calibration does not fit"),
        ({"calibration": [torch.ones(4, 32, dtype=torch.int64)]}, "int64"),
        ({"calibration": torch.utils.data.TensorDataset(torch.randn(4, 32))}, "Give a DataLoader"),
        ({"calibration": [torch.empty(4, 32, device="meta")]}, "item 0 of calibration has a meta"),
        ({"calibration": [torch.ones(4, 31).to_sparse()]}, "item 0 of calibration does not fit"),
        ({"calibration": ["a sentence"]}, "it is a str without a tensor"),
        ({"calibration": "data.pt"}, "an iterable of calls"),
        ({"calibration": [torch.full((4, 32), math.nan)]}, "holds NaN"),
        ({"calibration": failing()}, "OSError: the disk is gone"),
        ({"metric": lambda m: 1 / 0}, "metric raised ZeroDivisionError"),
        ({"metric": lambda m: math.nan}, "metric gave nan"),
        ({"metric": lambda m: torch.ones(2)}, "one number"),
        ({"metric": lambda m: 1.0}, "never calls the module"),
        ({"metric": lambda m: m(torch.ones(3, 32)).sum()}, "its calls differ from what was compiled"),
        ({"quantize": "fp8"}, "no FP8 arithmetic on a CPU"),
        ({"quantize": "int4"}, "'int8_weights'"),
        ({"engine": "inductor"}, "inductor engine has no 8-bit kernels"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(porosx.PorosError, match=message):
        quantized(mlp(32, 16), batches(2), **options)


def test_an_onnx_file_is_not_left_in_floats_without_a_word(tmp_path):
    path = onnx_models.write(tmp_path / "m.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
    with pytest.raises(porosx.PorosError, match="quantize takes a PyTorch model"):
        porosx.compile(path, options={"quantize": "int8"})


@pytest.mark.gpu
def test_tensorrt_says_that_it_cannot():
    with pytest.raises(porosx.PorosError, match="the tensorrt engine has no 8-bit kernels"):
        compiled(mlp().cuda(), torch.randn(4, 32, device="cuda"), quantize="int8", engine="tensorrt")


@pytest.mark.parametrize("scale", [0, 1e-3])
def test_calibration_that_is_unlike_the_example_gets_a_warning(scale):
    model, x = mlp(256, 256, 16), torch.randn(64, 256)
    data = [scale * one for one in batches(shape=x.shape)]
    with pytest.warns(porosx.PorosWarning, match="far above the calibration data's"):
        module = compiled(model, x, quantize="int8", calibration=data, cache_dir=None)
    assert error(module(data[0]), model(data[0])) < 0.05 and error(module(x), model(x)) > 0.3


def test_an_example_that_porosx_has_made_up_gets_none():
    data = [1e-3 * one for one in batches()]
    options = porosx.PorosOptions(quantize="int8", calibration=data, cache_dir=None)
    assert formats(porosx.compile(mlp(), [porosx.Input((4, 32))], options)) == ["int8"] * 2


def test_a_layer_whose_input_never_varies():
    model, data = mlp(32, 256, 256, 16), batches(shape=(64, 32))
    model[0].weight.zero_()
    module = quantized(model, data)
    assert formats(module) == ["int8"] * 3 and error(module(data[1]), model(data[1])) < 0.05
