"""Which values of a graph a pass may treat as plain values, without regard to their memory."""

from __future__ import annotations

import torch
from torch import fx

from porosx.ir import aliasing
from porosx.ir.aliasing import reads_layout


class Memory:
    """The alias groups of a graph as it is when a pass starts. Nodes added later count as plain."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._groups = aliasing.alias_groups(graph)
        self._merged = aliasing.DisjointSets()
        self._pinned: set[int] = set()
        self._foreign: set[int] = set()
        self._external: set[int] = set()
        self._returned = {self._groups[node] for node in graph.graph.output_node().all_input_nodes}
        for node, group in self._groups.items():
            if node.op in ("placeholder", "get_attr"):
                self._external.add(group)
            elif node.op == "call_function":
                touched = node.all_input_nodes[:1] if reads_layout(node) else aliasing.written(node)
                self._pinned.update(self._groups[one] for one in touched)
                if aliasing.is_unknown(node):
                    self._foreign.update(self._groups[one] for one in node.all_input_nodes)

    def is_plain(self, node: fx.Node) -> bool:
        """Whether nothing writes to a value's memory or depends on its layout."""
        return self._groups.get(node) not in self._pinned

    def is_pure(self, node: fx.Node) -> bool:
        """Whether a call gives the same plain value wherever it runs, and does nothing else."""
        return (
            node.op == "call_function"
            and not aliasing.is_unknown(node)
            and not aliasing.has_effect(node)
            and (not self._pinned or all(map(self.is_plain, (node, *node.all_input_nodes))))
        )

    def is_free(self, node: fx.Node) -> bool:
        """Whether a pass may rewrite a call, move it or fuse it with another."""
        return not node.meta.get("keep") and self.is_pure(node)

    def is_returned(self, node: fx.Node) -> bool:
        """Whether an output may share a value's memory."""
        return self._group(node) in self._returned

    def reaches_unknown_op(self, node: fx.Node) -> bool:
        """Whether a custom op, which may count on the strides that the model gave it, reads this memory."""
        return self._group(node) in self._foreign

    def merge(self, node: fx.Node, into: fx.Node) -> bool:
        """Record that `into` replaces `node`, unless an output would come to share memory with
        an input, a constant, the state or another output."""
        old, new = self._group(node), self._group(into)
        if old is None or new is None:
            return old not in self._returned
        if old != new and isinstance(node.meta["val"], torch.Tensor | tuple | list):
            if old in self._returned and (new in self._returned or new in self._external):
                return False
            self._merged.join(old, new)
            for marked in (self._returned, self._foreign, self._external):
                if old in marked:
                    marked.add(new)
        return True

    def _group(self, node: fx.Node) -> int | None:
        return self._merged.find(self._groups.get(node))
