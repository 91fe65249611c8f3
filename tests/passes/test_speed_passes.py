"""Rewrites that make TensorRT's engines faster."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from porosx import ir, passes
from tests.support.rewrites import assert_same, checked, module_graph, nodes, ops, rewritten

CLEAN = [passes.remove_no_ops, passes.remove_dead_code]


def after(rewrite, model, x, ranges=None):
    graph = rewritten(module_graph(model, x, ranges=ranges), *CLEAN, rewrite, *CLEAN)
    assert_same(graph, model, x, rtol=1e-4, atol=1e-4)
    return graph


def weights(graph, name):
    return [tuple(ir.attribute(node.args[1]).shape) for node in nodes(graph, name)]


@pytest.mark.parametrize(
    ("layer", "extent", "expected"),
    [
        (nn.Conv2d(3, 8, 7, 2, 3), (16, 16), (8, 16, 4, 4)),
        (nn.Conv2d(3, 8, 3, 2, bias=False), (16, 13), (8, 16, 2, 2)),
        (nn.Conv2d(1, 8, (6, 5), 2, (2, 1)), (15, 12), (8, 16, 3, 3)),
        (nn.Conv2d(3, 8, 7, 2, 3, dilation=2), (16, 16), (8, 3, 7, 7)),
        (nn.Conv2d(5, 8, 7, 2, 3), (16, 16), (8, 5, 7, 7)),
    ],
)
def test_space_to_depth(layer, extent, expected):
    x = torch.randn(2, layer.in_channels, *extent)
    graph = after(passes.space_to_depth, layer, x, ranges={0: {0: (1, 8)}})
    assert weights(graph, "conv2d") == [expected]
    assert_same(graph, layer, torch.randn(5, *x.shape[1:]))


@pytest.mark.parametrize(("width", "rewrites"), [(12, True), (13, False)])
def test_patches_as_product(width, rewrites):
    graph = after(passes.patches_as_product, nn.Conv2d(3, 8, (2, 4), (2, 4)), torch.randn(2, 3, 6, width))
    assert weights(graph, "linear") == ([(8, 24)] if rewrites else [])


def test_merge_siblings():
    def function(x, a, b, bias):
        return F.linear(x, a) @ F.linear(x, a * 2, bias).mT + F.linear(x, b).sum(), F.linear(x, a)

    constants = [torch.randn(4, 6), torch.randn(2, 6), torch.randn(4)]
    steps = [passes.fold_constants, passes.merge_siblings]
    graph = checked(steps, function, torch.randn(2, 3, 6), constants=constants)
    assert weights(graph, "linear") == [(10, 6), (4, 6)]


@pytest.mark.parametrize(("second", "expected"), [(F.relu, ["conv2d", "relu"]), (F.silu, None)])
def test_merge_branches(second, expected):
    def function(x, small, large, bias):
        return torch.cat([F.conv2d(x, small, bias).relu(), second(F.conv2d(x, large, padding=1))], 1)

    constants = [torch.randn(4, 3, 1, 1), torch.randn(5, 3, 3, 3), torch.randn(4)]
    graph = checked([passes.merge_branches, *CLEAN], function, torch.randn(2, 3, 5, 5), constants=constants)
    assert ops(graph) == (expected or ["conv2d", "relu", "conv2d", "silu", "cat"])


def test_pad_channels():
    model = nn.Sequential(nn.Conv2d(8, 6, 1), nn.Sigmoid(), nn.Conv2d(6, 9, 3), nn.Conv2d(9, 3, 1))
    graph = after(passes.pad_channels, model, torch.randn(2, 8, 4, 4))
    assert [shape[:2] for shape in weights(graph, "conv2d")] == [(8, 8), (16, 8), (3, 16)]


def test_fuse_attention():
    def function(q, k, v, bias, mask):
        scores = ((q @ k.mT + bias) / 3).view(2, 4, 3, 5, 5) + mask
        return scores.view(8, 3, 5, 5).softmax(-1) @ v

    constants = [torch.randn(1, 3, 5, 5), torch.randn(1, 4, 1, 5, 5)]
    steps = [*CLEAN, passes.fuse_attention, *CLEAN]
    graph = checked(steps, function, *torch.randn(3, 8, 3, 5, 6), constants=constants)
    assert "scaled_dot_product_attention" in ops(graph) and "matmul" not in ops(graph)


def test_multi_head_attention_becomes_batch_first():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(12, 3, batch_first=True)

        def forward(self, x):
            return x + self.attention(x, x, x, need_weights=False)[0]

    graph = after(passes.cancel_shuffles, Block(), torch.randn(2, 5, 12))
    assert ops(graph)[0] == "linear" and ops(graph)[-2:] == ["linear", "add"]
    assert ops(graph).count("permute") == 4


SHUFFLES = [
    lambda t: t.transpose(0, -1),
    lambda t: t.movedim(0, -1),
    lambda t: t.reshape(-1),
    lambda t: t.reshape(2, -1) if t.numel() % 2 == 0 else t[None],
    lambda t: t.reshape(-1, 3, 2) if t.numel() % 6 == 0 else t[None],
    lambda t: t.unsqueeze(-1),
    lambda t: t[None].select(1, -1),
    lambda t: t.contiguous(),
    lambda t: F.linear(t, torch.arange(2.0 * t.shape[-1]).reshape(2, -1)),
]


@settings(max_examples=60, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(SHUFFLES), min_size=3, max_size=8))
def test_random_chains_of_shuffles(steps):
    def chain(x):
        for step in steps:
            x = step(x)
        return x + 1

    checked(
        [passes.fold_constants, passes.cancel_shuffles, *CLEAN], chain, torch.arange(72.0).reshape(4, 6, 3)
    )
