"""Graphs for the tests of single stages, made without the capture stage."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves

from porosx import ir
from porosx.calls.signature import ShapeRange


def graph_of(function, *inputs, constants=(), ranges=None):
    """The graph of `function(*inputs, *constants)`. `ranges` is {input index: {axis: (min, max)}}."""
    mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False))
    ranges = ranges or {}

    def fake(index, tensor):
        kinds = [
            DimDynamic.DYNAMIC if d in ranges.get(index, {}) else DimDynamic.STATIC
            for d in range(tensor.ndim)
        ]
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        return mode.from_tensor(dense, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))

    with _config.patch(backed_size_oblivious=True), torch.no_grad():
        fakes = [fake(index, tensor) for index, tensor in enumerate([*inputs, *constants])]
        flat = lambda *args: tuple(tree_leaves(function(*args)))  # noqa: E731
        graph = make_fx(flat, tracing_mode="symbolic", pre_dispatch=True)(*fakes)

    for index, node in enumerate(ir.placeholders(graph)):
        if index >= len(inputs):
            with graph.graph.inserting_after(node):
                node.replace_all_uses_with(ir.add_constant(graph, constants[index - len(inputs)]))
            graph.graph.erase_node(node)
        elif index in ranges:
            shape = tuple(inputs[index].shape)
            low, high = (
                tuple(ranges[index].get(d, (n, n))[end] for d, n in enumerate(shape)) for end in (0, 1)
            )
            node.meta["range"] = ShapeRange(low, shape, high)
    for node in ir.calls(graph):
        node.meta.setdefault("val", None)
        if isinstance(node.target, ir.OpOverload) and not ir.is_scalar(node):
            node.meta["origin"] = ir.Origin(ir.op_name(node))
    graph.recompile()
    return graph
