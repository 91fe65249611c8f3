"""How convolutions are rounded for each kind of kernel."""

import pytest
import torch
from torch import nn

import porosx
from benchmarks import quantization_reference
from porosx import ir
from porosx.engines.onnx.saturation import pairs_fit
from porosx.ir.quantization import CONV, FAKE_QUANTIZE, PAIR_TOP, Kernels, Rounding, pair_sums, rounding_of
from porosx.lowering.quantization import search
from porosx.lowering.quantization.statistics import spanning
from porosx.lowering.quantization.weights import rounded
from porosx.passes.quantizable import find_layers
from porosx.passes.quantize import quantize
from tests.quantization.tools import batches, error, formats, quantized
from tests.support import graphs


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1)
        self.first, self.last, self.side, self.head = (nn.Conv2d(16, 16, 1) for _ in range(4))
        self.eval().requires_grad_(False)

    def forward(self, x):
        x = self.stem(x).relu()
        y = self.last(self.middle(self.first(x).relu()).relu())
        return self.head((y + self.side(x)).relu())


def graph_of(module):
    (part,) = module._compiled.programs[-1].parts
    return part.graph


def test_for_a_gpu_only_what_is_padded_loses_a_bit_and_a_sum_is_rounded_once(monkeypatch):
    monkeypatch.setattr(search.LayerTimer, "seconds", lambda *given: pytest.fail("a layer was timed alone"))
    model, data = Bottleneck(), batches(shape=(2, 3, 8, 8))
    options = porosx.PorosOptions(quantize="int8", calibration=data, cache_dir=None)
    module = quantization_reference.compile(model, [data[0]], options)
    layers = [node for node in ir.calls(graph_of(module)) if node.target is CONV]
    assert [rounding_of(node).top for node in layers] == [255, 255, 127, 255, 255, 255]
    last, side, head = layers[3:]
    assert [ir.op_name(user) for user in last.users] == ["aten::add"]
    assert [user.target for user in side.users] == [head.args[0].target] == [FAKE_QUANTIZE]
    assert 1e-3 < error(module(data[1]), model(data[1])) < 0.05


def test_fp8_has_room_for_more_than_calibration_saw():
    x = torch.linspace(0.01, 8, 99)
    assert (FAKE_QUANTIZE(x, *spanning("fp8", 0, 1)) / x - 1).abs().max() <= 2**-4


@pytest.mark.parametrize(
    ("window", "channels"), [((7, 2, 3), 12), (((5, 6), 2, (0, 1)), 12), ((3, 2, 1), 4), ((2, 2), 3)]
)
def test_an_image_gets_the_channels_of_the_fast_kernel_with_the_same_result(window, channels):
    layer, x = nn.Conv2d(3, 8, *window).requires_grad_(False), torch.randn(2, 3, 11, 14)
    recipe = rounded(layer.weight, layer.bias, spanning("int8", -2, 3), Kernels())
    graph = graphs.graph_of(
        lambda x, *held: torch.conv2d(x, *held, layer.stride, layer.padding),
        x,
        constants=[layer.weight, layer.bias],
        ranges={0: {0: (1, 4)}},
    )
    (found,) = find_layers(graph)
    expected = recipe.run(found, x)
    quantize(graph, {found.key: recipe}, Kernels(channels=4))
    assert find_layers(graph)[0].weight.shape[1] == channels
    torch.testing.assert_close(ir.execute(graph, [x[1:]])[0], expected[1:])


def test_channels_are_levelled_through_a_sum():
    model, data, x = Bottleneck(), batches(shape=(4, 3, 8, 8)), torch.randn(4, 3, 8, 8)
    for layer in (model.last, model.side):
        layer.weight[0] *= 200
        layer.bias[0] = 100
    model.head.weight[:, 0] /= 200
    module = quantized(model, data)
    assert formats(module) == ["int8"] * 6
    assert "smoothed" in module.report.quantization[-1].reason
    assert error(module(x), model(x)) < 0.03


@pytest.mark.parametrize("shape", [(8, 65), (8, 3, 3, 3)])
def test_weights_keep_their_8_bits_where_only_pairs_can_overflow(shape):
    weight = torch.randn(shape)
    recipe = rounded(weight, None, Rounding(), Kernels(paired=True))
    assert pair_sums(recipe.weight.int()).abs().max() == PAIR_TOP
    assert recipe.weight.abs().max() > 64
    assert error(recipe.weight * recipe.weight_scale, weight) < 0.015
    assert pairs_fit([recipe.weight])
    assert not pairs_fit([recipe.weight, torch.full(shape, 65, dtype=torch.int8)])
