"""A faulty engine, converter or pass never reaches the user's result."""

import copy
import math

import pytest
import torch
from torch import nn

import porosx
from porosx import ir
from porosx.engines import Executable, make_engine
from porosx.errors import EngineError
from porosx.verify.measure import Trial, judge, relative_error
from tests.support.small import Function, assert_near, compiled, convnet, engines, image, in_torch


@pytest.fixture
def spoil(monkeypatch, device):
    """Make the device's real engine misbehave on segments that hold all of some ops."""
    engine = type(make_engine("auto", porosx.PorosOptions(), torch.device(device)))
    monkeypatch.setattr(engine, "backup", None)  # Which would take the whole segment, with no search.
    build, load, spoiled = engine.build, engine.load_with, set()

    def install(ops, results=None, at=None):
        class Spoiled(Executable):
            def __init__(self, real):
                self.real = real

            def session(self, scratch=None):
                run = self.real.session()
                return lambda inputs: [results(output) for output in run(inputs)]

        def building(self, segment):
            guilty = set(ops) <= {ir.op_name(node) for node in ir.calls(segment)}
            if guilty and at == "build":
                raise EngineError("no tactic")
            plan = build(self, segment)
            spoiled.update([plan] if guilty else [])
            return plan

        def loading(self, plan, weights, kernel_cache=None):
            if plan in spoiled and at == "load":
                raise EngineError("no kernel")
            real = load(self, plan, weights, kernel_cache)
            return Spoiled(real) if plan in spoiled else real

        monkeypatch.setattr(engine, "build", building)
        monkeypatch.setattr(engine, "load_with", loading)

    return install


