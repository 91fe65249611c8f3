"""The fewest segments that can run one after another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby

import networkx as nx
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.aliasing import PinnedMemory
from porosx.partition.sizes import SizeArithmetic
from porosx.partition.support import Fallback, why_not

DEFAULT_THRESHOLD = 10


@dataclass
class Group:
    """Ops that run together, in order, each `getitem` right after its op."""

    nodes: list[fx.Node]
    lowered: bool
    fallbacks: dict[fx.Node, Fallback] = field(default_factory=dict)


def count_ops(nodes: Collection[fx.Node]) -> int:
    """How many of the model's own ops the nodes stand for."""
    return len({ir.origin(node) for node in nodes if not ir.is_getitem(node)} - {None})


class Partitioner:
    """Holds a graph's dependencies, so that it can be cut again as ops are refused."""

    def __init__(
        self, graph: fx.GraphModule, supports: Callable[[fx.Node], str | None], threshold: int = -1
    ) -> None:
        self.graph = graph
        self.sizes = SizeArithmetic(graph)
        self.memory = PinnedMemory(graph)
        self._threshold = threshold
        self._ops = list(self._ordered_ops())
        self.dag = self._dependencies()
        """An edge with `data=True` carries a tensor; the others only fix an order."""
        self._fallbacks = {
            node: fallback
            for node in self._ops
            if not ir.is_getitem(node) and (fallback := why_not(node, supports, self.sizes, self.memory))
        }

    def _ordered_ops(self) -> Iterator[fx.Node]:
        def with_items(node: fx.Node) -> Iterator[fx.Node]:
            yield node
            for user in node.users:
                if ir.is_getitem(user):
                    yield from with_items(user)

        for node in ir.calls(self.graph):
            if node not in self.sizes and not ir.is_getitem(node):
                yield from with_items(node)

    def _dependencies(self) -> nx.DiGraph:
        dag = nx.DiGraph()
        dag.add_nodes_from(self._ops)
        groups = self.memory.groups
        last_effect = None
        last_write: dict[int, fx.Node] = {}
        readers: dict[int, list[fx.Node]] = defaultdict(list)
        for node in [*self._ops, self.graph.graph.output_node()]:
            before = []
            for group in {
                groups[used] for used in node.all_input_nodes if used in groups
            } & self.memory.written:
                before.append(last_write.get(group))
                readers[group].append(node)
            if node.op == "call_function" and aliasing.has_effect(node):
                before.append(last_effect)
                last_effect = node
                for group in {groups[target] for target in aliasing.written(node)}:
                    before += readers.pop(group, [])
                    last_write[group] = node
            dag.add_edges_from((other, node) for other in before if other not in (None, node))
            for used in node.all_input_nodes:
                for source in self.sizes.sources(used) if used in self.sizes else (used,):
                    if source.op == "call_function":
                        dag.add_edge(source, node, data=True)
        return dag

    def partition(
        self, refused: Mapping[fx.Node, Fallback] | None = None, cuts: Collection[fx.Node] = ()
    ) -> list[Group]:
        """The groups in execution order. `refused` ops stay in PyTorch; a new engine starts at `cuts`."""
        fallbacks = {**self._fallbacks, **(refused or {})}
        groups = [
            self._apply_threshold(Group(part, True)) if lowered else Group(part, False)
            for lowered, nodes in self._levels(fallbacks)
            for part in _split(nodes, cuts if lowered else ())
        ]
        merged: list[Group] = []
        for lowered, run in groupby(groups, key=lambda group: group.lowered):
            if lowered:
                merged += run
                continue
            joined = Group([], False)
            for group in run:
                joined.nodes += group.nodes
                joined.fallbacks |= group.fallbacks | {n: fallbacks[n] for n in group.nodes if n in fallbacks}
            merged.append(joined)
        return merged

    def _levels(self, fallbacks: Collection[fx.Node]) -> list[tuple[bool, list[fx.Node]]]:
        """Each op at the earliest level that its inputs allow: PyTorch on even ones, the engine on odd.

        A level is then never higher than the longest alternating path to it, and no partition can do better.
        """
        level: dict[fx.Node, int] = {}
        members = defaultdict(list)
        for node in self._ops:
            if ir.is_getitem(node):
                level[node] = level[node.all_input_nodes[0]]
            else:
                earliest = max((level[other] for other in self.dag.predecessors(node)), default=0)
                level[node] = earliest + (earliest % 2 != (node not in fallbacks))
            members[level[node]].append(node)
        return [(number % 2 == 1, members[number]) for number in sorted(members)]

    def _apply_threshold(self, group: Group) -> Group:
        threshold = self._threshold
        if threshold == -1:
            threshold = 0 if any(map(ir.is_product, group.nodes)) else DEFAULT_THRESHOLD
        count = count_ops(group.nodes)
        if count > threshold:
            return group
        small = Fallback(
            f"its segment has {count} op{'s' * (count != 1)}, not above unconst_ops_thres ({threshold})",
            "set unconst_ops_thres=0 to lower every segment",
        )
        return Group(group.nodes, False, dict.fromkeys(group.nodes, small))


def _split(nodes: list[fx.Node], cuts: Collection[fx.Node]) -> list[list[fx.Node]]:
    parts: list[list[fx.Node]] = []
    for node in nodes:
        if not parts or node in cuts:
            parts.append([])
        parts[-1].append(node)
    return parts
