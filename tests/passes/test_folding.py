"""Constant, batch-norm and scale folding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx import ir
from porosx.passes import BUILT_IN
from porosx.passes.fold_batch_norm import fold_batch_norm
from porosx.passes.fold_constants import fold_constants
from porosx.passes.fold_scales import fold_scales
from tests.support.graphs import graph_of
from tests.support.rewrites import assert_same, checked, keep, module_graph, ops, rewritten, run


def test_constants_and_factories_fold(device):
    def function(x, table):
        mask = x.new_zeros(4, 4)
        mask[1:, :2].fill_(-100)
        first, second = table[torch.arange(4, device=device).flip(0)].chunk(2, 1)
        return x + (mask + first @ second.T + torch.ones_like(x))

    x, table = torch.randn(4, 4, device=device), torch.randn(9, 6, device=device)
    graph = checked(BUILT_IN, function, x, constants=[table])
    assert ops(graph) == ["add"] and len(list(graph.buffers())) == 1


def test_a_folded_product_ignores_tf32_and_autocast(device):
    x, weight = torch.zeros(64, 64, device=device), torch.randn(64, 64, device=device)
    graph = graph_of(lambda x, w: x + w @ w, x, constants=[weight])
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, dtype=torch.bfloat16):
            graph = rewritten(graph, fold_constants)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(run(graph, x)[0], (weight.double() @ weight.double()).float())


def test_a_constant_output_is_new_at_each_call():
    graph = checked(BUILT_IN, lambda x: (torch.ones(3) * 2, x + 1), torch.ones(3))
    run(graph, torch.ones(3))[0].zero_()
    assert run(graph, torch.ones(3))[0].tolist() == [2, 2, 2] and "mul" not in ops(graph)


@torch.library.custom_op("porosx_passes::twice", mutates_args=[])
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda x, c: x + torch.rand_like(c), "rand_like"),
        (lambda x, c: x + twice(c), "twice"),
        (lambda x, c: x + c.expand(10**8, 3), "expand"),
        (lambda x, c: x + torch.arange(10**8)[:, None], "arange"),
        (lambda x, c: x + c.sin(), "sin"),
    ],
)
def test_what_is_not_folded(function, stays):
    graph = keep(graph_of(function, torch.ones(3), constants=[torch.ones(3)]), "sin")
    assert stays in ops(rewritten(graph, fold_constants))


def test_state_is_not_folded():
    state = torch.ones(3)
    graph = graph_of(lambda x, s: x + s * 2, torch.zeros(3), constants=[state])
    graph.graph.find_nodes(op="get_attr")[0].meta["state"] = True
    graph = rewritten(graph, *BUILT_IN)
    state += 1
    assert run(graph, torch.zeros(3))[0].tolist() == [4, 4, 4]


def test_a_size_that_turned_out_static_becomes_a_number():
    def function(x, weight):
        width = torch.ops.aten.sym_size.int(x, 1) * 2
        return torch.arange(width)[::2] + x @ weight

    ranges = {0: {1: (2, 8)}}
    graph = checked([fold_constants], function, torch.randn(2, 4), constants=[torch.eye(4)], ranges=ranges)
    assert ops(graph) == ["matmul", "add"] and not any(map(ir.is_scalar, graph.graph.nodes))


def trained(norm):
    for tensor in (norm.running_mean, norm.weight, norm.bias):
        if tensor is not None:
            tensor.data.normal_()
    norm.running_var.uniform_(0.1, 2)
    return norm


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "folds"),
    [
        (nn.Conv1d(4, 6, 3, padding="same"), nn.BatchNorm1d(6), (2, 4, 5), True),
        (nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6, affine=False), (2, 4, 5, 5), True),
        (nn.Conv3d(4, 6, 2), nn.BatchNorm3d(6, eps=0.1), (2, 4, 3, 3, 3), True),
        (nn.ConvTranspose1d(4, 6, 3), nn.BatchNorm1d(6), (2, 4, 5), True),
        (nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.BatchNorm2d(6), (2, 4, 5, 5), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (2, 4), True),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (2, 6, 4), False),
        (nn.Conv1d(4, 6, 1), nn.BatchNorm1d(6), (4, 6), False),
    ],
)
def test_batch_norm(layer, norm, shape, folds, device):
    model, x = nn.Sequential(layer, trained(norm)).to(device).double(), torch.randn(shape).to(device).double()
    graph = rewritten(module_graph(model, x), fold_batch_norm)
    assert_same(graph, model, x)
    assert ("batch_norm" not in ops(graph)) == folds


def test_batch_norm_with_shared_weights_and_several_users():
    def function(x, weight, mean, variance):
        shared = F.conv1d(x, weight)
        alone = F.batch_norm(F.conv1d(x + 1, weight), mean, variance)
        return alone, F.batch_norm(shared, mean, variance) + shared

    constants = [torch.randn(3, 3, 1), torch.randn(3), torch.rand(3) + 1]
    assert (
        ops(checked(BUILT_IN, function, torch.randn(2, 3, 4), constants=constants)).count("batch_norm") == 1
    )


@pytest.mark.parametrize("kept", ["conv1d", "batch_norm"])
def test_kept_ops_are_not_fused(kept):
    graph = module_graph(nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)), torch.ones(1, 2, 3))
    assert ops(rewritten(keep(graph, kept), *BUILT_IN)) == ["conv1d", "batch_norm"]


@pytest.mark.parametrize(
    ("after", "folds"),
    [
        (lambda y, c: y * 3 / 7, True),
        (lambda y, c: 2 - y, True),
        (lambda y, c: c[:, None] * y + c.reshape(1, 3, 1), True),
        (lambda y, c: torch.sub(c[:, None], y, alpha=3), True),
        (lambda y, c: torch.add(y, c[0], alpha=3), True),
        (lambda y, c: y * c, False),
        (lambda y, c: y * c.reshape(1, 1, 3, 1), False),
        (lambda y, c: y * c[:, None].double(), False),
        (lambda y, c: c[:, None] / y, False),
        (lambda y, c: y / 0, False),
        (lambda y, c: y.div(2, rounding_mode="floor"), False),
        (lambda y, c: y * 2 + y, False),
    ],
)
def test_scales_after_a_convolution(after, folds):
    constants = [torch.randn(3, 2, 1), torch.randn(3)]
    function = lambda x, weight, c: after(F.conv1d(x, weight), c)  # noqa: E731
    graph = checked([fold_constants, fold_scales], function, torch.randn(3, 2, 3), constants=constants)
    assert (ops(graph) == ["conv1d"]) == folds


@pytest.mark.parametrize(("scale", "folds"), [(0.5, True), (1e-7, False), (1e6, False)])
def test_a_layer_scale_folds_where_the_weights_still_fit_fp16(scale, folds):
    constants = [torch.randn(3, 2), torch.randn(3), torch.rand(3) * scale]
    function = lambda x, weight, bias, gamma: F.linear(x, weight, bias) * gamma  # noqa: E731
    graph = checked([fold_scales], function, torch.randn(4, 5, 2), constants=constants, use_fp16=True)
    assert (ops(graph) == ["linear"]) == folds
