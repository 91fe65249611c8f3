"""The fused kernels against float32 PyTorch: on a GPU, and else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.engines.triton.engine import TritonEngine
from porosx.options import PorosOptions
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")

import triton

from porosx.engines.triton import tuning
from porosx.engines.triton.kernels import tiles

attention = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def runnable(device, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton interprets only where there is no GPU")
    if device == "cpu" and triton.__version__.startswith("3.6."):
        pytest.skip("this Triton's interpreter fails with current NumPy")
    monkeypatch.setattr(tuning, "_measured", {})
    monkeypatch.setattr(tiles, "TRIED", 2)


def check(device, function, inputs, constants, steps, dtype=torch.float16):
    """A shape stands for a random tensor. `steps` is all that may be left of the graph."""

    def made(given, scale):
        if not isinstance(given, torch.Tensor):
            given = torch.randn(given) * scale(torch.Size(given)[1:].numel())
            return given.to(device, dtype)
        return given.to(device)

    inputs = [made(one, lambda terms: 1) for one in inputs]
    constants = [made(one, lambda terms: 2 * terms**-0.5) for one in constants]
    engine = TritonEngine(PorosOptions(), inputs[0].device)
    graph = graph_of(function, *inputs, constants=constants)
    executable = engine.load(engine.build(graph))
    left = [
        ir.op_name(n) if isinstance(n.target, ir.OpOverload) else type(n.target).__name__
        for n in ir.calls(executable.graph)
    ]
    assert " ".join(left) == steps
    (got,) = executable.session()(inputs)
    (fake,) = ir.value(ir.outputs(graph))
    exact = function(*(t.float() if t.is_floating_point() else t for t in (*inputs, *constants)))
    assert got.dtype == fake.dtype and got.is_contiguous()
    assert_near(got.float(), exact.float(), 1.5 * torch.finfo(dtype).eps)


def squeeze_excite(x, narrow, wide, project):
    gate = F.conv2d(F.silu(F.conv2d(F.adaptive_avg_pool2d(x, 1), narrow)), wide).sigmoid()
    return F.conv2d(gate * x, project) + x


def blocks(x, weight):
    x = F.pad(x, [1, 1, 1, 1, 0, 1]).reshape(2, 4, 5, 2, 6, 2).permute(0, 1, 3, 5, 2, 4)
    return F.conv2d(x.reshape(2, 16, 5, 6), weight)


def self_attention(x, *weights):
    q, k, v = (F.linear(x, weight).view(2, 21, 3, 8).transpose(1, 2) for weight in weights)
    return attention(q, k, v).transpose(1, 2).reshape(2, 21, 24)


def windows(q, k, v, bias):
    grouped = (one.reshape(2, 6, 9, 16) for one in (q * 0.5, k, v))
    return attention(*grouped, bias, scale=1.0).reshape(4, 3, 9, 16)


PADDED = torch.arange(70) < torch.tensor([70, 9, 0]).view(3, 1, 1, 1)
PROGRAMS = {
    "linear": (F.linear, [(3, 7, 40)], [(24, 40), (24,)], "Product"),
    "odd linear": (F.linear, [(5, 13)], [(7, 13)], "Product"),
    "linear of a slice": (
        lambda x, w: F.linear(x[:, 1, 3:19], w),
        [(5, 2, 21)],
        [(8, 16)],
        "Rearrange Product",
    ),
    "linear of a transpose": (lambda x, w: F.linear(x.t(), w), [(16, 5)], [(8, 16)], "Rearrange Product"),
    "residual": (
        lambda x, r, w, b: (r + F.conv2d(x, w, b, padding=1).sigmoid()).relu(),
        [(2, 16, 6, 7), (2, 24, 6, 7)],
        [(24, 16, 3, 3), (24,)],
        "Product",
    ),
    "uneven window": (
        lambda x, w: F.conv2d(x, w, None, (2, 3), (2, 1), (2, 3)),
        [(2, 6, 11, 17)],
        [(10, 6, 3, 2)],
        "Product",
    ),
    "strided pointwise": (lambda x, w: F.conv2d(x, w, None, 2), [(2, 8, 7, 7)], [(16, 8, 1, 1)], "Product"),
    "stem": (lambda x, w: F.conv2d(x, w, None, 2, 1), [(2, 3, 12, 9)], [(16, 3, 3, 3)], "Product"),
    "stem of blocks": (blocks, [(2, 3, 8, 10)], [(8, 16, 2, 2)], "Rearrange Product"),
    "squeeze-excite": (
        squeeze_excite,
        [(3, 24, 5, 9)],
        [(8, 24, 1, 1), (24, 8, 1, 1), (24, 24, 1, 1)],
        "Mean Product Product Product",
    ),
    "depthwise": (
        lambda x, w, b: F.conv2d(x, w, b, 1, 1, 1, 24).relu() + x,
        [(2, 24, 9, 5)],
        [(24, 1, 3, 3), (24,)],
        "Slide",
    ),
    "uneven depthwise": (
        lambda x, w: F.conv2d(x, w, None, (2, 1), (3, 0), (2, 2), 6),
        [(2, 6, 13, 8)],
        [(6, 1, 4, 2)],
        "Slide",
    ),
    "max pool": (
        lambda x: F.max_pool2d(x - 3, 3, 2, 1, ceil_mode=True),
        [(2, 8, 10, 7)],
        [],
        "aten::sub Slide",
    ),
    "mean of blocks": (lambda x: F.avg_pool2d(x, (3, 2)).mean((2, 3)), [(2, 8, 6, 8)], [], "Mean"),
    "mean of a part": (
        lambda x: F.avg_pool2d(x, 4).mean((2, 3)),
        [(2, 8, 6, 8)],
        [],
        "aten::avg_pool2d Mean",
    ),
    "mean": (lambda x: x.mean((-1, 2)), [(2, 10, 19, 17)], [], "Mean"),
    "layer norm": (
        lambda x, w, b: F.layer_norm(x.float(), [24], w, b).to(x.dtype),
        [(torch.randn(3, 5, 24) + 30).half()],
        [torch.randn(24), torch.randn(24)],
        "Normalise",
    ),
    "bare layer norm": (lambda x: F.layer_norm(x, [7]), [(3, 7)], [], "Normalise"),
    "shifted windows": (
        lambda x, r: (
            x.roll((1, -2), (1, 2)).view(3, 2, 2, 2, 3, 8).transpose(2, 3).contiguous().view(12, 6, 8) + r
        ),
        [(3, 4, 6, 8), (12, 6, 8)],
        [],
        "Rearrange",
    ),
    "flip and expand": (lambda x: x.flip(0, 2).expand(3, 4, 5).flatten(), [(3, 1, 5)], [], "Rearrange"),
    "self-attention": (
        self_attention,
        [(2, 21, 16)],
        [(24, 16)] * 3,
        "Product Rearrange Rearrange Rearrange Attend Rearrange",
    ),
    "padded attention": (attention, [(3, 2, 5, 16), (3, 2, 70, 16), (3, 2, 70, 16), PADDED], [], "Attend"),
    "attention in windows": (windows, [(4, 3, 9, 16)] * 3, [(1, 6, 9, 9)], "Attend"),
    "groups": (lambda x, w: F.conv2d(x, w, groups=2), [(1, 8, 4, 4)], [(8, 4, 1, 1)], "aten::conv2d"),
}
ACTIVATIONS = [F.relu, F.relu6, F.hardswish, F.hardsigmoid, torch.sigmoid, torch.tanh, F.silu, F.gelu]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_fused_and_matches(device, name):
    check(device, *PROGRAMS[name])


@pytest.mark.parametrize("activation", [*ACTIVATIONS, lambda x: F.gelu(x, approximate="tanh")])
def test_activations_end_a_kernel(device, activation):
    x = torch.linspace(-12, 12, 64 * 16).view(64, 16).half()
    check(device, lambda x, w: activation(F.linear(x, w)), [x], [torch.eye(16).half()], "Product")


@pytest.mark.parametrize("name", ["residual", "squeeze-excite", "depthwise", "self-attention", "max pool"])
def test_bfloat16(device, name):
    if device == "cpu":
        pytest.skip("NumPy has no bfloat16")
    check(device, *PROGRAMS[name], dtype=torch.bfloat16)


@pytest.mark.parametrize("tile", tiles._TILES, ids=str)
def test_every_tile_of_a_product(device, tile, monkeypatch):
    if tile[-1] != tiles.THREADS and not tuning.is_hopper(torch.device(device)):
        pytest.skip("bulk copies need Hopper")
    monkeypatch.setattr(tiles, "for_product", lambda *problem: [tile])
    check(device, F.linear, [(300, 328)], [(264, 328), (264,)], "Product")
    if tile[-1] == tiles.THREADS:
        check(device, *PROGRAMS["residual"])


def test_nan_is_not_lost(device):
    x = torch.randn(1, 8, 4, 4, device=device).half()
    x[0, 3, 1, 1] = torch.nan
    graph = graph_of(lambda x: F.relu6(F.max_pool2d(x, 2)), x)
    engine = TritonEngine(PorosOptions(), x.device)
    (got,) = engine.load(engine.build(graph)).session()([x])
    torch.testing.assert_close(got, F.relu6(F.max_pool2d(x, 2)), equal_nan=True)
