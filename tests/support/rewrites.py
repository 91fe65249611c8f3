"""Running passes on small graphs, and comparing what comes out with the function that was traced."""

import torch
from torch.utils._pytree import tree_leaves

from porosx import PorosOptions, ir
from porosx.ir import aliasing
from porosx.passes.manager import PassContext, run_passes
from tests.support.graphs import graph_of


def context_of(samples=(), engine="torch", **options):
    return PassContext(PorosOptions(**options), torch.device("cpu"), engine=engine, samples=samples)


def rewritten(graph, *passes, **settings):
    return run_passes(graph, passes, context_of(**settings))[0]


def ops(graph):
    """The names of a graph's ops on tensors, in order, with any in-place underscore."""
    found = (node for node in ir.calls(graph) if isinstance(node.target, ir.OpOverload))
    return [node.target._schema.name.split("::")[1] for node in found if not ir.is_scalar(node)]


def nodes(graph, name):
    return [node for node in ir.calls(graph) if ir.op_name(node) == f"aten::{name}"]


def keep(graph, name):
    for node in nodes(graph, name):
        node.meta["keep"] = "the test says so"
    return graph


def sharing(tensors):
    """The pairs of positions at which tensors share memory."""
    storages = [aliasing.storage(one) for one in tensors if isinstance(one, torch.Tensor)]
    return {(i, j) for j, one in enumerate(storages) for i in range(j) if storages[i] == one}


def run(graph, *inputs):
    """A graph's outputs. Each op must give the type, and any static shape, that its fake value has."""

    def step(node, args, kwargs):
        result = node.target(*args, **kwargs)
        real = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        for tensor, fake in zip(real, ir.tensors(node), strict=True):
            assert (tensor.dtype, tensor.device) == (fake.dtype, fake.device), node.format_node()
            assert not ir.is_static(fake) or tensor.shape == fake.shape, node.format_node()
        return result

    with torch.no_grad():
        return ir.execute(graph, inputs, step)


def assert_same(graph, function, *inputs, constants=(), **tolerances):
    """The graph gives the function's outputs and leaves the same in its inputs.

    Its outputs are views of the same inputs, and share no other memory that the function's do not.
    """
    ours, theirs = ([tensor.clone() for tensor in inputs] for _ in range(2))
    found = run(graph, *ours)
    with torch.no_grad():
        expected = tree_leaves(function(*theirs, *constants))
    torch.testing.assert_close([*found, *ours], [*expected, *theirs], equal_nan=True, **tolerances)
    now, before = sharing([*ours, *found]), sharing([*theirs, *expected])
    assert now <= before and all(first >= len(inputs) for first, _ in before - now)


def checked(passes, function, *inputs, constants=(), ranges=None, **settings):
    """The graph of a function after some passes, once it has been shown to compute the same."""
    originals = [tensor.clone() for tensor in constants]
    graph = rewritten(graph_of(function, *inputs, constants=constants, ranges=ranges), *passes, **settings)
    assert_same(graph, function, *inputs, constants=constants, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(list(constants), originals, rtol=0, atol=0)
    return graph


def module_graph(module, *inputs, ranges=None):
    """The graph of a module in eval mode, with its parameters and buffers as constants."""
    held = dict(module.eval().named_parameters()) | dict(module.named_buffers())

    def call(*tensors):
        weights = dict(zip(held, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(module, weights, tensors[: len(inputs)])

    return graph_of(call, *inputs, constants=list(held.values()), ranges=ranges)
