"""Threads, streams, and the caller's own CUDA graph."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import porosx
from porosx.runtime.replay import MAX_GRAPHS
from tests.support.small import assert_near, compiled, convnet, image

RANGE = porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 16, 16), max_shape=(4, 3, 32, 32))
POOL = ["aten::max_pool2d"]


def test_threads_on_the_cpu():
    model = convnet()
    module = compiled(model, RANGE, unsupport_op_list=POOL)
    images = [image(batch=1 + n % 4, size=8 + n % 5) for n in range(64)]
    for got, x in zip(ThreadPoolExecutor(8).map(module, images), images, strict=True):
        assert_near(got, model(x))
    assert (module.stats.engine_calls, module.stats.misses) == (128, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_eight_threads_of_5000_calls(own_stream):
    model = convnet("cuda")
    module = compiled(model, RANGE, unsupport_op_list=POOL)
    images = [image("cuda", 1 + n % 4, 8 + 8 * (n % 3)) for n in range(48)]
    answers = [model(x) for x in images]
    limits = [1e-2 * float(answer.abs().max()) for answer in answers]
    torch.cuda.synchronize()

    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for call in range(5000):
                n = (thread * 7 + call * 5) % len(images)
                wrong += ~(torch.dist(module(images[n]), answers[n], torch.inf) <= limits[n])
                if call % 100 == 0:
                    torch.randn(1, device="cuda")  # Must work while another thread captures.
            return int(wrong)

    assert list(ThreadPoolExecutor(8).map(work, range(8))) == [0] * 8
    assert (module.stats.engine_calls, module.stats.misses) == (80_000, 0)
    assert module.stats.graph_replays and not module.stats.capture_failures


@pytest.mark.gpu
def test_a_busy_stream_does_not_hold_up_another():
    module = compiled(convnet("cuda"), image("cuda"))
    x, (busy, free) = image("cuda"), (torch.cuda.Stream(), torch.cuda.Stream())
    for stream in (busy, free):
        with torch.cuda.stream(stream):
            module.warmup(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(4_000_000_000)
        module(x)
    with torch.cuda.stream(free):
        module(x)
    free.synchronize()
    assert not busy.query()


@pytest.mark.gpu
@pytest.mark.parametrize("inputs", [porosx.Input((1, 3, 16, 16)), RANGE], ids=["static", "dynamic"])
@pytest.mark.parametrize("warm", [True, False])
def test_inside_the_callers_own_capture(inputs, warm):
    model = convnet("cuda")
    module = compiled(model, inputs, unsupport_op_list=POOL)
    x, graph = image("cuda"), torch.cuda.CUDAGraph()
    if warm:
        module.warmup(x)
    with torch.cuda.graph(graph):
        y = module(x)
    for _ in range(3):
        x.copy_(image("cuda"))
        module(image("cuda"))
        graph.replay()
        assert_near(y, model(x))


@pytest.mark.parametrize("use_cuda_graph", [True, False])
def test_under_inference_mode_and_autocast(device, use_cuda_graph):
    model = convnet(device)
    with torch.inference_mode(), torch.autocast(device):
        module = compiled(model, RANGE, unsupport_op_list=["aten::conv2d"], use_cuda_graph=use_cuda_graph)
    for size, context in ((10, torch.inference_mode), (12, lambda: torch.autocast(device))):
        x = image(device, size=size)
        with context():
            inside = [module(x) for _ in range(3)]
        for got in [*inside, module(x.clone().requires_grad_())]:
            assert_near(got, model(x))
            assert not got.requires_grad


@pytest.mark.gpu
def test_a_shape_is_captured_once_it_recurs_and_graphs_are_bounded():
    model = convnet("cuda")
    module = compiled(model, RANGE, engine="tensorrt")
    captures = module.stats.graph_captures
    module(image("cuda", 3))
    assert module.stats.graph_captures == captures
    module(image("cuda", 3))
    assert module.stats.graph_captures == captures + 1
    shapes = [image("cuda", size=size) for size in range(17, 17 + MAX_GRAPHS + 2)]
    for x in shapes * 40:
        assert_near(module(x), model(x))
    settled = module.stats.graph_captures
    assert settled == captures + MAX_GRAPHS + 1  # The first two went idle, and made room.
    for x in shapes * 20:
        assert_near(module(x), model(x))
    assert module.stats.graph_captures == settled
    (slot,) = module._forward._slots._slots
    assert [len(run.__self__._recordings) for run in slot.runs.values()] == [MAX_GRAPHS]


@pytest.mark.gpu
def test_an_op_that_cannot_be_captured_leaves_a_graph_for_each_engine():
    class Noisy(nn.Module):
        def forward(self, x):
            return (x + torch.rand_like(x.tanh())).exp() + x.tanh()

    module = compiled(Noisy().eval(), image("cuda"))
    x = image("cuda")
    assert not torch.equal(module(x), module(x))
    assert "random" in module.report.cuda_graph
    assert (module.stats.graph_captures, module.stats.graph_replays) == (2, 4)


@pytest.mark.gpu
def test_weights_reach_the_gpu_at_the_first_miss():
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU()).cuda().eval()
    x = torch.randn(1, 2048, device="cuda")
    model(x), gc.collect()
    before = torch.cuda.memory_allocated()
    module = compiled(model, x)
    gc.collect()
    waiting = torch.cuda.memory_allocated()
    assert waiting - before < model[0].weight.nbytes / 2
    with pytest.warns(porosx.PorosWarning, match="differs"):
        assert_near(module(x[0]), model(x[0]).detach())
    assert torch.cuda.memory_allocated() - waiting >= model[0].weight.nbytes


@pytest.mark.gpu
def test_usable_after_running_out_of_memory():
    model = nn.Sequential(nn.Upsample(scale_factor=16), nn.ReLU()).eval()
    x = image("cuda", 8, 128)
    module = compiled(model, x)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            module(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_near(module(x), model(x))


def test_usable_after_ctrl_c_in_a_build(device, monkeypatch):
    model, x = convnet(device), image(device)
    engine = type(porosx.engines.make_engine("auto", porosx.PorosOptions(), torch.device(device)))
    build = engine.build

    def interrupted(self, segment):
        build(self, segment)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "build", interrupted)
        compiled(model, x)
    assert torch.is_grad_enabled()
    module = compiled(model, x)
    assert module.report.coverage == 1
    assert_near(module(x), model(x))


@pytest.mark.gpu
def test_a_cpu_model_compiled_for_the_gpu_takes_either():
    model, x = convnet(), image()
    module = compiled(model, x, device="gpu")
    assert [segment.engine for segment in module.report.segments] == ["tensorrt"]
    assert_near(module(x), model(x))
    assert_near(module(x.cuda()), model(x).cuda())
    assert module.stats.misses == 0


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_gpu_that_is_not_the_current_one():
    model, x = convnet("cuda:1"), image("cuda:1")
    module = compiled(model, x)
    assert_near(module(x), model(x))
    assert module.report.coverage == 1 and torch.cuda.current_device() == 0
