"""A refitted plan is, byte for byte, the plan of a fresh build that made the same choices."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from porosx import PorosOptions
from porosx.cuda import kernels
from porosx.errors import EngineError
from tests.engines.triton.programs import PROGRAMS
from tests.support.graphs import graph_of

pytest.importorskip("triton")

from triton.runtime.interpreter import InterpretedFunction

from porosx.engines.triton import compiler, fusion, refit, tuning
from porosx.engines.triton.engine import TritonEngine
from porosx.engines.triton.plan import Kernel, Plan, Target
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


def segment(function, inputs, constants, ranges=None):
    return graph_of(function, *map(half, inputs), constants=list(map(half, constants)), ranges=ranges)


def fused(*program):
    return fusion.fuse(segment(*program))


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


@pytest.fixture
def engine(monkeypatch):
    """Its host code, on the CPU."""
    monkeypatch.setattr(Target, "of", lambda device: HOPPER)
    for module, name in ((torch.cuda, "device"), (torch.cuda, "current_stream"), (kernels, "load")):
        monkeypatch.setattr(module, name, mock.MagicMock())
    return TritonEngine(PorosOptions(), CPU)


def whole(loaded):
    plan, executable = loaded
    assert not Plan.parse(plan, CPU)[0].constants
    return executable.whole_plan(plan)


@pytest.mark.parametrize("name", [*PROGRAMS, "dynamic"])
def test_the_tape_gives_the_plan_of_a_fresh_build_with_no_fusion(name, engine, monkeypatch):
    dynamic = (block, [(4, 9, 16)], [(32, 16), (32,), (8, 32)], {0: {1: (6, 12)}})
    first, second, third = (segment(*PROGRAMS[name][:3] if name in PROGRAMS else dynamic) for _ in range(3))
    plan, expected = engine.build(first), [engine.build(one) for one in (second, third)]
    second.meta.clear()
    monkeypatch.delattr(fusion, "fuse")
    refitted = engine.refit(plan, first, second)
    assert [whole(refitted), whole(engine.refit(refitted[0], second, third))] == expected


@pytest.mark.parametrize("change", ["mask", "bias", "no tape"])
def test_where_the_tape_does_not_apply_the_plan_is_made_again_and_taped(change, engine, monkeypatch):
    def masked(width, bias):
        apart = (torch.arange(512)[:, None] - torch.arange(512)).abs()
        mask = torch.zeros(1, 1, 512, 512).masked_fill(apart > width, -torch.inf).half()
        constants = [mask, (16, 16), torch.full([16], bias).half()]
        return segment(
            lambda x, m, w, b: F.linear(F.scaled_dot_product_attention(x, x, x, m), w, b),
            [(1, 2, 512, 16)],
            constants,
        )

    other = (130 if change == "mask" else 8, float(change == "bias"))
    old, new, next_one = masked(8, 0.0), masked(*other), masked(*other)
    plan = engine.build(old)
    if change == "no tape":
        old.meta.clear()
    refitted = engine.refit(plan, old, new)
    assert whole(refitted) == engine.build(new)
    expected = engine.build(next_one)
    monkeypatch.delattr(fusion, "fuse")
    assert whole(engine.refit(refitted[0], new, next_one)) == expected
