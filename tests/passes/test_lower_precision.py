import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx import ir
from porosx.passes import BUILT_IN
from tests.support.graphs import graph_of
from tests.support.rewrites import keep, module_graph, nodes, ops, rewritten, run

HALF, FLOAT = torch.float16, torch.float32


def types(graph, name):
    return [ir.tensors(node)[0].dtype for node in nodes(graph, name)]


def assert_near(found, expected, bound):
    assert found.dtype == expected.dtype
    assert (found - expected).norm() / expected.norm() < bound


def lowered(function, *inputs, constants=(), sampled=False, kept="", flag="use_fp16", bound=3e-3):
    graph = keep(graph_of(function, *inputs, constants=constants), kept)
    graph = rewritten(graph, *BUILT_IN, samples=[inputs] if sampled else [], **{flag: True})
    assert_near(run(graph, *inputs)[0], function(*inputs, *constants), bound)
    return graph


@pytest.mark.parametrize(("flag", "dtype"), [("use_fp16", HALF), ("use_bf16", torch.bfloat16)])
def test_a_cnn_runs_wholly_in_the_low_type(flag, dtype, device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(True), nn.MaxPool2d(2), nn.BatchNorm2d(8)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).to(device)
    x = torch.randn(2, 3, 8, 8, device=device)
    graph = rewritten(module_graph(model, x), *BUILT_IN, samples=[[x]], **{flag: True})
    assert_near(run(graph, x)[0], model(x), 4 * torch.finfo(dtype).eps)
    assert types(graph, "_to_copy") == [dtype, FLOAT]
    assert not any(map(ir.origin, nodes(graph, "_to_copy")))
    assert {constant.dtype for constant in graph.buffers()} == {dtype}


def test_a_transformer_block_keeps_only_norm_and_softmax_in_fp32():
    def block(ids, table, weight):
        x = F.embedding(ids, table)
        q, k = F.linear(F.layer_norm(x, [8]).transpose(0, 1), weight).transpose(0, 1).chunk(2, -1)
        return x + F.gelu((q @ k.mT * 0.1).tanh().softmax(-1) @ k)

    graph = lowered(block, torch.randint(9, (2, 5)), constants=[torch.randn(9, 8), torch.randn(16, 8)])
    wide = {ir.op_name(node) for node in ir.calls(graph) if ir.tensors(node)[0].dtype == FLOAT}
    assert wide == {"aten::layer_norm", "aten::softmax", "aten::_to_copy"}


@pytest.mark.parametrize("square", [lambda y: y.pow(2), lambda y: y * y])
def test_a_hand_written_norm_of_large_values(square):
    def function(x, weight):
        y = x @ weight
        return (y * torch.rsqrt(square(y).mean(-1, keepdim=True) + 1e-12)).relu() @ weight

    graph = lowered(function, torch.randn(4, 16) * 500, constants=[torch.randn(16, 16)])
    assert types(graph, "matmul") + types(graph, "relu") == [HALF] * 3


def test_angles_keep_their_digits():
    def function(x, positions, time, frequencies, weight):
        angles = positions.float()[:, None] @ frequencies[None] + time * frequencies
        return ((x @ weight) * angles.cos()) @ weight

    inputs = torch.randn(4, 8), torch.tensor([2049, 4099, 9001, 70001]), torch.tensor(999.3)
    graph = lowered(function, *inputs, constants=[torch.rand(8), torch.randn(8, 8)])
    assert types(graph, "matmul") == [HALF, HALF]
    assert types(graph, "mul")[:2] == [FLOAT, FLOAT] and types(graph, "add") == [FLOAT]


def test_a_sampling_grid_keeps_its_digits():
    def function(x, weight, grid):
        flow = F.conv2d(x, weight).permute(0, 2, 3, 1) * 1e-3
        return F.grid_sample(x, grid + flow.tanh(), align_corners=False)

    constants = [torch.randn(2, 2, 1, 1), torch.rand(1, 4, 500, 2) * 2 - 1]
    graph = lowered(function, torch.randn(1, 2, 4, 500), constants=constants)
    assert types(graph, "conv2d") + types(graph, "add") == [HALF, FLOAT]


