"""The fused kernels against float32 PyTorch: on a GPU, and else in Triton's interpreter."""

import random

import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.engines.triton.engine import TritonEngine
from porosx.options import PorosOptions
from tests.engines.triton.programs import POINTWISE, PROGRAMS
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")


from porosx.engines.triton import tuning
from porosx.engines.triton.kernels import tiles

pytestmark = pytest.mark.usefixtures("runnable")


def check(device, function, inputs, constants, fused_ops, dtype=torch.float16):
    """A shape stands for a random tensor. `fused_ops` is all that may be left of the graph."""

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
    assert " ".join(left) == fused_ops
    (got,) = executable.session()(inputs)
    (fake,) = ir.value(ir.outputs(graph))
    exact = function(*(t.float() if t.is_floating_point() else t for t in (*inputs, *constants)))
    assert got.dtype == fake.dtype and got.is_contiguous()
    assert_near(got.float(), exact.float(), 1.5 * torch.finfo(dtype).eps)


ACTIVATIONS = [F.relu, F.relu6, F.hardswish, F.hardsigmoid, torch.sigmoid, torch.tanh, F.silu, F.gelu]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_fused_and_matches(device, name):
    check(device, *PROGRAMS[name])


@pytest.mark.parametrize("activation", [*ACTIVATIONS, lambda x: F.gelu(x, approximate="tanh")])
def test_activations_are_epilogues(device, activation):
    x = torch.linspace(-12, 12, 64 * 16).view(64, 16).half()
    check(device, lambda x, w: activation(F.linear(x, w)), [x], [torch.eye(16).half()], "Gemm")


@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise_ops_make_one_kernel(device, name):
    check(device, POINTWISE[name], [(6, 21), (6, 21)], [], "Pointwise")


@pytest.mark.parametrize("seed", range(12))
def test_transposed_convolutions(device, seed):
    draw = random.Random(seed)
    axes = seed % 3 + 1
    size, taps, stride = (
        [draw.randint(low, high) for _ in range(axes)] for low, high in ((4, 5), (1, 5), (2, 3))
    )
    padding, extra = [draw.randint(0, 2) for _ in taps], [draw.randrange(step) for step in stride]
    convolve = getattr(F, f"conv_transpose{axes}d")
    shapes = [(2, 8, *size)], [(8, 3, *taps), (3,)]
    check(
        device, lambda *operands: convolve(*operands, stride, padding, extra), *shapes, "Gemm LayoutTransform"
    )


@pytest.mark.parametrize("settings", [(False, True), (True, True), (True, False), (True, True, 5)], ids=str)
def test_average_pools(device, settings):
    check(device, lambda x: F.avg_pool2d(x, 3, 2, 1, *settings), [(2, 8, 6, 9)], [], "Depthwise")
    clip = [torch.randn(2, 8, 4, 6, 3)]
    check(device, lambda x: F.avg_pool3d(x, (3, 2, 2), 2, (1, 0, 1), *settings), clip, [], "Depthwise")


@pytest.mark.parametrize(
    "name", ["rms norm", "3-D", "residual", "squeeze-excite", "depthwise", "self-attention", "max pool"]
)
def test_bfloat16(device, name):
    if device == "cpu":
        pytest.skip("NumPy has no bfloat16")
    check(device, *PROGRAMS[name], dtype=torch.bfloat16)


@pytest.mark.parametrize("tile", tiles._TILES, ids=str)
def test_every_tile_of_a_gemm(device, tile, monkeypatch):
    if tile[-1] != tiles.POINTERS and not tuning.is_hopper(torch.device(device)):
        pytest.skip("TMA needs Hopper")
    monkeypatch.setattr(tiles, "for_gemm", lambda *problem: [tile])
    check(device, F.linear, [(300, 328)], [(264, 328), (264,)], "Gemm")
    if tile[-1] == tiles.POINTERS:
        check(device, *PROGRAMS["residual"])
        check(device, *PROGRAMS["wide groups"])


def test_nan_is_not_lost(device):
    x = torch.randn(1, 8, 4, 4, device=device).half()
    x[0, 3, 1, 1] = torch.nan
    graph = graph_of(lambda x: F.relu6(F.max_pool2d(x, 2)), x)
    engine = TritonEngine(PorosOptions(), x.device)
    (got,) = engine.load(engine.build(graph)).session()([x])
    torch.testing.assert_close(got, F.relu6(F.max_pool2d(x, 2)), equal_nan=True)
