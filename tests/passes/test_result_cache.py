"""A cached result on symbolic sizes is the one that the op would have given."""

import torch

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.fake_tensors import TensorMetadata, as_exprs
from porosx.ir.result_cache import ResultCache
from tests.support.graphs import graph_of

aten = torch.ops.aten


def graph():
    inputs = [torch.ones(rows, 4, dtype=torch.int64) for rows in (5, 5, 7)]
    return graph_of(lambda *given: given, *inputs, ranges={0: {0: (2, 9)}, 2: {0: (2, 9)}})


def results(module):
    """Calls that differ in one thing each, all made twice."""
    memory, nodes = {}, []
    for source in ir.placeholders(module) * 2:
        add = lambda op, *args: nodes.append(ir.add_call(module, op, *args)) or nodes[-1]  # noqa: E731
        rows = ir.add_call(module, aten.sym_size.int, source, 0)
        for x in (source, add(aten.t.default, source), add(aten.slice.Tensor, source, 1, 1, 3)):
            for y in (x, add(aten.slice.Tensor, source, 1, 2, 4)):
                add(aten.reshape.default, y, [rows, 2, -1])
                add(aten.select.int, y, 1, 1)
            for factor in (2, 2.0, x):
                add(aten.mul.Tensor, x, factor)
            assert (add(aten.contiguous.default, x).meta["val"] is x.meta["val"]) == (x is source)
    return [
        (
            as_exprs(TensorMetadata.of(one, symbolic=True)),
            memory.setdefault(aliasing.storage(one), len(memory)),
        )
        for one in ir.value(nodes)
    ]


def test_layouts_and_shared_memory_are_as_without_it(monkeypatch):
    runs, call, module = [], ResultCache.call, graph()

    def counting(self, op, args, kwargs, run):
        return call(self, op, args, kwargs, (lambda: runs.append(op) or run()) if self._symbolic else run)

    monkeypatch.setattr(ResultCache, "call", counting)
    with ir.caching_results(module):
        results(module)
        runs.clear()
        cached = results(module)
    assert set(runs) == {aten.sym_size.int} and "results" not in module.meta
    assert cached == results(module)


def test_a_size_that_depends_on_data_is_new_each_time():
    module = graph()
    with ir.caching_results(module):
        masks = [ir.add_call(module, aten.gt.Scalar, ir.placeholders(module)[0], 0) for _ in range(2)]
        first, second = (ir.add_call(module, aten.nonzero.default, mask).meta["val"] for mask in masks)
    assert as_exprs(first.shape) != as_exprs(second.shape)
