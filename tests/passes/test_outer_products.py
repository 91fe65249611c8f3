"""Products of a column and a row, which TF32 must not round."""

import pytest
import torch

from porosx.passes.outer_products import outer_products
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
