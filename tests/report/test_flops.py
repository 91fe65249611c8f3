import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from porosx import ir
from porosx.report.flops import flops
from tests.support.graphs import graph_of

CASES = {
    "grouped conv": (lambda x, w: F.conv2d(x, w, stride=2, groups=2), [(2, 4, 9, 9), (6, 2, 3, 3)]),
    "unbatched conv": (F.conv1d, [(4, 9), (6, 4, 3)]),
    "transposed conv": (lambda x, w: F.conv_transpose2d(x, w, stride=2), [(2, 4, 5, 5), (4, 6, 3, 3)]),
    "linear": (F.linear, [(2, 3, 5), (7, 5)]),
    "broadcast matmul": (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)]),
    "addmm": (torch.addmm, [(7,), (3, 5), (5, 7)]),
    "einsum": (lambda a, b: torch.einsum("...ij,...jk->...ik", a, b), [(2, 3, 5), (2, 5, 7)]),
    "attention": (F.scaled_dot_product_attention, [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)]),
}


def total(graph):
    return sum(map(flops, graph.graph.nodes))


@pytest.mark.parametrize("case", CASES)
def test_agrees_with_torchs_counter(case):
    function, shapes = CASES[case]
    inputs = [torch.randn(shape) for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function(*inputs)
    assert total(graph_of(function, *inputs)) == counter.get_total_flops() > 0


def test_recurrent_layers_count_each_weight_at_each_step():
    def lstm(x, h, *weights):
        return torch.lstm(x, (h, h), weights, False, 1, 0.0, False, False, False)

    inputs = [torch.randn(shape) for shape in [(5, 2, 3), (1, 2, 4), (16, 3), (16, 4)]]
    assert total(graph_of(lstm, *inputs)) == 2 * 5 * 2 * (16 * 3 + 16 * 4)


def test_moving_data_is_free_and_other_ops_count_their_elements():
    x = torch.randn(4, 6)
    assert total(graph_of(lambda x: torch.cat([x.t().reshape(4, 6), x])[1:], x)) == 0
    assert total(graph_of(lambda x: x.relu().sum(), x)) == 48


def test_dynamic_sizes_count_at_the_optimum_and_gain_no_guard():
    graph = graph_of(F.linear, torch.randn(4, 5), torch.randn(7, 5), ranges={0: {0: (1, 32)}})
    guards = list(ir.fake_mode(graph).shape_env.guards)
    assert total(graph) == 2 * 4 * 5 * 7
    assert ir.fake_mode(graph).shape_env.guards == guards