MIN = torch.finfo(FLOAT).min
MASKED = {
    "added": lambda q, m: ((q @ q.mT) + (1.0 - m.float()) * MIN).softmax(-1) @ q,
    "filled": lambda q, m: (q @ q.mT).masked_fill(m == 0, MIN).softmax(-1) @ q,
    "filled with an integer": lambda q, m: (q @ q.mT).masked_fill(m == 0, -(10**9)).softmax(-1) @ q,
    "fused": lambda q, m: F.scaled_dot_product_attention(q, q, q, (1.0 - m.float()) * MIN),
    "constant": lambda q, m: F.scaled_dot_product_attention(q, q, q, torch.full((4, 4), MIN).triu(1)),
    "infinite": lambda q, m: F.scaled_dot_product_attention(q, q, q, m.float().log()),
}


@pytest.mark.parametrize("attend", MASKED.values(), ids=MASKED)
@pytest.mark.parametrize(("flag", "sampled"), [("use_fp16", True), ("use_fp16", False), ("use_bf16", False)])
def test_huge_masks(attend, flag, sampled):
    mask = torch.tensor([[[1, 1, 0, 0]], [[0, 0, 0, 1]]])
    function = lambda x, m, weight: attend(x @ weight, m)  # noqa: E731
    settings = {"constants": [torch.randn(8, 8) / 8], "flag": flag, "sampled": sampled, "bound": 2e-2}
    graph = lowered(function, torch.randn(2, 4, 8), mask, **settings)
    assert FLOAT not in types(graph, "matmul") + types(graph, "scaled_dot_product_attention")
    assert run(graph, torch.randn(2, 4, 8), mask * 0)[0].isfinite().all()


def test_just_the_ops_that_overflow_stay_in_fp32(device):
    def function(x, small, large):
        return ((((x @ small) @ large).relu() @ small / 1e3).relu() @ small).relu()

    constants = [torch.randn(8, 8, device=device), torch.randn(8, 8, device=device) * 3e3]
    graph = lowered(function, torch.randn(4, 8, device=device) * 3, constants=constants, sampled=True)
    assert types(graph, "matmul") == [HALF, FLOAT, FLOAT, HALF]
    flagged = [ir.op_name(node)[6:] for node in ir.calls(graph) if node.meta.get("overflow")]
    assert flagged == ["matmul", "relu", "matmul", "div"]


def test_attention_whose_scores_overflow_stays_in_fp32():
    function = lambda x: F.scaled_dot_product_attention(x, x, x)  # noqa: E731
    (node,) = nodes(
        lowered(function, torch.randn(1, 4, 8) * 300, sampled=True), "scaled_dot_product_attention"
    )
    assert node.meta["overflow"]


def test_sampling_leaves_inputs_state_and_rng_alone():
    x, state = torch.ones(2, 2), torch.zeros(2)
    graph = graph_of(lambda x, s: x.add_(1) @ torch.rand_like(x) + s.add_(1), x, constants=[state])
    graph.graph.find_nodes(op="get_attr")[0].meta["state"] = True
    rng = torch.get_rng_state()
    assert types(rewritten(graph, *BUILT_IN, samples=[[x]], use_fp16=True), "matmul") == [HALF]
    assert (x == 1).all() and not state.any() and torch.equal(rng, torch.get_rng_state())


@pytest.mark.parametrize(("kept", "casts"), [("max_pool1d", 2), ("conv1d", 4)])
def test_kept_ops(kept, casts):
    function = lambda x, w, k: F.conv1d(F.max_pool1d(x @ w, 2), k).mT @ w  # noqa: E731
    graph = lowered(
        function, torch.randn(1, 4, 4), constants=[torch.randn(4, 4), torch.randn(4, 4, 1)], kept=kept
    )
    assert ops(graph).count("_to_copy") == casts


def test_unlisted_ops_and_other_types_are_left_alone():
    def function(x, weight):
        return torch.fft.rfft(x @ weight).abs() + (x.double() @ weight.double())[:, :5].float()

    graph = lowered(function, torch.randn(2, 8), constants=[torch.randn(8, 8)])
    assert types(graph, "matmul") == [HALF, torch.float64]
