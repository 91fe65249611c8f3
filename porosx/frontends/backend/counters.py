"""Take out of a Dynamo graph the results that are only arithmetic on its Python numbers.

A sliding-window cache counts its tokens in an `int`. Left in, each count would be compiled for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from porosx import ir
from porosx.ir.arithmetic import ARITHMETIC

Run = Callable[..., Sequence[Any]]


def hoist_counters(graph: fx.GraphModule) -> Callable[[Run], Run]:
    """Edits `graph`, and returns what makes a function with all the results from one with those left."""
    numbers: dict[fx.Node, fx.Node] = {}
    counters = fx.Graph()
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            copy = counters.placeholder(node.name)
            if isinstance(node.meta.get("example_value"), ir.SYMBOLIC):
                numbers[node] = copy
        elif node.target in ARITHMETIC and numbers.keys() >= set(node.all_input_nodes):
            numbers[node] = counters.node_copy(node, numbers.__getitem__)
    results = ir.outputs(graph)
    places = [index for index, one in enumerate(results) if isinstance(one, fx.Node) and one in numbers]
    if not places:
        return lambda run: run
    counters.output([numbers[results[index]] for index in places])
    counters.eliminate_dead_code()
    count = fx.GraphModule({}, counters).forward
    graph.graph.output_node().args = (tuple(one for at, one in enumerate(results) if at not in places),)
    for node in reversed(numbers):
        if node.op != "placeholder" and not node.users:
            graph.graph.erase_node(node)
    graph.recompile()

    def with_counters(run: Run) -> Run:
        def call(*args: Any) -> tuple[Any, ...]:
            found = list(run(*args))
            for place, number in zip(places, count(*args), strict=True):
                found.insert(place, number)
            return tuple(found)

        return call

    return with_counters
