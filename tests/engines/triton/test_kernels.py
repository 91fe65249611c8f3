"""The fused kernels against float32 PyTorch: on a GPU, and else in Triton's interpreter."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import porosx
from porosx import ir
from tests.engines.triton.programs import POINTWISE, PROGRAMS
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")


from porosx.engines.triton.kernels import attention, gemm, tiles
from porosx.engines.triton.recorder import Recorder
from tests.engines.triton.harness import AMPERE, HOPPER, planned

pytestmark = pytest.mark.usefixtures("runnable")
H100 = HOPPER._replace(sm_count=132)


def check(device, function, inputs, constants, fused_ops, dtype=torch.float16, target=AMPERE):
    """A shape stands for a random tensor. `fused_ops` is all that may be left of the graph."""

    def made(given, scale):
        if not isinstance(given, torch.Tensor):
            given = torch.randn(given) * scale(torch.Size(given)[1:].numel())
            return given.to(device, dtype)
        return given.to(device)

    inputs = [made(one, lambda terms: 1) for one in inputs]
    constants = [made(one, lambda terms: 2 * terms**-0.5) for one in constants]
    graph = graph_of(function, *inputs, constants=constants)
    left, plan, session = planned(graph, device, target)
    assert " ".join(left) == fused_ops
    (got,) = session(inputs)
    (fake,) = ir.value(ir.outputs(graph))
    exact = function(*(t.float() if t.is_floating_point() else t for t in (*inputs, *constants)))
    assert got.dtype == fake.dtype and got.is_contiguous()
    assert_near(
        got.float(), exact.float(), 1.5 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps
    )
    return plan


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


@pytest.mark.parametrize("tile", [*tiles._TILES, (128, 64, 64, 1, 4, 1, tiles.TMA_EARLY)], ids=str)
def test_every_tile_of_a_gemm(device, tile, monkeypatch):
    if tile[-1] != tiles.POINTERS:
        needs_tma(device)
    monkeypatch.setattr(tiles, "for_gemm", lambda *problem: [tile])
    check(device, F.linear, [(300, 328)], [(264, 328), (264,)], "Gemm", target=HOPPER)
    if tile[-1] == tiles.TMA_EARLY:
        check(
            device,
            lambda x, y, w: F.linear(x, w) + y,
            [(150, 72), (150, 88)],
            [(88, 72)],
            "Gemm",
            target=HOPPER,
        )
    if tile[-1] == tiles.POINTERS:
        check(device, *PROGRAMS["residual"])
        check(device, *PROGRAMS["wide groups"])


@pytest.mark.parametrize("tile", [tiles._SPLIT_TILES[1], tiles._SPLIT_CONVOLUTION], ids=str)
def test_split_k_across_programs(device, tile, monkeypatch):
    if tile[-1] != tiles.POINTERS:
        needs_tma(device)
    monkeypatch.setattr(gemm, "_LIBRARY_FROM", 0)
    monkeypatch.setattr(Recorder, "_fastest", lambda self, problem, offered, run: offered[0])
    monkeypatch.setattr(tiles, "with_split_k", lambda *problem: [tiles.SplitK(tile, 3)])
    for name in [
        "residual",
        "pixel shuffle",
        *(["gated MLP"] if tile[-1] == tiles.POINTERS else ["doubled"]),
    ]:
        plan = check(device, *PROGRAMS[name], target=HOPPER)
        assert any(list(getattr(one, "shape", ()))[1:2] == [3] for step in plan.steps for one in step.args)


def preactivated(rows, scale, shift, weight):
    """Its image is the first channels of a wider one, as in a dense block."""
    image = rows.permute(0, 3, 1, 2)[:, :40]
    return F.conv2d(F.relu(image * scale + shift), weight).permute(0, 2, 3, 1)


PROLOGUES = {
    "affine": (preactivated, [(2, 5, 9, 48)], [(40, 1, 1), (40, 1, 1), (24, 40, 1, 1)]),
    "infinite at zero": (lambda x, w: F.linear(x.abs().log(), w), [(70, 21)], [(9, 21)]),
    "two tensors": (
        lambda s, x, y, w, b: F.linear(s * F.silu(x) * y, w, b) + s,
        [(3, 50, 1), (3, 50, 136), (3, 50, 136)],
        [(72, 136), (72,)],
    ),
}


@pytest.mark.parametrize("name", PROLOGUES)
@pytest.mark.parametrize("place", [0, -1, -2])
def test_a_pointwise_chain_is_a_prologue_where_that_wins(device, name, place, monkeypatch):
    def fastest(self, problem, offered, run):
        return offered[place if isinstance(offered[-1], tiles.WithPrologue) else 0]

    monkeypatch.setattr(Recorder, "_fastest", fastest)
    plan = check(
        device, *PROLOGUES[name], "LayoutTransform Gemm LayoutTransform" if name == "affine" else "Gemm"
    )
    assert len(plan.steps) == (1 if place else 2)


def test_a_gather_reads_its_table_once_for_four_parts_of_a_batch(device, monkeypatch):
    offers = []
    monkeypatch.setattr(
        Recorder, "_fastest", lambda self, _, offered, run: offers.append(offered) or offered[-1]
    )
    check(
        device,
        lambda x, y: F.pad(x, [1, 0, 2, 1]).flip(3) + y,
        [(8, 3, 10, 20), (8, 3, 13, 21)],
        [],
        "LayoutTransform",
    )
    assert [(512, 1), (512, 4)] in offers


def test_split_k_is_offered_only_to_a_deep_layer_of_few_tiles():
    def offered(*size):
        found = tiles.for_gemm(1, *size, H100, 2, False)
        return [one for one in tiles.with_split_k(found, *size, H100, 2, True) if one not in found]

    assert offered(512, 1280, 11520)[-1] == tiles.SplitK(tiles._SPLIT_CONVOLUTION, 3)
    assert not offered(512, 1280, 256) and not offered(65536, 256, 4608)


def test_nan_is_not_lost(device):
    x = torch.randn(1, 8, 4, 4, device=device).half()
    x[0, 3, 1, 1] = torch.nan
    graph = graph_of(lambda x: F.relu6(F.max_pool2d(x, 2)), x)
    (got,) = planned(graph, device)[2]([x])
    torch.testing.assert_close(got, F.relu6(F.max_pool2d(x, 2)), equal_nan=True)


def needs_tma(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("TMA needs Hopper")


@pytest.mark.parametrize("tile", tiles._CONVOLUTION_TILES, ids=str)
def test_every_tile_of_a_tma_convolution(device, tile, monkeypatch):
    needs_tma(device)
    monkeypatch.setattr(tiles, "with_tma_convolutions", lambda *problem: [tile])
    names = ["residual", "dense block", "pixel shuffle", "doubled", "dilated 3-D", "long 1-D"]
    for name in names[tiles._CONVOLUTION_TILES.index(tile) % 3 :: 3]:
        plan = check(device, *PROGRAMS[name], target=HOPPER)
        assert any(getattr(one, "mapped", False) for step in plan.steps for one in step.args)


@pytest.mark.parametrize(
    "name", ["linear", "residual", "pixel shuffle", "gated MLP", "dilated 3-D", "long 1-D"]
)
def test_a_library_takes_a_layer_that_it_wins(device, name, monkeypatch):
    monkeypatch.setattr(gemm, "_LIBRARY_FROM", 0)
    monkeypatch.setattr(tiles, "for_gemm", lambda *problem: [])
    assert " 0 are library" not in check(device, *PROGRAMS[name]).summary


@pytest.mark.gpu
@pytest.mark.parametrize("library", [attention._CUDNN, attention._FLASH])
@pytest.mark.parametrize("device", ["cuda"])
def test_a_library_takes_attention_that_it_wins(device, library, monkeypatch):
    choose = Recorder.choose
    monkeypatch.setattr(attention, "_LIBRARY_FROM", 0)

    def forced(self, problem, offered, run):
        names = offered() if callable(offered) else offered
        return choose(self, problem, [library] if library in names else names, run)

    monkeypatch.setattr(Recorder, "choose", forced)
    for name in ("self-attention", "causal attention", "shared keys"):
        assert " 1 are library" in check(device, *PROGRAMS[name]).summary


@pytest.mark.parametrize(
    ("name", "steps"),
    [("dense block", 6), ("cross stage", 4), ("skip connection", 5), ("rope", 1), ("sequence first", 3)],
)
def test_concatenations_and_views_copy_nothing(device, name, steps):
    """Besides a step for each layer, an image is transposed at most as it comes in and as it goes out."""
    assert len(check(device, *PROGRAMS[name]).steps) == steps


@pytest.mark.parametrize("name", ["linear", "residual", "depthwise", "group norm", "gated MLP"])
def test_float32(device, name):
    check(device, *PROGRAMS[name], dtype=torch.float32)


MISALIGNED = {
    "attention": lambda x, w: F.scaled_dot_product_attention(*[x[..., 1:17]] * 3),
    "linear": lambda x, w: F.linear(x[..., 3:35], w.flatten(1)[:, :32]),
    "norm": lambda x, w: F.layer_norm(x.flatten()[1:65], [64]),
    "convolution": lambda x, w: F.conv2d(F.conv2d(x, w.repeat(3, 2, 1, 1))[:, 3:19], w, padding=1),
    "pool": lambda x, w: F.max_pool2d(F.conv2d(x, w.repeat(3, 2, 1, 1))[:, 3:19], 2),
    "pointwise": lambda x, w: x[..., 1:33] * x[..., 4:36],
    "roll": lambda x, w: x[..., 1:33].relu().roll(8, 3) + x.flatten()[1 : 1 + 32 * 8 * 32].view(32, 8, 32),
}


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_view_whose_offsets_pass_32_bits(device):
    def columns(x):
        return (x[:, :64] * 2 + 1).tanh()

    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs room for two copies of an input of 4 GiB")
    x = torch.zeros(33, 2**26, device=device, dtype=torch.float16)
    x[:, :64].normal_()
    *_, session = planned(graph_of(columns, x), device)
    assert_near(session([x])[0].float(), columns(x).float(), 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_misaligned_slices_in_one_model(device):
    class Slices(torch.nn.Module):
        def forward(self, x):
            return [f(x, weight) for f in MISALIGNED.values()] + [F.layer_norm(x.flatten()[:64], [64])]

    weight, x = (
        torch.randn(8, 16, 3, 3, device=device).half() / 12,
        torch.randn(1, 32, 8, 40, device=device).half(),
    )
    with sdpa_kernel(SDPBackend.MATH):  # Eager's own fused kernels may not bear these views.
        compiled = porosx.compile(Slices().eval(), x, porosx.PorosOptions(engine="triton", verify=False))
        results = Slices()(x)
    for got, expected in zip(compiled(x), results, strict=True):
        assert_near(got.float(), expected.float(), 4e-3)
    assert compiled.report.coverage == 1 and compiled.stats.engine_calls == 1


def test_a_bad_index_gives_nan(device):
    ids, table = torch.tensor([2, -1, 5, 2**32 + 1], device=device), torch.randn(5, 8, device=device)
    names, _, session = planned(graph_of(F.embedding, ids, constants=[table]), device)
    (got,) = session([ids])
    assert names == ["Embedding"] and torch.equal(got[0], table[2]) and got[1:].isnan().all()


@pytest.mark.parametrize(
    ("filters", "taps", "padding", "fold"), [(24, 3, 1, 2), (3, 3, 1, 8), (8, 5, 0, 4), (16, 7, 3, 4)]
)
def test_a_narrow_convolution_folds_its_rows(device, filters, taps, padding, fold, monkeypatch):
    needs_tma(device)
    offered = tiles.with_tma_convolutions
    monkeypatch.setattr(
        tiles, "with_tma_convolutions", lambda others, rows, *rest: offered([], 2**20, *rest)[:1]
    )
    out = (2, filters, 17 + 2 * padding - taps, 22 + 2 * padding - taps)
    shapes = [(2, 24, 16, 21), out], [(filters, 24, taps, taps), (filters,)]
    plan = check(
        device,
        lambda x, r, *weights: F.conv2d(x, *weights, padding=padding) + r,
        *shapes,
        "Gemm",
        target=HOPPER,
    )
    assert (fold * filters,) in [constant.shape for constant in plan.constants]


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("device", ["cuda"])
def test_heads_too_wide_for_the_kernel(device, stored, monkeypatch):
    choose = Recorder.choose
    monkeypatch.setattr(
        Recorder,
        "choose",
        lambda self, problem, names, run: choose(self, problem, [stored] if stored in names else names, run),
    )
    check(
        device, F.scaled_dot_product_attention, [(2, 2, 40, 512), *[(2, 2, 72, 512)] * 2], [], "WideAttention"
    )
