"""The Triton engine in a compiled module."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import porosx
from porosx.engines import engine_class
from porosx.lowering.quantization import search
from tests.support.graphs import graph_of
from tests.support.small import Function, assert_near, compiled, convnet, image

pytest.importorskip("triton")

from porosx.engines.triton import arena, tuning
from porosx.engines.triton.kernels import tiles
from tests.engines.triton.harness import planned

OPTIONS = {"engine": "triton", "use_fp16": True}


def test_what_it_declines_has_a_reason():
    options = porosx.PorosOptions(engine="triton", use_nvidia_tf32=False)
    assert "use_nvidia_tf32 is off" in porosx.explain(convnet(), image(), options).segments[0].reason
    report = porosx.explain(Function(lambda x: x.nonzero() * 2), image(), porosx.PorosOptions(**OPTIONS))
    assert "the size of its result depends on data" in report.segments[0].reason


def test_on_a_cpu_it_is_an_error():
    with pytest.raises(porosx.PorosError, match="NVIDIA GPU"):
        compiled(convnet(), image(), **OPTIONS)


@pytest.mark.gpu
def test_a_file_and_the_cache_load_with_no_compiling(tmp_path, monkeypatch):
    model, x = convnet("cuda", 16), image("cuda", 2)
    porosx.save(compiled(model, x, **OPTIONS), tmp_path / "model.pt")
    monkeypatch.delattr(tuning, "build")
    for module in (porosx.load(tmp_path / "model.pt"), compiled(model, x, **OPTIONS)):
        assert [segment.engine for segment in module.report.segments] == ["triton"]
        for other in (image("cuda", 2) for _ in range(3)):
            assert_near(module(other), model(other))
        assert module.stats.graph_replays
    assert_near(torch.jit.load(tmp_path / "model.pt")(x), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("use_cuda_graph", [True, False])
def test_from_several_streams(use_cuda_graph):
    model, images = convnet("cuda", 16), [image("cuda", 2) for _ in range(4)]
    module = compiled(model, images[0], use_cuda_graph=use_cuda_graph, **OPTIONS)
    torch.cuda.synchronize()

    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [module(x) for _ in range(200)]
            assert all(torch.equal(one, results[0]) for one in results)
            assert_near(results[0], model(x))

    list(ThreadPoolExecutor(4).map(work, images))
    assert module.stats.engine_calls == 800


@pytest.mark.gpu
def test_2000_shapes_from_8_threads_in_flat_memory(tmp_path, monkeypatch):
    model = convnet("cuda", 16)
    sizes = porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 32, 32), max_shape=(4, 3, 64, 64))
    porosx.save(compiled(model, sizes, **OPTIONS), tmp_path / "model.pt")
    monkeypatch.delattr(tuning, "build")
    module, pixels = porosx.load(tmp_path / "model.pt"), image("cuda", 4, 64)
    assert [segment.engine for segment in module.report.segments] == ["triton"]
    shapes = random.Random(0).sample(list(itertools.product(range(1, 5), *[range(8, 65)] * 2)), 2000)
    streams = [torch.cuda.Stream() for _ in range(8)]
    with torch.no_grad():  # Each shape is a corner of the largest, and so is its result.
        whole = model(pixels)
    torch.cuda.synchronize()

    def work(stream, some):
        with torch.cuda.stream(stream), torch.inference_mode(stream is streams[0]):
            for n, h, w in some:
                got = module(pixels[:n, :, :h, :w])
                assert got.shape == (n, 16, h // 2 - 2, w // 2 - 2)
                errors.append((got - whole[:n, :, : h // 2 - 2, : w // 2 - 2])[..., :-1, :-1].abs().max())
            stream.synchronize()

    def memory_after(some):
        list(ThreadPoolExecutor(8).map(work, streams, (some[index::8] for index in range(8))))
        assert torch.stack(errors).max() < 5e-3
        errors.clear()
        return torch.cuda.memory_allocated()

    errors = []
    assert memory_after(shapes[:200]) >= memory_after(shapes[200:])
    assert (module.stats.engine_calls, module.stats.misses) == (2000, 0)
    for _ in range(4):  # A shape that recurs has a graph of its own.
        assert_near(module(pixels), whole)
    assert module.stats.graph_replays and not module.stats.capture_failures


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int8", "fp8", "int8_weights"])
def test_auto_quantises_on_it(format, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "LEAST_GAIN", 0)  # So that no timing decides.
    monkeypatch.setattr(search.Search, "_speedup", lambda *_: 1.0)
    monkeypatch.setattr(tiles, "MAX_CANDIDATES", 2)
    layers = [torch.nn.LayerNorm(64), torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)]
    model = torch.nn.Sequential(*layers).cuda().eval()
    x, *data = (torch.randn(96, 64, device="cuda") for _ in range(9))
    compiled(model, x, quantize=format, calibration=data, tolerance=0.1, use_fp16=True).save(
        tmp_path / "model.pt"
    )
    module = porosx.load(tmp_path / "model.pt")
    assert [layer.format for layer in module.report.quantization] == [format] * 2, module.report
    (part,) = module._compiled.programs[0].parts
    assert [one.itemsize for one in part.executable.plan.constants].count(1) == 2
    assert_near(module(x), model(x), 0.1)


def test_a_plan_is_data_and_reuses_its_arena(runnable, device):
    def chain(x, weight):
        for _ in range(6):
            x = F.linear(x, weight).relu()
        return x

    x, weight = torch.randn(64, 16, device=device).half(), torch.eye(16, device=device).half()
    _, plan, session = planned(graph_of(chain, x, constants=[weight]), device)
    assert (len(plan.steps), plan.arena_bytes) == (6, 2 * x.nbytes)
    assert torch.equal(session([x])[0], x.relu())


def test_buffers_that_are_alive_together_never_overlap():
    draw = random.Random(0)
    buffers = {
        n: arena.Lifetime(first := draw.randrange(50), first + draw.randrange(9), draw.randrange(5000))
        for n in range(200)
    }
    offsets, size = arena.place(buffers)
    for (a, one), (b, other) in itertools.combinations(buffers.items(), 2):
        if one.first <= other.last and other.first <= one.last:
            assert offsets[a] + one.size <= offsets[b] or offsets[b] + other.size <= offsets[a]
    assert size < sum(one.size for one in buffers.values()) / 4


class LongAttention(torch.nn.Module):
    def __init__(self, causal=False):
        super().__init__()
        self.causal, self.qkv = causal, torch.nn.Linear(128, 384)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (6, 64)).transpose(1, 2).chunk(3, 1)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("engine", "keys", "chosen"),
    [("auto", 1024, "triton"), ("auto", 640, "tensorrt"), ("tensorrt", 2048, "tensorrt")],
)
def test_long_masked_attention_is_right_and_auto_leaves_the_longest(engine, keys, chosen, causal):
    model, x = LongAttention(causal).cuda().eval(), torch.randn(2, keys, 128, device="cuda")
    call = (x,) if causal else (x, torch.rand(2, 1, 1, keys, device="cuda") > 0.3)
    module = compiled(model, call, use_fp16=True, engine=engine)
    assert [segment.engine for segment in module.report.segments] == [chosen], module.report
    assert (chosen == "triton") == any("slow on attention" in note for note in module.report.notes)
    assert_near(module(*call), model(*call).detach(), 4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "chosen"), [(31, "tensorrt"), (32, "triton")])
def test_on_hopper_auto_takes_it_for_many_tokens(batch, chosen):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    model, x = LongAttention(False).cuda().eval(), torch.randn(batch, 128, 128, device="cuda")
    module = compiled(model, x, use_fp16=True)
    assert [segment.engine for segment in module.report.segments] == [chosen], module.report
    assert_near(module(x), model(x).detach(), 4e-3)


@pytest.mark.gpu
def test_auto_takes_it_where_tensorrt_is_missing(monkeypatch):
    monkeypatch.setattr(engine_class("tensorrt"), "unavailable", lambda self: "TensorRT is not installed")
    model, x = convnet("cuda", 16), image("cuda", 2)
    module = compiled(model, x)
    assert [segment.engine for segment in module.report.segments] == ["triton"]
    assert any("TensorRT is not installed" in note for note in module.report.notes)
    assert any("0 are ATen's kernels" in note for note in module.report.notes)
    assert_near(module(x), model(x))


@pytest.mark.gpu
def test_auto_takes_it_where_tensorrt_is_wrong():
    model, x = convnet("cuda", 16), image("cuda", 2)
    porosx.register_converter(torch.ops.aten.relu)(lambda net, x: -x)
    try:
        with pytest.warns(
            porosx.PorosWarning, match="runs on triton, since its tensorrt engine does not match"
        ):
            module = compiled(model, x)
    finally:
        porosx.unregister_converter(torch.ops.aten.relu)
    assert [segment.engine for segment in module.report.segments] == ["triton"]
    assert_near(module(x), model(x))
