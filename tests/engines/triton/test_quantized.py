"""The 8-bit kernels against their arithmetic in float64."""

import pytest
import torch
import torch.nn.functional as F

from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR, Rounding
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")

from porosx.engines.triton import fusion, tuning
from porosx.engines.triton.kernels import tiles
from tests.engines.triton.harness import HOPPER, Interpreter, planned
from tests.engines.triton.test_dynamic import check

pytestmark = pytest.mark.usefixtures("runnable")
TYPES = {"int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
# Steps that are powers of two divide exactly, so that ties must round as they do in the reference.
ROUNDINGS = {
    "signed": Rounding("int8", "static", 2**-5, 128),
    "positive": Rounding("int8", "static", 2**-5, 0, 127),
    "unsigned": Rounding("int8", "static", 2**-6, 0),
    "zero point": Rounding("int8", "static", 2**-6, 201),
    "token": Rounding("int8", "token"),
    "weights": Rounding("int8", "none"),
    "fp8": Rounding("fp8", "static", 2**-7),
    "fp8 token": Rounding("fp8", "token"),
}
TILES = {
    "pointers": (64, 32, 64, 1, 4, 3, tiles.POINTERS),
    "tma": (64, 64, 128, 1, 4, 3, tiles.TMA),
    "persistent": (128, 128, 128, 1, 8, 4, tiles.TMA_PERSISTENT),
}


@pytest.fixture(autouse=True)
def exact_fp8(monkeypatch):
    """Triton's interpreter neither rounds ties to even nor carries into the exponent, as a GPU does."""
    import triton.language as tl
    from triton.runtime import interpreter

    types = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.half, tl.float32: torch.float32}

    def convert(data, source, target, rounding):
        values = torch.tensor(data).reshape(-1).view(types[source]).to(types[target])
        return (values.view(torch.uint8) if values.itemsize == 1 else values).numpy().reshape(data.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def weights(shape, device, format="int8"):
    dtype, top = TYPES[format]
    weight = torch.randint(-top, top + 1, shape).float().to(dtype)
    scale = (torch.rand(shape[0], *[1] * (len(shape) - 1)) + 1) / top / weight[0].numel() ** 0.5
    return [one.to(device) for one in (weight, scale, torch.randn(shape[0]))]


def run(device, function, x, constants):
    names, plan, session = planned(graph_of(function, x, constants=constants), device, HOPPER)
    assert not plan.unfused
    return [name for name in names if "::" not in name], plan, session([x])[0]


def rounded(x, rounding):
    return FAKE_QUANTIZE(x.float(), *rounding).double()


@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_is_exact(device, name):
    rounding, x = ROUNDINGS[name], (torch.randn(9, 200) * 2).half().to(device)
    if rounding.scaling == "token":  # Its step is then a power of two as well.
        x = x.clamp(-3, 3).index_fill(1, torch.tensor([7], device=device), TYPES[rounding.format][1] / 32)
    got = run(device, lambda x: -FAKE_QUANTIZE(x, *rounding), x, [])[2]
    assert torch.equal(got, -FAKE_QUANTIZE(x, *rounding))


@pytest.mark.parametrize(
    ("name", "tile"),
    [
        *((name, "pointers") for name in ROUNDINGS),
        *((n, t) for n in ("zero point", "fp8") for t in [*TILES][1:]),
    ],
)
def test_a_linear_layer(device, name, tile, monkeypatch):
    monkeypatch.setattr(tiles, "for_gemm", lambda *problem: [TILES[tile]])
    rounding, x = (
        ROUNDINGS[name],
        torch.randn(2, 75, 203 if tile == "pointers" else 272, device=device).half(),
    )
    constants = weight, scale, bias = weights((80, x.shape[-1]), device, rounding.format)
    names, plan, got = run(device, lambda x, *held: LINEAR(x, *held, *rounding).relu(), x, constants)
    assert names[-1] == "Gemm" and weight.dtype in [one.dtype for one in plan.constants]
    exact = F.linear(rounded(x, rounding), weight.double() * scale, bias.double()).relu()
    assert_near(got.double(), exact, 1e-3)


@pytest.mark.parametrize(
    ("name", "taps", "stride", "groups", "by_tma"),
    [
        ("positive", 3, 2, 1, False),
        ("signed", 3, 1, 1, True),
        ("fp8", 3, 1, 1, True),
        ("unsigned", 1, 1, 1, False),
        ("unsigned", 3, 1, 1, False),
        ("signed", 3, 1, 32, False),
    ],
)
def test_a_convolution(device, name, taps, stride, groups, by_tma, monkeypatch):
    if by_tma:
        monkeypatch.setattr(
            tiles, "with_tma_convolutions", lambda *problem: [(128, 64, 32, 1, 4, 3, tiles.TMA)]
        )
    rounding, x = ROUNDINGS[name], torch.randn(2, 32, 9, 11, device=device).half()
    constants = weight, scale, bias = weights((32, 32 // groups, taps, taps), device, rounding.format)
    window = ([stride] * 2, [taps // 2] * 2, [1, 1], groups)
    got = run(device, lambda x, *held: CONV(x, *held, *rounding, *window), x, constants)[2]
    assert_near(
        got.double(), F.conv2d(rounded(x, rounding), weight.double() * scale, bias.double(), *window), 1e-3
    )


def test_a_residual_block_stays_in_8_bits(device):
    signed, positive, window = ROUNDINGS["signed"], ROUNDINGS["positive"], ([1, 1], [1, 1], [1, 1], 1)

    def block(x, *held):
        x = FAKE_QUANTIZE(x, *positive)
        y = FAKE_QUANTIZE(CONV(x, *held, *positive, *window).relu(), *positive)
        y = FAKE_QUANTIZE(CONV(y, *held, *positive, *window), *signed)
        return CONV(FAKE_QUANTIZE((x + y).relu(), *positive), *held, *positive, *window)

    x, constants = torch.randn(1, 16, 8, 8, device=device), weights((16, 16, 3, 3), device)
    x = x.contiguous(memory_format=torch.channels_last)
    names, plan, got = run(device, block, x.half(), constants)
    assert names == ["Pointwise", "Gemm", "Gemm", "Gemm"]
    assert in_the_arena(plan.steps[:-2]) == {torch.int8}  # The last two write the result, and transpose it.
    assert_near(got.float(), block(x.half().float(), *constants), 3e-3)


def in_the_arena(steps):
    return {one.dtype for step in steps for one in step.args if getattr(one, "buffer", None) == 0}


def test_a_pooling_and_a_second_branch_stay_in_8_bits(device):
    signed, unsigned, window = ROUNDINGS["signed"], ROUNDINGS["unsigned"], ([1, 1], [0, 0], [1, 1], 1)

    def block(x, *held):
        x = FAKE_QUANTIZE(F.max_pool2d(FAKE_QUANTIZE(x, *unsigned), 3, 2, 1), *unsigned)
        a, b = (FAKE_QUANTIZE(CONV(x, *some, *unsigned, *window), *signed) for some in (held[:3], held[3:]))
        return CONV(FAKE_QUANTIZE(a + b, *signed), *held[:3], *signed, *window)

    x = torch.randn(1, 16, 7, 8, device=device).half()
    constants = [one for _ in range(2) for one in weights((16, 16, 1, 1), device)]
    names, plan, got = run(device, block, x, constants)
    assert names == ["Pointwise", "Depthwise", "Gemm", "Gemm", "Gemm"]
    assert in_the_arena(plan.steps[:-2]) == {torch.int8}
    assert_near(got.float(), block(x.float(), *constants), 1e-2)


@pytest.mark.parametrize("name", ["signed", "fp8"])
def test_attention_and_a_norm_with_two_readers_round_as_they_store(device, name):
    rounding = ROUNDINGS[name]

    def block(x, *held):
        normal = F.layer_norm(x, [32])
        q = LINEAR(normal, *held, *rounding).view(2, 9, 2, 16).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).reshape(x.shape)
        return LINEAR(mixed, *held, *rounding) + normal

    x, constants = torch.randn(2, 9, 32, device=device).half(), weights((32, 32), device, rounding.format)
    _, plan, got = run(device, block, x, constants)
    assert len(plan.steps) == 4
    assert_near(got.float(), block(x.float(), *constants), 1e-2)


def test_layers_with_other_scales_share_a_kernel():
    def block(x, *held):
        for scale in (0.01, 0.02, 0.03):
            x = LINEAR(x, *held, *Rounding("int8", "static", scale, 128))
        return x

    graph = graph_of(block, torch.randn(8, 32).half(), constants=weights((32, 32), "cpu"))
    interpreter = Interpreter()
    tuning.build(fusion.fuse(graph), HOPPER, torch.device("cpu"), interpreter)
    _, first, second, _ = interpreter.launches
    assert first.args[5] is second.args[5] and callable(first.args[5].fn)  # their epilogues


def test_rounding_joins_the_kernels_before_it_for_any_shape(device):
    signed, constants = ROUNDINGS["signed"], weights((32, 32), device)

    def block(x, *held):
        normal = F.layer_norm(x, [32])
        both = [LINEAR(normal, *held, *signed).view(*x.shape[:2], 4, 8) for _ in range(2)]
        return LINEAR(F.gelu(LINEAR(normal, *held, *signed)), *held, *signed) + x, torch.cat(both, 3)

    ranges = {"n": (1, 4), "t": (1, 40)}
    names, plan, _ = check(
        device, block, [("n", "t", 32)], constants, ranges, [[2, 9], [4, 33]], HOPPER, 1e-2
    )
    assert [name for name in names if name in ("Pointwise", "Gemm")] == ["Pointwise", "Gemm", "Gemm", "Gemm"]
    assert not plan.unfused
