"""Attention as people write it by hand, and as `run_decompositions` leaves it."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx import passes
from porosx.passes.recompose import recompose
from tests.support.graphs import graph_of
from tests.support.rewrites import assert_same, checked, ops, rewritten
from tests.support.small import Function, assert_near, compiled

CLEAN = [passes.remove_no_ops, passes.remove_dead_code]
STEPS = [recompose, *CLEAN, passes.fuse_attention, *CLEAN]
PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(8)


def flat(x):
    return x.flatten(0, 1)


def later(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)


def in_bmm(q, k, v, closed):
    s = torch.bmm(q.reshape(6, 5, 8) * 0.3, k.reshape(6, 5, 8).mT).view(2, 3, 5, 5) + closed * -1e9
    return torch.bmm(s.view(6, 5, 5).softmax(-1), v.reshape(6, 5, 8))


SPELLINGS = {
    "plain": lambda q, k, v, closed: scores(q, k).softmax(-1) @ v,
    "three axes": lambda q, k, v, closed: (
        (q[:, 0] * 0.5 @ k[:, 0].mT + closed[:, 0] * -9.0).softmax(2) @ v[:, 0]
    ),
    "added mask": lambda q, k, v, closed: ((scores(q, k) + closed * -30.0) * 2).softmax(-1) @ v,
    "finite fill": lambda q, k, v, closed: scores(q, k).masked_fill(closed, -1e9).softmax(-1) @ v,
    "infinite fill": lambda q, k, v, closed: scores(q, k).masked_fill(closed, -math.inf).softmax(-1) @ v,
    "fill and bias": lambda q, k, v, closed: (
        (scores(q, k) + q[..., :5]).masked_fill(closed, -math.inf).softmax(-1) @ v
    ),
    "a scale for each head": lambda q, k, v, closed: (
        (q @ k.mT * v[:, :, :1, :1] + closed * -9.0).softmax(-1) @ v
    ),
    "in float64": lambda q, k, v, closed: scores(q, k).softmax(-1, torch.float64).to(v.dtype) @ v,
    "einsum": lambda q, k, v, closed: torch.einsum(
        "b h i j, b j h d -> b i h d",
        torch.einsum("bihd,bjhd->bhij", q.transpose(1, 2), k.transpose(1, 2)).softmax(-1),
        v.transpose(1, 2),
    ),
}
STATIC = {
    "causal": lambda q, k, v, closed: scores(q, k).masked_fill(later(q), -1e9).softmax(-1) @ v,
    "bmm": in_bmm,
    "baddbmm": lambda q, k, v, closed: (
        torch.baddbmm(q.new_zeros(6, 5, 5), flat(q), flat(k).mT, beta=0, alpha=0.2).softmax(-1).bmm(flat(v))
    ),
    "five axes": lambda q, k, v, closed: scores(q[None], k[None]).softmax(-1) @ v[None],
}
LEFT_ALONE = {
    "weights returned": lambda q, k, v, closed: ((p := scores(q, k).softmax(-1)) @ v, p),
    "another axis": lambda q, k, v, closed: scores(q, k).softmax(-2) @ v,
    "a mild fill": lambda q, k, v, closed: scores(q, k).masked_fill(closed, -3.0).softmax(-1) @ v,
    "a finite fill under a bias": lambda q, k, v, closed: (
        (scores(q, k).masked_fill(closed, -1e4) + q[..., :5]).softmax(-1) @ v
    ),
    "shared keys": lambda q, k, v, closed: scores(q, k[:, :1]).softmax(-1) @ v,
    "a negative scale": lambda q, k, v, closed: (scores(q, k) * -1).softmax(-1) @ v,
    "a cap": lambda q, k, v, closed: scores(q, k).tanh().softmax(-1) @ v,
}


def inputs(batch=2, length=5, device="cpu"):
    """The first row of the mask is wholly closed."""
    closed = torch.rand(batch, 1, length, length) < 0.4
    closed[..., 0], closed[0, 0, 0] = False, True
    return [one.to(device) for one in (*torch.randn(3, batch, 3, length, 8), closed)]


@pytest.mark.parametrize("name", SPELLINGS | STATIC)
def test_it_becomes_one_op(name):
    graph = checked(STEPS, (SPELLINGS | STATIC)[name], *inputs(), use_fp16=True)
    assert "scaled_dot_product_attention" in ops(graph) and PRODUCTS.isdisjoint(ops(graph))


@pytest.mark.parametrize("name", ["three axes", "finite fill", "einsum"])
def test_with_dynamic_shapes(name):
    ranges = {index: {0: (1, 9)} for index in range(4)}
    graph = checked(STEPS, SPELLINGS[name], *inputs(), ranges=ranges, use_fp16=True)
    assert PRODUCTS.isdisjoint(ops(graph))
    assert_same(graph, SPELLINGS[name], *inputs(4))


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_not_attention_stays(name):
    graph = checked(STEPS, LEFT_ALONE[name], *inputs(), use_fp16=True)
    assert "scaled_dot_product_attention" not in ops(graph)


def test_constant_biases_of_several_periods():
    def function(q, k, v, bias, mask):
        scores = ((q @ k.mT + bias) / 3).view(2, 4, 3, 5, 5) + mask
        return scores.view(8, 3, 5, 5).softmax(-1) @ v

    constants = [torch.randn(1, 3, 5, 5), torch.randn(1, 4, 1, 5, 5)]
    graph = checked(STEPS, function, *torch.randn(3, 8, 3, 5, 6), constants=constants, use_fp16=True)
    assert "scaled_dot_product_attention" in ops(graph) and "matmul" not in ops(graph)


def test_a_decomposed_program_gets_its_ops_back():
    attention = Function(lambda x: F.scaled_dot_product_attention(x, x, x))
    layers = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.LayerNorm(8)]
    model, x = nn.Sequential(*layers, attention).eval(), torch.randn(2, 3, 16, 16)
    program = torch.export.export(model, (x,)).run_decompositions()
    held = [program.state_dict[spec.target].detach() for spec in program.graph_signature.input_specs[:-1]]
    graph = graph_of(lambda x, *held: program.graph_module(*held, x), x, constants=held)
    assert {"native_layer_norm", "bmm", "any"} <= set(ops(graph))
    graph = rewritten(graph, recompose, *CLEAN, passes.fold_batch_norm, *STEPS[1:], use_fp16=True)
    assert_same(graph, model, x, rtol=1e-4, atol=1e-4)
    expected = ["convolution", "max_pool2d", "group_norm", "layer_norm", "scaled_dot_product_attention"]
    assert [
        name for name in ops(graph) if name not in ("permute", "transpose", "reshape", "clone")
    ] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["tensorrt", "triton"])
def test_on_a_gpu(engine):
    def function(given):
        q, k, v, closed = given
        lowest = (scores(q, k) + closed * torch.finfo(torch.float32).min).softmax(-1) @ v
        names = ("plain", "finite fill", "einsum", "causal", "baddbmm")
        return lowest, *((SPELLINGS | STATIC)[name](q + at, k, v, closed) for at, name in enumerate(names))

    given = inputs(device="cuda")
    module = compiled(Function(function), [(given,)], use_fp16=True, engine=engine)
    assert module.report.coverage == 1 and not any(
        "bmm" in note or "matmul" in note for note in module.report.notes
    )
    for got, expected in zip(module(given), function(given), strict=True):
        assert_near(got, expected, 1e-2)
