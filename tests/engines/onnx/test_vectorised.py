"""The forms that stand in for ONNX Runtime's slow kernels give PyTorch's values."""

import math

import pytest
import torch
import torch.nn.functional as F

import porosx

SLOPES = torch.tensor([0.25, -1.0, 0.0])
OPS = {
    "PRelu": lambda x: (F.prelu(x, SLOPES), F.prelu(x, SLOPES[:1]), F.prelu(x.reshape(-1, 3), SLOPES)),
    "Mish": lambda x: F.mish(x),
    "Where": lambda x: (F.softplus(x), F.logsigmoid(x), F.softplus(-x.abs().clamp(max=60)).log()),
    "Softmax": lambda x: (x.softmax(1), x.log_softmax(-3), x.softmax(0)),
    "Resize": lambda x: [
        F.interpolate(x, mode="bicubic", align_corners=aligned, **how)
        for how in ({"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}, {"size": (5, 23)}, {"size": (1, 1)})
        for aligned in (False, True)
    ],
}


@pytest.mark.parametrize("kernel", OPS)
def test_values(kernel):
    function, x = OPS[kernel], torch.randn(2, 3, 9, 10)
    options = porosx.PorosOptions(device="CPU", unconst_ops_thres=0, require_full_compilation=True)
    compiled = porosx.compile(function, (x,), options)
    (part,) = compiled._compiled.programs[0].parts
    assert kernel.encode() not in part.plan
    wild = x * 30
    if kernel != "Resize":
        wild[0, 0, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
        wild[0, :, 1, 0] = -math.inf
    for given in (x, wild):
        margin = 1e-3 if kernel == "Resize" and given is wild else 1e-5
        torch.testing.assert_close(compiled(given), function(given), rtol=1e-5, atol=margin, equal_nan=True)


@pytest.mark.parametrize("bias", [False, True])
def test_a_linear_layer_of_fixed_sizes_has_no_transposed_weight(bias):
    model, x = torch.nn.Linear(10, 7, bias).eval(), torch.randn(2, 3, 9, 10)
    compiled = porosx.compile(model, (x,), porosx.PorosOptions(device="CPU", unconst_ops_thres=0))
    (part,) = compiled._compiled.programs[0].parts
    assert b"Transpose" not in part.plan
    torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("form", ["module", "traced", "dynamic"])
@pytest.mark.parametrize(
    ("settings", "is_plain"),
    [
        ({"kernel_size": 3, "padding": 1}, True),
        ({"kernel_size": (4, 1), "padding": (3, 0), "bias": False}, True),
        ({"kernel_size": (3, 2), "padding": (2, 2), "dilation": (2, 3)}, True),
        ({"kernel_size": 3}, False),
        ({"kernel_size": 3, "padding": 3}, False),
        ({"kernel_size": 3, "padding": 1, "stride": (1, 2)}, False),
        ({"kernel_size": 3, "padding": 1, "groups": 2}, False),
    ],
)
def test_a_transposed_convolution_that_enlarges_nothing_is_a_plain_one(settings, is_plain, form):
    model, x = torch.nn.ConvTranspose2d(6, 32, **settings).eval(), torch.randn(2, 6, 9, 10)
    examples = [(x,), (torch.randn(3, 6, 12, 11),)][: 1 + (form == "dynamic")]
    options = porosx.PorosOptions(device="CPU", unconst_ops_thres=0, is_dynamic=form == "dynamic")
    compiled = porosx.compile(torch.jit.trace(model, x) if form == "traced" else model, examples, options)
    (part,) = compiled._compiled.programs[0].parts
    assert (b"ConvTranspose" not in part.plan) == is_plain
    torch.testing.assert_close(compiled(x), model(x))
    model.reset_parameters()
    compiled.load_state_dict(model.state_dict())
    torch.testing.assert_close(compiled(x), model(x))
    assert compiled.stats.engine_calls == 2
