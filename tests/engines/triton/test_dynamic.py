"""One plan serves every shape of a range, also from grids that were recorded for another."""

import random

import pytest
import torch
import torch.nn.functional as F

from porosx import ir
from porosx.errors import OutOfProfileError
from tests.engines.triton.programs import PROGRAMS
from tests.support.graphs import graph_of
from tests.support.small import assert_near

pytest.importorskip("triton")

from tests.engines.triton.harness import AMPERE, HOPPER, planned

pytestmark = pytest.mark.usefixtures("runnable")


def check(device, function, shapes, constants=(), ranges=None, calls=(), target=AMPERE):
    """`shapes` has a name for each size that varies, and `calls` their values. The first call is traced."""

    def made(given, sizes, scale=1):
        if callable(given):
            return given(**sizes).to(device)
        if isinstance(given, torch.Tensor):
            return given.to(device)
        return (torch.randn([sizes.get(size, size) for size in given]) * scale).to(device, torch.half)

    calls = [dict(zip(ranges, call, strict=True)) for call in calls]
    constants = [made(one, {}, 2 * torch.Size(getattr(one, "shape", one))[1:].numel() ** -0.5) for one in constants]
    low, traced, high = (
        [made(one, sizes) for one in shapes]
        for sizes in ({n: r[0] for n, r in ranges.items()}, calls[0], {n: r[1] for n, r in ranges.items()})
    )
    spans = [
        {axis: ends for axis, ends in enumerate(zip(a.shape, b.shape, strict=True)) if ends[0] != ends[1]}
        for a, b in zip(low, high, strict=True)
    ]
    graph = graph_of(function, *traced, constants=constants, ranges=dict(enumerate(spans)))
    names, plan, session = planned(graph, device, target)
    assert plan.range is not None
    for sizes in calls:
        inputs = [made(one, sizes) for one in shapes]
        exact = function(*(t.float() if t.is_floating_point() else t for t in (*inputs, *constants)))
        exact = exact if isinstance(exact, tuple) else [exact]
        for got, expected, fake in zip(session(inputs), exact, ir.value(ir.outputs(graph)), strict=True):
            assert got.dtype == fake.dtype and got.is_contiguous()
            if got.is_floating_point():
                assert_near(got.float(), expected.float(), 2e-3)
            else:
                assert torch.equal(got, expected)
    return names, plan, session
