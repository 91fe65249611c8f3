"""Python that looks at a dynamic batch size in ways that tracing could get wrong."""

import builtins

import pytest
import sympy
import torch

from porosx.ir.symbols import as_formula
from tests.support.small import Function, assert_near, compiled

EXAMPLES = [(torch.randn(batch, 1, 6),) for batch in (6, 1, 4)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.tanh().view(len(x), -1) / len(x),
        lambda x: x.tanh().squeeze(),
        lambda x: x.squeeze(0).softmax(1),
        lambda x: x[1:].exp().squeeze() if len(x) > 1 else x.exp(),
    ],
    ids=["len", "squeeze", "an axis after squeeze", "squeeze of another size"],
)
def test_each_size_is_right_without_verification(function):
    plain = builtins.len
    module = compiled(Function(function), EXAMPLES, is_dynamic=True, verify=False)
    assert builtins.len is plain
    for batch in (1, 3, 5):
        x = torch.randn(batch, 1, 6)
        assert_near(module(x), function(x), 1e-5)
    assert (module.stats.engine_calls, module.stats.misses) == (3, 0)
    x = torch.randn(2, 1, 6)
    assert_near(module(x), function(x), 1e-5)


def test_a_condition_is_worded_without_negative_terms():
    first, second = sympy.symbols("d0 d1", integer=True)
    assert as_formula(sympy.Le(first - second, 0)) == "d0 <= d1"
