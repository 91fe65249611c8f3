"""The Triton engine in a compiled module."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import porosx
from tests.support.small import assert_near, compiled, convnet, image

pytest.importorskip("triton")

from porosx.engines.triton import tuning

OPTIONS = {"engine": "triton", "use_fp16": True}


@pytest.mark.parametrize(
    ("options", "inputs", "reason"),
    [
        ({"engine": "triton"}, image(), "set use_fp16"),
        (
            OPTIONS,
            porosx.Input(min_shape=(1, 3, 8, 8), opt_shape=(2, 3, 8, 8), max_shape=(4, 3, 8, 8)),
            "fixed",
        ),
    ],
)
def test_what_it_declines_has_a_reason(options, inputs, reason):
    report = porosx.explain(convnet(), inputs, porosx.PorosOptions(**options))
    assert reason in report.segments[0].reason


def test_on_a_cpu_it_is_an_error():
    with pytest.raises(porosx.PorosError, match="NVIDIA GPU"):
        compiled(convnet(), image(), **OPTIONS)


@pytest.mark.gpu
def test_tile_sizes_survive_the_file_and_the_cache(tmp_path, monkeypatch):
    model, x = convnet("cuda", 16), image("cuda", 2)
    porosx.save(compiled(model, x, **OPTIONS), tmp_path / "model.pt")
    monkeypatch.setattr(tuning, "_measured", {})
    for module in (porosx.load(tmp_path / "model.pt"), compiled(model, x, **OPTIONS)):
        assert [segment.engine for segment in module.report.segments] == ["triton"]
        for other in (image("cuda", 2) for _ in range(3)):
            assert_near(module(other), model(other))
        assert module.stats.graph_replays and not tuning._measured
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
