import gc
import threading

import pytest
import torch
from torch import nn

import porosx
from porosx import ir
from porosx.engines import engine_class
from porosx.engines.inductor import InductorEngine
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.lowering import autotune
from porosx.partition import Partitioner
from porosx.process import awaited, meanwhile
from tests.engines.tensorrt.tools import engine_for, needs_tensorrt
from tests.support.graphs import graph_of
from tests.support.small import Function, assert_near, compiled, convnet, engines, image


def tune_among(monkeypatch, *names):
    monkeypatch.setattr(autotune, "engine_classes", lambda: list(map(engine_class, names)))


def test_a_segment_is_cut_only_where_one_tensor_crosses():
    def blocks(x, w):
        for _ in range(4):
            x = (x + (x @ w).relu() @ w).tanh()
        return x

    graph = graph_of(blocks, torch.randn(4, 4), constants=[torch.randn(4, 4)])
    nodes = list(ir.calls(graph))
    assert autotune.cut_points(Partitioner(graph, lambda node: None), nodes) == [5, 10, 15]


def test_the_inductor_engine_runs_any_size_in_its_range(device, tmp_path):
    model = Function(lambda x: (x.sin() * 2 + 1).t())
    module = compiled(
        model, [(torch.randn(n, 3, device=device),) for n in (2, 9, 4)], is_dynamic=True, engine="inductor"
    )
    assert [segment.engine for segment in module.report.segments] == ["inductor"]
    porosx.save(module, tmp_path / "model.pt")
    for served in (module, porosx.load(tmp_path / "model.pt")):
        for x in [torch.randn(n, 3, device=device) for n in (3, 3, 3, 8)]:
            assert_near(served(x), model(x))
        assert served.stats.engine_calls == 4


def test_the_inductor_engine_lets_go_of_the_weights(device):
    def weights():
        gc.collect()
        return [
            one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter) and 131 in one.shape
        ]

    model = (
        nn.Sequential(nn.Conv2d(3, 131, 3), nn.ReLU(), nn.Conv2d(131, 131, 3), nn.Tanh()).to(device).eval()
    )
    module = compiled(model, image(device), engine="inductor")
    del model
    assert engines(module) and weights()
    del module
    weights()  # Freeing the engine is what frees the compiled code.
    assert not weights()


def test_the_inductor_engine_goes_on_past_the_limit_of_recompilations():
    model = Function(lambda x: x.sin() * 2)
    with torch._dynamo.config.patch(recompile_limit=1):
        examples = [(torch.randn(n, 3),) for n in (1, 9, 4)]  # A size of 1 is compiled for by itself.
        module = compiled(model, examples, is_dynamic=True, engine="inductor")
    assert [segment.engine for segment in module.report.segments] == ["inductor"]
    for x in (torch.randn(n, 3) for n in (1, 2, 9)):
        assert_near(module(x), model(x))


def test_inductor_is_not_tried_where_it_would_compile_while_serving(monkeypatch):
    tune_among(monkeypatch, "inductor")
    built = []
    monkeypatch.setattr(InductorEngine, "build", lambda self, segment: built.append(segment) or b"")
    module = compiled(convnet(), [(image(size=n),) for n in (12, 32, 16)], is_dynamic=True, autotune=True)
    assert any("inductor was not tried" in note for note in module.report.notes)
    assert built and all(ir.is_static(ir.placeholders(graph)[0].meta["val"]) for graph in built)


def test_a_mixed_plan_is_kept_where_it_measures_fastest_and_is_cached(monkeypatch):
    """The clock is scripted: each engine wins one part, and the mixed plan wins as a whole."""
    clock = iter([[3, 3], [1, 2], [2, 1], [3, 2]])
    tune_among(monkeypatch, "onnxruntime", "openvino")
    monkeypatch.setattr(autotune, "measure", lambda work, *_: [[run() for run in work], next(clock)][1])
    pytest.importorskip("openvino")
    model, x = convnet(), image()
    for _ in range(2):
        module = compiled(model, x, autotune=True)
        assert [segment.engine for segment in module.report.segments] == ["onnxruntime", "openvino"]
        assert "kept onnxruntime + openvino" in module.report.notes[-1]
        assert_near(module(x), model(x))


