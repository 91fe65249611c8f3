"""Rewrites that make TensorRT's engines faster."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx import ir, passes
from porosx.engines import engine_class
from tests.support.rewrites import assert_same, checked, context_of, module_graph, nodes, ops, rewritten

CLEAN = [passes.remove_no_ops, passes.remove_dead_code]


def after(rewrite, model, x, ranges=None):
    graph = rewritten(module_graph(model, x, ranges=ranges), *CLEAN, rewrite, *CLEAN, use_fp16=True)
    assert_same(graph, model, x, rtol=1e-4, atol=1e-4)
    return graph


def weights(graph, name):
    return [tuple(ir.attribute(node.args[1]).shape) for node in nodes(graph, name)]


@pytest.mark.parametrize(
    ("layer", "extent", "expected"),
    [
        (nn.Conv2d(3, 64, 7, 2, 3), (16, 16), (64, 16, 4, 4)),
        (nn.Conv2d(3, 64, 3, 2, bias=False), (16, 13), (64, 16, 2, 2)),
        (nn.Conv2d(1, 64, (6, 5), 2, (2, 1)), (15, 12), (64, 16, 3, 3)),
        (nn.Conv2d(3, 64, 7, 2, 3, dilation=2), (16, 16), (64, 3, 7, 7)),
        (nn.Conv2d(5, 64, 7, 2, 3), (16, 16), (64, 5, 7, 7)),
        (nn.Conv2d(3, 32, 3, 2, 1), (16, 16), (32, 3, 3, 3)),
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


@pytest.mark.parametrize(("second", "expected"), [(F.relu, ["conv2d", "relu"]), (F.silu, None)])
def test_merge_branches(second, expected):
    def function(x, small, large, bias):
        return torch.cat([F.conv2d(x, small, bias).relu(), second(F.conv2d(x, large, padding=1))], 1)

    constants = [torch.randn(4, 3, 1, 1), torch.randn(5, 3, 3, 3), torch.randn(4)]
    graph = checked(
        [passes.merge_branches, *CLEAN], function, torch.randn(2, 3, 5, 5), constants=constants, use_fp16=True
    )
    assert ops(graph) == (expected or ["conv2d", "relu", "conv2d", "silu", "cat"])


def test_pad_channels():
    model = nn.Sequential(nn.Conv2d(8, 6, 1), nn.Sigmoid(), nn.Conv2d(6, 9, 3), nn.Conv2d(9, 3, 1))
    graph = after(passes.pad_channels, model, torch.randn(2, 8, 4, 4))
    assert [shape[:2] for shape in weights(graph, "conv2d")] == [(8, 8), (16, 8), (3, 16)]


@pytest.mark.parametrize("mean", [lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: x.mean((-1, 2))])
@pytest.mark.parametrize(
    ("shape", "block"), [((32, 32, 56, 40), [8, 5]), ((1, 32, 56, 40), None), ((64, 32, 56, 29), None)]
)
def test_average_in_stages(mean, shape, block):
    graph = checked([passes.average_in_stages], mean, torch.randn(shape), use_fp16=True)
    assert [list(node.args[1]) for node in nodes(graph, "avg_pool2d")] == ([block] if block else [])


@pytest.mark.parametrize(
    ("engine", "options", "channels"),
    [
        ("tensorrt", {"use_fp16": True}, 16),
        ("triton", {"use_fp16": True}, 16),
        ("tensorrt", {}, 16),
        ("tensorrt", {"use_nvidia_tf32": False}, 3),
        ("onnxruntime", {"use_fp16": True}, 3),
    ],
)
def test_they_apply_only_to_tensor_cores(engine, options, channels):
    graph = module_graph(nn.Conv2d(3, 64, 7, 2, 3), torch.randn(1, 3, 16, 16))
    context = replace(context_of(engine=engine), speed_passes=engine_class(engine).speed_passes)
    graph = rewritten(graph, *passes.default_passes(context), **options)
    assert weights(graph, "conv2d")[0][1] == channels
