import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.engines.tensorrt import slow_cases
from tests.support.graphs import graph_of


@pytest.mark.parametrize(
    ("shape", "dtype", "card", "ranges", "expected"),
    [
        ((32, 2, 128, 8), torch.half, (9, 0), None, "4,096 tokens"),
        ((31, 8, 128, 8), torch.half, (9, 0), None, None),
        ((32, 2, 128, 8), torch.float, (9, 0), None, None),
        ((32, 2, 128, 8), torch.half, (8, 9), None, None),
        ((32, 2, 128, 8), torch.half, (9, 0), {0: {0: (1, 64)}}, None),
        ((1, 2, 1024, 8), torch.bfloat16, (8, 9), None, "1024 keys"),
    ],
)
def test_which_attention_is_known_to_be_slow(shape, dtype, card, ranges, expected):
    x = torch.ones(shape, dtype=dtype)
    graph = graph_of(lambda x: F.scaled_dot_product_attention(x, x, x), x, ranges=ranges)
    reason = slow_cases.reason(list(ir.calls(graph)), card)
    assert expected in reason if expected else reason is None


@pytest.mark.parametrize(
    ("batch", "groups", "window", "card", "expected"),
    [
        (8, 16, 3, (9, 0), "grouped"),
        (7, 16, 3, (9, 0), None),
        (8, 16, 3, (8, 9), None),
        (8, 64, 7, (9, 0), "depthwise"),
        (8, 64, 5, (9, 0), None),
        (8, 1, 7, (9, 0), None),
    ],
)
def test_which_convolutions_are_known_to_be_slow(batch, groups, window, card, expected):
    x, weight = torch.ones(batch, 64, 64, 64).half(), torch.ones(64, 64 // groups, window, window).half()
    graph = graph_of(lambda x, w: F.conv2d(x, w, padding=window // 2, groups=groups), x, constants=[weight])
    reason = slow_cases.reason(list(ir.calls(graph)), card)
    assert expected in reason if expected else reason is None
