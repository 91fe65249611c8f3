"""View replay: results that share memory in the model are taken again from their base after each call.

Engines and CUDA graphs return each result in memory of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.ir.aliasing import storage
from porosx.runtime.bindings import use_bindings

aten = torch.ops.aten
# The base may come back in other strides than were traced, and `view` refuses what it cannot alias.
_ANY_STRIDES: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
}
_MAY_COPY = {f"aten::{name}" for name in ("reshape", "reshape_as", "flatten", "ravel", "contiguous", "to")}


def as_function(views: fx.GraphModule) -> Callable[..., Any]:
    """What `split_views` gave, made quick to call."""
    if any(node.op == "get_attr" for node in views.graph.nodes):  # State may be replaced in the module.
        return views.forward
    graph = fx.Graph()
    graph.output(graph.graph_copy(views.graph, {}))
    return fx.GraphModule({}, use_bindings(graph)).forward


def unread_outputs(views: fx.GraphModule | None, inputs: int) -> set[int]:
    """The places of the graph's outputs that `views` takes again from their base."""
    return (
        {at for at, node in enumerate(ir.placeholders(views)[inputs:]) if not node.users} if views else set()
    )


def split_views(graph: fx.GraphModule) -> fx.GraphModule | None:
    """A function from a captured graph's inputs and outputs to its results; None if none share memory.

    `graph` gains outputs, at the end, for the bases and sizes that it did not return.
    """
    results = ir.outputs(graph)
    groups: dict[int, list[int]] = defaultdict(list)
    for position, result in enumerate(results):
        if isinstance(result, fx.Node) and isinstance(result.meta["val"], torch.Tensor):
            groups[storage(result.meta["val"])].append(position)
    bases = {memory: _base([results[at] for at in places]) for memory, places in groups.items()}
    if not any(bases.values()):
        return None
    replay = _Replay(graph)
    rebuilt = [replay.output(position) for position in range(len(results))]
    for memory, places in groups.items():
        if base := bases[memory]:
            for position, view in zip(
                places, replay.views(base, [results[at] for at in places]), strict=True
            ):
                rebuilt[position] = view
    return replay.finish(rebuilt)


def _parent(node: fx.Node) -> fx.Node | None:
    """The value whose memory a node's result shares."""
    if node.op != "call_function" or aliasing.is_unknown(_op(node)):
        return None
    return next((used for used in _op(node).all_input_nodes if _share(node, used)), None)


def _op(node: fx.Node) -> fx.Node:
    """The node of the op that made a value, which may be one item of its result."""
    return _op(node.all_input_nodes[0]) if ir.is_getitem(node) else node


def _share(a: fx.Node, b: fx.Node) -> bool:
    return not set(map(storage, ir.tensors(a))).isdisjoint(map(storage, ir.tensors(b)))


def _lineage(node: fx.Node) -> list[fx.Node]:
    """From a view to the tensor that owns its memory."""
    chain = [node]
    while parent := _parent(chain[-1]):
        chain.append(parent)
    return chain


def _is_external(node: fx.Node) -> bool:
    return node.op == "placeholder" or bool(node.meta.get("state"))


def _base(results: list[fx.Node]) -> fx.Node | None:
    """What to take results of one memory from: the input or state, else their nearest common ancestor."""
    chains = [_lineage(result) for result in results]
    root = chains[0][-1]
    if any(_changes_metadata(node) for chain in chains for node in chain):
        return None
    if _is_external(root):
        return None if root.op == "placeholder" and set(results) == {root} else root
    common = set(chains[0]).intersection(*chains[1:])
    if len(results) == 1 or not common:
        return None
    # `as_strided` counts from the start of the storage.
    absolute = any(aliasing.reads_layout(node) for chain in chains for node in chain)
    return root if absolute else next(node for node in chains[0] if node in common)


def _changes_metadata(node: fx.Node) -> bool:
    """After an op such as `unsqueeze_`, earlier nodes no longer say what shape their tensor has."""
    ops = (one.target for one in (node, *node.users) if isinstance(one.target, ir.OpOverload))
    return any(torch.Tag.inplace_view in op.tags and op is not aten.detach_.default for op in ops)


class _Replay:
    def __init__(self, source: fx.GraphModule) -> None:
        self._source, self._graph = source, fx.Graph()
        self._outputs = ir.outputs(source)
        self._state: dict[str, torch.Tensor] = {}
        self._given: list[fx.Node] = []
        self._inputs = {node: self._placeholder() for node in ir.placeholders(source)}
        for _ in self._outputs:
            self._placeholder()

    def output(self, position: int) -> fx.Node:
        return self._given[len(self._inputs) + position]

    def views(self, base: fx.Node, results: list[fx.Node]) -> list[fx.Node]:
        chains = [_lineage(result) for result in results]
        steps = [
            node for chain in chains for node in (chain[: chain.index(base)] if base in chain else chain)
        ]
        start = self._value(base)
        if not _is_external(base) and any(map(_depends_on_strides, steps)):
            start = self._restrided(start, base.meta["val"])
        made = {base: start}

        def view(node: fx.Node) -> fx.Node:
            if node not in made:
                made[node] = self._view(node, view)
            return made[node]

        return list(map(view, results))

    def finish(self, results: list[fx.Node]) -> fx.GraphModule:
        self._source.graph.output_node().args = (tuple(self._outputs),)
        self._source.recompile()
        self._graph.output(tuple(results))
        return fx.GraphModule(self._state, self._graph)

    def _view(self, node: fx.Node, view: Any) -> fx.Node:
        if (parent := _parent(node)) is None:  # Another of the model's tensors in the same memory.
            return self._value(node)
        if aliasing.written(_op(node)):
            return view(parent)
        copy = self._graph.node_copy(node, lambda used: (view if _share(node, used) else self._value)(used))
        copy.target, copy.meta = _ANY_STRIDES.get(node.target, node.target), {"val": None}
        return copy

    def _value(self, node: fx.Node) -> fx.Node:
        if node in self._inputs:
            return self._inputs[node]
        if node.meta.get("state"):
            self._state[str(node.target)] = ir.attribute(node)
            return self._graph.node_copy(node)
        if node not in self._outputs:
            self._outputs.append(node)
            self._placeholder()
        return self.output(self._outputs.index(node))

    def _placeholder(self) -> fx.Node:
        with self._graph.inserting_after(self._given[-1] if self._given else None):
            node = self._graph.placeholder(f"value_{len(self._given)}")
        node.meta["val"] = torch.empty(0, device="cpu")  # Nothing is inferred from it.
        self._given.append(node)
        return node

    def _restrided(self, node: fx.Node, traced: torch.Tensor) -> fx.Node:
        """With its axes in the order in memory that PyTorch's result has."""
        order = list(traced.dim_order())
        dense = self._graph.call_function(aten.permute.default, (node, order))
        dense = self._graph.call_function(aten.contiguous.default, (dense,))
        back = [order.index(axis) for axis in sorted(order)]
        return self._graph.call_function(aten.permute.default, (dense, back))


def _depends_on_strides(node: fx.Node) -> bool:
    return node.target in _ANY_STRIDES or ir.op_name(node) in _MAY_COPY or aliasing.reads_layout(node)
