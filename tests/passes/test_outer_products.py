"""Products of a column and a row, which TF32 must not round."""

import pytest
import torch

from porosx.passes.outer_products import outer_products
from porosx.verify.reference import run_rounded
from tests.support.graphs import graph_of
from tests.support.rewrites import checked, ops

PRODUCTS = {"matmul", "mm", "bmm"}


@pytest.mark.parametrize(
    ("function", "left", "right"),
    [
        (torch.mm, (5, 1), (1, 3)),
        (torch.bmm, (2, 5, 1), (2, 1, 3)),
        (torch.matmul, (5, 1), (4, 2, 1, 3)),
        (lambda a, b: (a.permute(1, 0, 2) @ b).view(-1), (2, 5, 1), (1, 3)),
    ],
)
def test_it_becomes_a_multiplication(function, left, right):
    graph = checked([outer_products], function, torch.randn(left), torch.randn(right))
    assert "mul" in ops(graph) and PRODUCTS.isdisjoint(ops(graph))


@pytest.mark.parametrize(("left", "right"), [((5, 2), (2, 3)), ((1,), (1, 3)), ((5, 1), (1,))])
def test_other_products_stay(left, right):
    assert "matmul" in ops(checked([outer_products], torch.matmul, torch.randn(left), torch.randn(right)))


def test_tf32_does_not_widen_its_bound():
    inputs = torch.arange(32.0)[:, None] * 67, 0.9 ** torch.arange(16.0)[None]
    graph = graph_of(lambda positions, frequencies: (positions @ frequencies).cos(), *inputs)
    (rounded,) = run_rounded(graph, inputs, tf32=True)
    torch.testing.assert_close(rounded, torch.mm(*inputs).cos(), atol=4e-3, rtol=0)
