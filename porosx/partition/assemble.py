"""The graph that a call runs: PyTorch's ops, with an `engine_call` for each lowered segment."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.partition.extract import Piece, SizeOf
from porosx.partition.segments import Group, Partitioner
from porosx.partition.sizes import read_size

aten = torch.ops.aten


def assemble(
    partitioner: Partitioner, steps: Sequence[Group | Piece], device: torch.device
) -> fx.GraphModule:
    """`steps` are in execution order: a `Group` stays in PyTorch, and a `Piece` goes to an engine."""
    return _Assembler(partitioner, device).run(steps)


class _Assembler:
    def __init__(self, partitioner: Partitioner, device: torch.device) -> None:
        self._whole = partitioner.graph
        self._sizes = partitioner.sizes
        self._memory = memory = partitioner.memory
        self._device = device
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, Any] = {}
        self._attributes: dict[str, torch.Tensor] = {}
        ops = list(ir.calls(self._whole))
        self._exact_strides = bool(memory.raw) or any(
            memory.is_pinned_view(node) and node.target is not aten.copy_.default for node in ops
        )

    def run(self, steps: Sequence[Group | Piece]) -> fx.GraphModule:
        for node in ir.placeholders(self._whole):
            self._copies[node] = self._graph.node_copy(node)
        engines = 0
        for step in steps:
            if isinstance(step, Piece):
                self._add_engine(engines, step)
                engines += 1
            else:
                for node in step.nodes:
                    self._add_op(node)
        self._add_outputs()
        return fx.GraphModule(self._attributes, self._graph)

    def _copy_of(self, used: fx.Node) -> Any:
        if used in self._sizes:
            return self._sizes.rebuild(used, self._graph, self._copies, lambda home: self._size(*home))
        if used not in self._copies:
            self._attributes[str(used.target)] = ir.attribute(used)
            self._copies[used] = self._graph.node_copy(used)
        return self._copies[used]

    def _size(self, tensor: fx.Node, axis: int) -> fx.Node:
        return read_size(self._graph, self._copy_of(tensor), axis)

    def _call(self, value: Any, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(op, args, kwargs)
        node.meta["val"] = value
        return node

    def _add_op(self, node: fx.Node) -> None:
        copy = self._copies[node] = self._graph.node_copy(node, self._copy_of)
        # Strides behind an engine are not those that were traced, and `view` refuses what it cannot alias.
        views = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}
        if node.target in views and not self._memory.is_pinned_view(node):
            copy.target = views[node.target]

    def _add_engine(self, index: int, piece: Piece) -> None:
        inputs = []
        for source, placeholder in zip(piece.inputs, ir.placeholders(piece.graph), strict=True):
            if isinstance(source, SizeOf):
                options = {"dtype": torch.float32, "device": self._device}
                size = [self._size(*source)]
                inputs.append(self._call(placeholder.meta["val"], aten.empty.memory_format, size, **options))
            else:
                inputs.append(self._copy_of(source))
        results = self._call(ir.value(list(piece.outputs)), ir.engine_call, index, inputs)
        results.meta["segment"] = piece.nodes[0].meta.get("segment")
        for position, node in enumerate(piece.outputs):
            result = self._call(node.meta["val"], operator.getitem, results, position)
            self._copies[node] = self._restride(result) if self._exact_strides else result

    def _restride(self, node: fx.Node) -> fx.Node:
        """An engine's dense result, laid out in the order that PyTorch's would have."""
        value = node.meta["val"]
        order = list(value.dim_order())
        if order == sorted(order):
            return node
        permuted = value.permute(order)
        moved = self._call(permuted, aten.permute.default, node, order)
        dense = self._call(permuted, aten.contiguous.default, moved)
        return self._call(value, aten.permute.default, dense, [order.index(axis) for axis in sorted(order)])

    def _add_outputs(self) -> None:
        groups = self._memory.groups
        constant = {groups.get(node) for node in self._whole.graph.nodes if ir.is_constant(node)} - {None}

        def owned(node: fx.Node) -> Any:
            """A caller that writes to an output must not reach the weights."""
            copy: Any = self._copy_of(node)
            is_item = isinstance(copy, fx.Node) and ir.is_getitem(copy)
            from_engine = is_item and copy.args[0].target is ir.engine_call
            if groups.get(node) in constant and not from_engine:
                return self._call(node.meta["val"], aten.clone.default, copy)
            return copy

        self._graph.output(tuple(fx.node.map_arg(ir.outputs(self._whole), owned)))
