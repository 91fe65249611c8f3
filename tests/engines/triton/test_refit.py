"""A refitted plan is, byte for byte, the plan of a fresh build that made the same choices."""

import pytest
import torch
import torch.nn.functional as F

from porosx.errors import EngineError
from tests.engines.triton.programs import PROGRAMS
from tests.support.graphs import graph_of

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from porosx.engines.triton import compiler, fusion, refit, tuning
from porosx.engines.triton.plan import Kernel, Plan
from tests.engines.triton.harness import HOPPER

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The names of the kernels that have been compiled. The tuner prefers each layer's last candidate."""
    names = []

    def compile(self, launch):
        names.append(launch.kernel.fn.__name__)
        return Kernel(names[-1], b"cubin", 0, 0, 0, [], compiler.digest_of(launch))

    def rank(recorder, *_):
        return {problem: list(candidates)[::-1] for problem, candidates in recorder.untuned.items()}

    monkeypatch.setattr(InterpretedFunction, "cache_key", property(lambda f: f.fn.__name__), raising=False)
    monkeypatch.setattr(compiler.KernelCompiler, "_compile", compile)
    monkeypatch.setattr(tuning, "_rank", rank)
    monkeypatch.setattr(tuning, "_rankings", {})
    return names


def half(shape):
    return shape if isinstance(shape, torch.Tensor) else torch.randn(shape).half()


def fused(function, inputs, constants, ranges=None):
    graph = graph_of(function, *map(half, inputs), constants=list(map(half, constants)), ranges=ranges)
    return fusion.fuse(graph)


def saved(graph):
    return Plan.parse(tuning.build(graph, HOPPER, CPU).to_bytes(), CPU)[0]


def block(x, weight, bias, last):
    return F.linear(F.layer_norm(F.gelu(F.linear(x, weight, bias)), [32], bias), last)


@pytest.mark.parametrize(
    "program",
    [
        PROGRAMS["squeeze-excite"][:3],
        PROGRAMS["depthwise"][:3],
        (block, [(4, 9, 16)], [(32, 16), (32,), (8, 32)], {0: {1: (6, 12)}}),
    ],
)
def test_new_constants_need_no_tuning_and_no_compiling(program, compiled):
    old = saved(fused(*program))
    torch.manual_seed(1)
    expected = tuning.build(fused(*program), HOPPER, CPU)
    compiled.clear()
    tuning._rankings.clear()
    torch.manual_seed(1)
    assert refit.refit(fused(*program), old, CPU).to_bytes() == expected.to_bytes()
    assert any(old.choices.values()) and not compiled


def test_the_blocks_that_a_mask_skips_follow_the_mask():
    def masked(width):
        apart = (torch.arange(512)[:, None] - torch.arange(512)).abs()
        mask = torch.zeros(1, 1, 512, 512).masked_fill(apart > width, -torch.inf).half()
        return fused(F.scaled_dot_product_attention, [(1, 2, 512, 16)] * 3, [mask])

    old = saved(masked(8))
    assert refit.refit(masked(130), old, CPU).to_bytes() == tuning.build(masked(130), HOPPER, CPU).to_bytes()
    with pytest.raises(EngineError, match="has changed"):
        refit.refit(masked(512), old, CPU)


def test_only_a_kernel_whose_code_has_changed_is_compiled(compiled, monkeypatch):
    def scaled(by):
        return fused(lambda x, a, b: F.linear(F.linear(x, a).relu(), b) * by, [(64, 32)], [(32, 32)] * 2)

    old = saved(scaled(2.0))
    with pytest.raises(EngineError, match=r"the code of the kernel .* has changed"):
        refit.refit(scaled(3.0), old, CPU)
    compiled.clear()
    monkeypatch.setattr(tuning, "_rankings", {})
    monkeypatch.delattr(tuning, "_rank")
    assert tuning.build(scaled(3.0), HOPPER, CPU, old=old).choices == old.choices
    assert len(compiled) == 1 < len(old.kernels)


def test_a_plan_from_before_digests_is_refused():
    program = PROGRAMS["squeeze-excite"][:3]
    old = saved(fused(*program))
    old.kernels = [Kernel(*kernel[:6]) for kernel in old.kernels]
    with pytest.raises(EngineError, match="does not say"):
        refit.refit(fused(*program), old, CPU)
