"""A row whose keys are all masked gets float32's answer in 16 bits too."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from porosx.passes import BUILT_IN
from tests.support.graphs import graph_of
from tests.support.rewrites import nodes, ops, rewritten, run
from tests.support.small import assert_near, compiled, in_torch

MIN = torch.finfo(torch.float32).min
FORMS = {
    "fused": lambda q, k, m: F.scaled_dot_product_attention(q, k, k, m),
    "fused with a bias": lambda q, k, m: F.scaled_dot_product_attention(q, k, k, attn_mask=q @ k.mT / 4 + m),
    "added": lambda q, k, m: (q @ k.mT / 4 + m).softmax(-1) @ k,
    "added, then scaled": lambda q, k, m: ((q @ k.mT + m) / 4).softmax(-1) @ k,
    "filled": lambda q, k, m: (q @ k.mT / 4).masked_fill(m < 0, MIN).softmax(-1) @ k,
    "baddbmm": lambda q, k, m: torch.baddbmm(m[:, 0], q[:, 0], k[:, 0].mT, alpha=0.25).softmax(-1) @ k[:, 0],
}


def left_padded(fill, padding=3, device="cpu"):
    """Causal, so the first sequence's padded queries see no key."""
    allowed = torch.ones(2, 1, 8, 8, dtype=torch.bool).tril()
    allowed[0, ..., :padding] = False
    return torch.zeros(2, 1, 8, 8).masked_fill(~allowed, fill).to(device)


class Attention(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.query, self.key, self.form = nn.Linear(16, 16), nn.Linear(16, 16), FORMS[form]
        self.eval().requires_grad_(False)

    def forward(self, x, mask):
        return self.form(self.query(x), self.key(x), mask)


def lowered(function, *inputs, constants=(), flag="use_fp16"):
    graph = graph_of(function, *inputs, constants=constants)
    return rewritten(graph, *BUILT_IN, samples=[inputs], **{flag: True})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("flag", "bound"), [("use_fp16", 4e-3), ("use_bf16", 3e-2)])
def test_whatever_the_example_masks(form, flag, bound):
    x, weight = torch.randn(2, 2, 8, 16), torch.randn(16, 16) / 4
    function = lambda x, m, w: FORMS[form](x @ w, x @ w.T, m)  # noqa: E731
    graph = lowered(function, x, left_padded(0.0), constants=[weight], flag=flag)
    for fill in (MIN, -1e9, -1e4, *([-math.inf] if "fused" in form else [])):
        assert_near(run(graph, x, left_padded(fill))[0], function(x, left_padded(fill), weight), bound)
    products = [*nodes(graph, "matmul"), *nodes(graph, "bmm"), *nodes(graph, "scaled_dot_product_attention")]
    assert all(node.meta["val"].element_size() == 2 for node in products)


@pytest.mark.parametrize("form", ["fused", "added"])
@pytest.mark.parametrize(
    "engine",
    [
        "onnxruntime",
        "openvino",
        pytest.param("tensorrt", marks=pytest.mark.gpu),
        pytest.param("triton", marks=pytest.mark.gpu),
    ],
)
def test_on_each_engine(engine, form):
    if engine == "openvino":
        pytest.importorskip(engine)
    device = "cuda" if engine in ("tensorrt", "triton") else "cpu"
    model, x = Attention(form).to(device), torch.randn(2, 2, 8, 16, device=device) * 2
    module = compiled(model, (x, left_padded(0.0, device=device)), use_fp16=True, engine=engine)
    assert not in_torch(module) and all(" steps, " in note for note in module.report.notes)
    for fill in (MIN, -1e4):
        mask = left_padded(fill, device=device)
        assert_near(module(x, mask), model(x, mask), 6e-3)


@pytest.mark.parametrize("form", ["fused", "added"])
def test_in_openvinos_own_bf16(form):
    pytest.importorskip("openvino")
    model, x = Attention(form), torch.randn(2, 2, 8, 16)
    module = compiled(model, (x, left_padded(0.0)), use_bf16=True, engine="openvino")
    assert not in_torch(module)
    for mask in map(left_padded, (MIN, -1e4)):
        assert_near(module(x, mask), model(x, mask), 3e-2)


def two_layers(x, mask, weight):
    for _ in range(2):
        x = F.scaled_dot_product_attention(x @ weight, x, x, mask)
    return x


def test_a_shared_mask_is_prepared_once():
    graph = lowered(two_layers, torch.randn(2, 2, 8, 4), left_padded(MIN), constants=[torch.randn(4, 4)])
    assert (ops(graph).count("amax"), ops(graph).count("mul")) == (1, 2)


def test_a_constant_mask_is_prepared_while_compiling():
    x, constants = torch.randn(2, 2, 8, 4), [left_padded(MIN), torch.randn(4, 4) / 2]
    graph = lowered(two_layers, x, constants=constants)
    assert "amax" not in ops(graph)
    assert_near(run(graph, x)[0], two_layers(x, *constants))


def test_other_masks_pay_nothing():
    def infinite(x, allowed, weight):
        return two_layers(x, torch.zeros(allowed.shape).masked_fill(~allowed, -math.inf), weight)

    x, weight, allowed = torch.randn(2, 2, 8, 4), torch.randn(4, 4), left_padded(MIN) == 0
    for graph in (
        lowered(two_layers, x, allowed, constants=[weight]),
        lowered(infinite, x, allowed, constants=[weight]),
        lowered(two_layers, x, constants=[left_padded(MIN, padding=0), weight]),
    ):
        assert not {"amax", "mul"} & set(ops(graph))
