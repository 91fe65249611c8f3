import pytest
import torch
import torch.nn.functional as F

import porosx
from porosx import ir
from porosx.passes.manager import PassContext, run_passes
from porosx.passes.simplify_attention import simplify_attention
from tests.support.graphs import graph_of

CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()


def simplified(function, *inputs, constants=()):
    graph = graph_of(function, *inputs, constants=constants)
    graph, _ = run_passes(
        graph, [simplify_attention], PassContext(porosx.PorosOptions(), torch.device("cpu"))
    )
    torch.testing.assert_close(graph(*inputs)[0], function(*inputs, *constants))
    return ir.arguments(ir.outputs(graph)[0])


@pytest.mark.parametrize(
    ("mask", "dropped", "causal"),
    [
        (CAUSAL, True, True),
        (torch.where(CAUSAL, 0, torch.finfo(torch.float32).min), True, True),
        (torch.ones(1, 6, dtype=torch.bool), True, False),
        (CAUSAL.T, False, False),
        (torch.where(CAUSAL, torch.arange(6.0), -torch.inf), False, False),
    ],
)
def test_only_a_mask_that_is_causal_or_open_is_dropped(mask, dropped, causal):
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask.expand(2, 1, 6, 6))

    given = simplified(attend, torch.randn(2, 3, 6, 8), constants=[mask])
    assert (given["attn_mask"] is None, given["is_causal"]) == (dropped, causal)


def test_a_bias_that_is_repeated_over_the_batch_is_folded_without_its_repeats():
    def attend(x, bias):
        return F.scaled_dot_product_attention(x, x, x, bias.expand(2, 3, 6, 6) * 2)

    mask = simplified(attend, torch.randn(2, 3, 6, 8), constants=[torch.randn(3, 6, 6)])["attn_mask"]
    assert ir.is_constant(mask) and ir.attribute(mask).shape == (1, 3, 6, 6)


@pytest.mark.parametrize(("axis", "shared"), [(2, True), (1, False)])
def test_repeated_heads_are_shared_only_in_the_order_that_gqa_means(axis, shared):
    def attend(q, k):
        repeated = k.unsqueeze(axis).expand(1, 2, 2, 6, 8).reshape(1, 4, 6, 8)
        return F.scaled_dot_product_attention(q, repeated, repeated)

    assert simplified(attend, torch.randn(1, 4, 6, 8), torch.randn(1, 2, 6, 8))["enable_gqa"] == shared
