import itertools

import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.calls.signature import Range, ShapeRange
from porosx.passes.mark_ranges import mark_ranges
from tests.support.graphs import graph_of
from tests.support.rewrites import rewritten


def marked(function, shape, ranges):
    return rewritten(graph_of(function, torch.ones(shape), ranges={0: ranges}), mark_ranges)


def test_monotone_sizes_are_those_at_the_ends_of_the_inputs():
    def function(x):
        pooled = F.max_pool2d(x, 3, 2, 1)
        return pooled, pooled.flatten(), F.avg_pool2d(x, 3, 1).flatten(1), torch.cat([x, x])

    graph = marked(function, (2, 3, 12, 10), {0: (1, 8), 2: (8, 33), 3: (6, 20)})
    ends = [function(torch.ones(shape)) for shape in ir.placeholders(graph)[0].meta["range"]]
    for node, *tensors in zip(ir.outputs(graph), *ends, strict=True):
        assert node.meta["range"] == ShapeRange(*(tuple(tensor.shape) for tensor in tensors))
    assert sorted(graph.meta["symbols"].values()) == [Range(1, 2, 8), Range(6, 10, 20), Range(8, 12, 33)]


@pytest.mark.parametrize(
    "size",
    [
        lambda h, w: (7 - h % 7) % 7,
        lambda h, w: h + (7 - h % 7) % 7,
        lambda h, w: 40 - h,
        lambda h, w: (h % 5 + 1) * (w % 3 + 1),
        lambda h, w: h * w - h,
    ],
)
def test_other_sizes_are_bounded_exactly(size):
    graph = marked(lambda x: x.new_zeros(size(*x.shape)), (10, 5), {0: (8, 30), 1: (2, 9)})
    sizes = [size(h, w) for h, w in itertools.product(range(8, 31), range(2, 10))]
    assert ir.outputs(graph)[0].meta["range"] == ((min(sizes),), (size(10, 5),), (max(sizes),))


@pytest.mark.parametrize(("ranges", "most"), [({}, 12), ({0: (1, 10)}, 40)])
def test_a_data_dependent_size_is_bounded_by_its_source(ranges, most):
    graph = marked(lambda x: (x.nonzero() + 1, x[x > 0] * 2), (3, 4), ranges)
    first, second = (node.meta["range"] for node in ir.outputs(graph))
    assert (first.min, first.max, second.min, second.max) == ((0, 2), (most, 2), (0,), (most,))


def test_a_size_without_a_bound_has_no_range():
    graph = marked(lambda x: torch.repeat_interleave(x.long()) + 1, (3,), {})
    assert ir.outputs(graph)[0].meta["range"] is None
