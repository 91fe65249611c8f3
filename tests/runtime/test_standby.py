"""Under default options a new shape runs on a second engine, until the first has prepared it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import porosx
from porosx.cuda.driver import gpu_setup
from porosx.engines.onnx.onnxruntime import OnnxRuntimeEngine
from porosx.runtime import standby
from tests.support.small import assert_near, compiled, convnet, image

RANGE = porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 16, 16), max_shape=(4, 3, 32, 32))


def standbys(module):
    return [part.standby and part.standby.engine for part in module._compiled.programs[0].parts]


def test_the_second_engine_is_built_cached_and_saved(monkeypatch, tmp_path):
    pytest.importorskip("openvino")
    monkeypatch.setattr(OnnxRuntimeEngine, "backup", "openvino")
    monkeypatch.setattr(OnnxRuntimeEngine, "recompiles", lambda self, nodes: True)
    model = convnet()
    module = compiled(model, RANGE)
    assert "openvino serves each shape that onnxruntime has not prepared" in module.report.notes
    module.save(tmp_path / "model.pt")
    for one in (module, compiled(model, RANGE), porosx.load(tmp_path / "model.pt")):
        assert standbys(one) == ["openvino"]
    for options in ({"engine": "onnxruntime"}, {"use_cuda_graph": False}):
        assert standbys(compiled(model, RANGE, **options)) == [None]


@pytest.mark.gpu
@pytest.mark.parametrize("blocked", [False, True], ids=["one graph", "a graph for each engine"])
def test_tensorrt_takes_a_shape_over_once_it_is_prepared(blocked, tmp_path):
    model = convnet("cuda")
    if blocked:
        model.register_forward_hook(lambda module, args, y: y + 0 * torch.rand_like(y))
    compiled(model, RANGE).save(tmp_path / "model.pt")
    module, x = porosx.load(tmp_path / "model.pt"), image("cuda", 3, 21)
    assert module.report.engine == "tensorrt" and standbys(module)[0] == "triton"
    for _ in range(2):
        assert_near(module(x), model(x))
        torch.cuda.synchronize()
    standby._background.submit(int).result()
    served, replays = module.stats.standby_calls, module.stats.graph_replays
    for _ in range(3):
        assert_near(module(x), model(x))
    assert module.stats.standby_calls == served >= 2 and module.stats.graph_replays >= replays + 2
    assert not module.stats.capture_failures


@pytest.mark.gpu
def test_no_call_waits_while_tensorrt_compiles():
    model = convnet("cuda")
    module, holding, finished = compiled(model, RANGE), threading.Event(), threading.Event()

    def compiling():
        with gpu_setup:
            holding.set()
            return finished.wait(30)

    held = ThreadPoolExecutor(1).submit(compiling)
    holding.wait()
    for size in [*range(8, 33)] * 3:
        x = image("cuda", 1 + size % 4, size)
        assert_near(module(x), model(x))
    finished.set()
    assert held.result() and module.stats.standby_calls >= 72
