"""Independent ops run side by side in a CUDA graph."""

import ctypes
import functools
import random

import pytest
import torch
from torch import nn

import porosx
from porosx import ir
from porosx.cuda import branches, driver
from tests.support.graphs import graph_of
from tests.support.small import Function, assert_near, compiled, image


def streams_of(function, **options):
    found = branches.forks(graph_of(function, torch.randn(4, 4)), **options)
    return [
        {ir.op_name(node).removeprefix("aten::"): stream_id for node, stream_id in fork.items()}
        for fork in found
    ]


def test_each_branch_keeps_to_a_stream_between_two_barriers():
    def twice(x):
        x = x.relu()
        x = x.sin().cos() + x.exp()
        return x.tanh() * x.abs()

    assert streams_of(twice) == [{"sin": 0, "cos": 0, "exp": 1}, {"tanh": 0, "abs": 1}]


def test_towers_and_heads_are_forked():
    assert streams_of(lambda x: x.sin().cos() + x.exp()) == [{"sin": 0, "cos": 0, "exp": 1}]
    assert streams_of(lambda x: ((y := x.relu()).sin(), y.exp())) == [{"sin": 0, "exp": 1}]


def test_a_chain_and_views_are_not_forked():
    assert streams_of(lambda x: x + x.sin().cos()) == []
    assert streams_of(lambda x: x[0] * x[1] + x.t()) == []


def test_nothing_overlaps_a_write():
    def writing(x):
        before = x.sin()
        x.add_(1)
        return before + x.cos()

    assert streams_of(writing) == []


def test_pinned_ops_share_the_first_stream():
    def pinned(node):
        return ir.op_name(node) in ("aten::sin", "aten::cos")

    (fork,) = streams_of(lambda x: torch.cat([x.exp(), x.sin(), x.cos()]), pinned=pinned)
    assert fork == {"exp": 1, "sin": 0, "cos": 0}


def tangle(x, seed):
    """Slow and quick ops, views, and values that die early, so that a missing wait or a reuse shows."""
    draw, values = random.Random(seed), [x.sin()]
    for _ in range(40):
        a, b = draw.choice(values[-6:]), draw.choice(values)
        ops = (
            lambda a, b: a.t(),
            lambda a, b: (a @ b / 512).tanh(),
            lambda a, b: (a - b).cos(),
            torch.maximum,
        )
        values.append(draw.choice(ops)(a, b))
    return torch.stack(values[-8:])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_a_forked_graph_gives_the_bits_of_a_serial_one(seed, monkeypatch):
    monkeypatch.setattr(branches, "_MAX_HELD", (12 if seed % 2 else 1000) << 20)
    function, x = functools.partial(tangle, seed=seed), torch.randn(512, 512, device="cuda")
    graph, pool = graph_of(lambda x: function(x), x), driver.MemoryPool(x.device.index)
    run = functools.partial(branches.execute, graph, branches.forks(graph), [x])
    stream = driver.take_stream(x.device.index)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
        recorded = driver.Graph(run, pool).instantiate()
        assert is_forked(recorded)
        for _ in range(20):
            x.normal_()
            recorded.launch(stream.cuda_stream)
            assert torch.equal(recorded.result[0], function(x))
    pool.release()
    driver.return_stream(stream)


@pytest.mark.gpu
def test_a_forked_graph_reuses_its_memory():
    def blocks(x):
        for _ in range(40):
            x = x.sin() + x.cos()
        return x

    x = torch.randn(1 << 18, device="cuda")
    graph, pool = graph_of(blocks, x), driver.MemoryPool(x.device.index)
    stream = driver.take_stream(x.device.index)
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(stream):
        recorded = driver.Graph(lambda: branches.execute(graph, branches.forks(graph), [x]), pool)
    assert is_forked(recorded) and torch.cuda.memory_reserved() - before <= 10 * x.nbytes
    pool.release()
    driver.return_stream(stream)


def is_forked(graph):
    edges = ctypes.c_size_t()
    driver.call("cuGraphGetEdges_v2", graph._graph, None, None, None, ctypes.byref(edges))
    return edges.value >= len(graph.nodes())


class Towers(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3), nn.Conv2d(48, 8, 1)
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 16, n, padding=n // 2), between) for n in (1, 3, 5)
        )

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([tower(x) for tower in self.towers], 1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("between", "options"),
    [(Function(torch.special.i0e), {}), (nn.ReLU(), {"engine": "triton", "use_fp16": True})],
    ids=["fallback", "triton"],
)
def test_a_compiled_model_forks_and_so_does_its_file(between, options, tmp_path):
    model = Towers(between).cuda().eval().requires_grad_(False)
    module = compiled(model, image("cuda"), **options)
    porosx.save(module, tmp_path / "model.pt")
    for served in (module, porosx.load(tmp_path / "model.pt")):
        for x in (image("cuda") for _ in range(4)):
            assert_near(served(x), model(x))
        (slot,) = served._forward._slots._slots
        (run,) = slot.runs.values()
        assert is_forked(run.__self__._recordings[None]._graph) and not served.stats.capture_failures