FAULTS = {
    "constant": ({"results": lambda y: torch.full_like(y, 0.25)}, "does not match"),
    "ten percent too much": ({"results": lambda y: y * 1.1}, "does not match"),
    "nan": ({"results": lambda y: y * math.nan}, "not finite"),
    "build": ({"at": "build"}, "no tactic"),
    "load": ({"at": "load"}, "no kernel"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_guilty_op_stays_in_pytorch(fault, spoil, device):
    how, reason = FAULTS[fault]
    spoil(["aten::max_pool2d"], **how)
    model, x = convnet(device), image(device)
    with pytest.warns(porosx.PorosWarning, match=f"aten::max_pool2d.*{reason}") as caught:
        module = compiled(model, image(device))
    assert len([one for one in caught if one.category is porosx.PorosWarning]) == 1
    assert in_torch(module) == ["aten::max_pool2d"] and len(engines(module)) == 2
    assert reason in module.report.segments[1].reason
    assert_near(module(x), model(x))


@pytest.mark.parametrize("options", [{}, {"use_fp16": True}], ids=["fp32", "fp16"])
@pytest.mark.parametrize("example", [torch.zeros, torch.randn, lambda shape: torch.full(shape, math.nan)])
def test_an_engine_that_repeats_its_first_answer_is_rejected(example, options, spoil, device):
    first = {}
    spoil(["aten::conv2d"], lambda y: first.setdefault(y.shape, y).clone())
    model = convnet(device)[:1].eval()
    with pytest.warns(porosx.PorosWarning, match="does not match"):
        module = compiled(model, example((1, 3, 16, 16)).to(device), **options)
    assert in_torch(module) == ["aten::conv2d"]


def test_an_engine_that_is_wrong_only_at_the_end_of_a_range_is_rejected(spoil, device):
    spoil(["aten::tanh"], lambda y: y * 1.1 if y.shape == (8, 9) else y)
    examples = [(torch.randn(shape, device=device),) for shape in ((8, 2), (1, 9), (4, 4))]
    with pytest.warns(porosx.PorosWarning, match="does not match"):
        assert in_torch(compiled(Function(torch.tanh), examples, is_dynamic=True)) == ["aten::tanh"]


def test_a_fault_of_two_ops_together_splits_the_engine(spoil, device):
    spoil(["aten::relu", "aten::tanh"], lambda y: y * 1.1)
    model, x = convnet(device), image(device)
    with pytest.warns(porosx.PorosWarning, match="split"):
        module = compiled(model, x)
    assert module.report.coverage == 1 and len(engines(module)) == 2
    assert_near(module(x), model(x))


@pytest.mark.parametrize("kept", [[], ["aten::max_pool2d"]], ids=["one engine", "only together"])
def test_a_near_miss_is_built_again_more_exactly(kept, monkeypatch):
    """Each ordinary engine is 0.7% off for each convolution in it, against a bound of 1%."""
    engine = type(make_engine("auto", porosx.PorosOptions(), torch.device("cpu")))
    load = engine.load_with

    def loading(self, plan, weights, kernel_cache=None):
        return load(self, plan, [one if self.care else one * 1.007 for one in weights], kernel_cache)

    def more_exact(self, segment):
        careful = copy.copy(self)
        careful.care = "with care"
        return iter([] if self.care else [careful])

    monkeypatch.setattr(engine, "load_with", loading)
    monkeypatch.setattr(engine, "more_exact", more_exact)
    first, second = nn.Conv2d(3, 8, 3, bias=False), nn.Conv2d(8, 8, 3, bias=False)
    model, x = nn.Sequential(first, nn.MaxPool2d(2), second).eval(), image()
    for _ in ("cold", "from the cache"):
        module = compiled(model, image(), tolerance=0.01, unsupport_op_list=kept)
        assert [segment.check.detail for segment in engines(module)] == ["with care"] * (1 + len(kept))
        assert_near(module(x), model(x).detach(), 1e-5)


def test_tolerance_replaces_the_bound(spoil, device):
    spoil(["aten::tanh"], lambda y: y * 1.1)
    module = compiled(convnet(device), image(device), tolerance=0.2)
    assert module.report.coverage == 1 and module.report.error == pytest.approx(0.1, rel=0.05)


def test_a_failed_engine_is_an_error_under_require_full_compilation(spoil, device):
    spoil(["aten::tanh"], at="build")
    with pytest.raises(porosx.PorosError, match=r"aten::tanh.*no tactic"):
        compiled(convnet(device), image(device), require_full_compilation=True)


def test_a_users_pass_that_changes_the_result_is_named():
    def swap(graph):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.tanh.default:
                node.target = torch.ops.aten.sigmoid.default

    porosx.register_pass(swap)
    try:
        with pytest.raises(porosx.PorosError, match="'swap' changes the model's result"):
            compiled(convnet(), image())
    finally:
        porosx.unregister_pass(swap)


@pytest.mark.parametrize(
    "rank", [lambda x: x.topk(5), lambda x: x.argmax(1), lambda x: x.sort(1), lambda x: x.max(1)]
)
def test_ties_are_no_mismatch(rank, device):
    module = compiled(Function(lambda x: rank(x.clamp(-0.1, 0.1))), torch.randn(4, 32, device=device))
    assert module.report.coverage == 1 and len(engines(module)) == 1 and not module.report.notes


def test_a_bound_that_proves_nothing_is_inconclusive(device):
    module = compiled(Function(lambda x: x * 1e-6 + 1), torch.randn(64, device=device))
    assert module.report.check.verdict == module.report.segments[0].check.verdict == "inconclusive"


def test_generated_indices_stay_valid(device):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Embedding(3, 4), nn.Embedding(500, 4)

        def forward(self, ids):
            return self.small(ids[:, 0]) + self.large(ids[:, 1])

    model, ids = Tables().to(device).eval(), torch.tensor([[0, 499], [2, 300], [1, 77]], device=device)
    for example in (
        ids,
        torch.zeros_like(ids),
        torch.full_like(ids, 1 << 50),
        porosx.Input((3, 2), dtype=ids.dtype),
    ):
        module = compiled(model, example)
        assert module.report.coverage == 1
        assert_near(module(ids), model(ids).detach())


@pytest.mark.parametrize("offsets", [[0, 4], [0, 2, 5], [0, 1, 3, 4, 7]])
def test_generated_offsets_stay_sorted(offsets, device):
    model = nn.EmbeddingBag(9, 4, include_last_offset=offsets[-1] == 7).to(device).eval()
    (example, ids), offsets = torch.randint(9, (2, 7), device=device), torch.tensor(offsets, device=device)
    module = compiled(model, (example, offsets))
    assert module.report.coverage == 1 and not module.report.notes
    assert_near(module(ids, offsets), model(ids, offsets).detach())


@pytest.mark.gpu
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("channels", "size"), [(3, (1, 8, 16, 16)), (8, (2, 5, 6, 7))])
def test_a_3d_deconvolution_is_right_whatever_tensorrt_makes_of_it(channels, size, relu, recwarn):
    between = nn.ReLU if relu else nn.Identity
    first, last = nn.Conv3d(channels, 8, 3, padding=1), nn.Conv3d(8, 4, 3, padding=1)
    model = nn.Sequential(first, between(), nn.ConvTranspose3d(8, 8, 2, 2), between(), last).cuda().eval()
    example, x = torch.randn(2, size[0], channels, *size[1:]).cuda()
    module = porosx.compile(torch.jit.script(model), [example])
    print(module.report.notes, module.report.error)
    assert_near(module(x), model(x).detach())
    assert in_torch(module) in ([], ["aten::conv_transpose3d"])


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        ([1.1, 0.0], [1.0, 0.0], 0.1),
        ([5.0, 1.0], [math.nan, 1.0], 0.0),
        ([math.nan, 1.0], [5.0, 1.0], math.inf),
        ([-math.inf, 1.1], [-math.inf, 1.0], 0.1),
        ([1.0, 1.0], [math.inf, 1.0], math.inf),
        ([-65504.0, 1.1], [-3e38, 1.0], 0.1),
        ([1, 2, 3, 5], [1, 2, 3, 4], 0.25),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_relative_error(got, expected, error):
    assert relative_error(torch.tensor(got), torch.tensor(expected)) == pytest.approx(error, abs=1e-6)


def test_a_small_output_is_judged_apart_from_a_large_one():
    large, small = torch.full((100,), 1e6), torch.ones(2)
    assert judge([Trial([large, small * 1.1], [large, small], None)], 1e-4).verdict == "mismatch"