def test_a_mixed_plan_is_not_built_if_its_parts_add_up_to_more_than_the_whole(monkeypatch):
    pytest.importorskip("openvino")
    clock = iter([[3, 3], [2, 3], [3, 2]])
    tune_among(monkeypatch, "onnxruntime", "openvino")
    monkeypatch.setattr(autotune, "measure", lambda *_: next(clock))
    report = compiled(convnet(), image(), autotune=True).report
    assert report.notes[-1].endswith("kept onnxruntime") and next(clock, None) is None


@pytest.mark.gpu
@needs_tensorrt
def test_timing_the_parts_holds_one_of_tensorrts_contexts_at_a_time(monkeypatch):
    """The process never gets back the memory of the most that it has held."""
    tune_among(monkeypatch, "tensorrt", "triton")
    made, held, load = [], [], TensorRTEngine.load
    monkeypatch.setattr(TensorRTEngine, "load", lambda *args: made.append(load(*args)) or made[-1])

    def measure(work, *_):
        held.append(sum(len(one.spare) for one in made))
        return [1] * len(work)

    monkeypatch.setattr(autotune, "measure", measure)
    layers = (one for _ in range(8) for one in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()))
    model, x = nn.Sequential(*layers).cuda().eval(), torch.randn(2, 32, 16, 16, device="cuda")
    module = compiled(model, x, autotune=True, use_fp16=True)
    assert len(held) > 2 and not any(held)  # The one that is being timed has its context in a session.
    assert_near(module(x), model(x))


def test_a_rival_that_is_built_while_the_first_engine_waits_is_built_once(monkeypatch):
    pytest.importorskip("openvino")
    tune_among(monkeypatch, "onnxruntime", "openvino")
    monkeypatch.setattr(autotune, "measure", lambda work, *_: [2, 1])
    events = []

    def watch(cls, real):
        def build(self, segment):
            events.append(f"{cls.name} begins")
            awaited(lambda: None)
            events.append(f"{cls.name} ends")
            return real(self, segment)

        monkeypatch.setattr(cls, "build", build)
        monkeypatch.setattr(cls, "builds_aside", True)

    for cls in map(engine_class, ("onnxruntime", "openvino")):
        watch(cls, cls.build)
    model, x = convnet(), image()
    module = compiled(model, x, autotune=True)
    assert events == ["onnxruntime begins", "openvino begins", "openvino ends", "onnxruntime ends"]
    assert [segment.engine for segment in module.report.segments] == ["openvino"]
    assert_near(module(x), model(x))


@needs_tensorrt
def test_tensorrt_rtx_does_other_work_once_while_it_builds():
    engine, done = engine_for(), []
    graph = graph_of(torch.relu, torch.randn(4))
    with meanwhile(lambda: done.append(threading.current_thread()), only_then=True):
        assert engine.build(graph) and engine.build(graph)
    assert done == [threading.current_thread()] * library.is_rtx()


@pytest.mark.gpu
def test_autotune_times_both_engines_and_stays_right():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), Function(torch.special.i0)]
    model, x = nn.Sequential(*layers).cuda().eval(), image("cuda", 8, 64)
    module = compiled(model, x, autotune=True)
    print(module.report)
    assert any("tensorrt" in note and "inductor" in note and "kept" in note for note in module.report.notes)
    assert engines(module) and not module.stats.capture_failures
    assert_near(module(x), model(x).detach())


@pytest.mark.parametrize("option", ["autotune", "static_optimum"])
def test_the_optimum_of_a_range_gets_a_static_engine_too(option, monkeypatch, tmp_path):
    tune_among(monkeypatch)
    model = convnet()
    module = compiled(model, [(image(batch=n),) for n in (1, 4, 2)], is_dynamic=True, **{option: True})
    porosx.save(module, tmp_path / "model.pt")
    for served in (module, porosx.load(tmp_path / "model.pt")):
        assert [bool(program.signature.symbols) for program in served._compiled.programs] == [False, True]
        for batch, program in ((2, 0), (3, 1)):
            x = image(batch=batch)
            assert served._forward._guard.match((x,), {})[0] == program
            assert_near(served(x), model(x))
        assert (served.stats.engine_calls, served.stats.misses) == (2, 0)


@pytest.mark.gpu
def test_autotune_tries_the_triton_engine_in_float16():
    model, x = convnet("cuda", 32), image("cuda", 8, 64)
    module = compiled(model, x, autotune=True, use_fp16=True)
    print(module.report)
    assert any("tensorrt" in note and "triton" in note and "kept" in note for note in module.report.notes)
    assert any("inductor was not tried" in note for note in module.report.notes)
    assert module.report.coverage == 1 and not module.stats.capture_failures
    assert_near(module(x), model(x))
