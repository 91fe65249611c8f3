"""An op that the engine lacks → simpler ops, where the engine has every one of them.

Valid for pure, deterministic ops whose decomposition is the same at every size in the range. An op whose
decomposition would leave anything in PyTorch stays whole: one fallback costs less than several.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.decompositions import Size, TensorKind, candidates, record, size_bounds
from porosx.passes.editing import same_sizes
from porosx.passes.manager import PassContext
from porosx.passes.mark_ranges import mark_ranges
from porosx.utils.compat import is_contiguous_or_false, size_oblivious

MAX_DEPTH = 8
MAX_NODES = 400
"""A longer decomposition is an unrolled loop, which is slower to build than it is worth."""


def decompose(graph: fx.GraphModule, context: PassContext) -> None:
    mark_ranges(graph, context)
    declined = [
        node
        for node in ir.calls(graph)
        if _is_tensor_op(node) and not node.meta.get("keep") and context.supports(node)
    ]
    if not declined:
        return
    groups = aliasing.alias_groups(graph)
    written = {groups[one] for node in ir.calls(graph) for one in aliasing.written(node)}
    decomposer = _Decomposer(graph, context)
    with size_oblivious():
        for node in declined:
            if groups[node] not in written:  # A view of memory that is written must stay a view.
                decomposer.replace(node)


def _is_tensor_op(node: fx.Node) -> bool:
    return not node._erased and isinstance(node.target, ir.OpOverload) and bool(ir.tensors(node))


class _Decomposer:
    def __init__(self, graph: fx.GraphModule, context: PassContext) -> None:
        self.graph = graph
        self.supports = context.supports
        self.recordings: dict[tuple[str, int], fx.Graph | None] = {}
        self.hopeless: set[tuple[Any, ...]] = set()

    def replace(self, node: fx.Node, within: tuple[str, ...] = ()) -> bool:
        """Replace `node` by supported ops, or leave the graph as it was."""
        op, used = node.target, _used_results(node)
        assert isinstance(op, ir.OpOverload)
        call = _schema_order(node)
        kinds = None if aliasing.has_effect(node) or not used else self._kinds(call)
        if kinds is None:
            return False
        form = repr((op, kinds))
        case = (form, *(index for _, index in used), *map(ir.is_constant, node.all_input_nodes))
        if form in within or len(within) == MAX_DEPTH or case in self.hopeless:
            return False
        for rank, function in enumerate(candidates(op, ir.tensors(node)[0].dtype)):
            if (form, rank) not in self.recordings:
                self.recordings[form, rank] = record(function, *kinds)
            recording = self.recordings[form, rank]
            if recording is None or len(recording.nodes) > MAX_NODES:
                continue
            if self._splice(node, call, recording, used, (*within, form)):
                return True
        if not within:
            self.hopeless.add(case)
        return False

    def _splice(
        self,
        node: fx.Node,
        call: Any,
        recording: fx.Graph,
        used: list[tuple[fx.Node, int]],
        within: tuple[str, ...],
    ) -> bool:
        graph, start = self.graph.graph, node.prev
        try:
            with graph.inserting_before(node):
                results = self._replay(node, call, recording, [index for _, index in used])
                results = [self._like(old, new, node) for (old, _), new in zip(used, results, strict=True)]
                # A user of the results, so that it follows them as they are replaced in their turn.
                holder = graph.call_function(tuple, (results,))
        except (RuntimeError, ValueError, TypeError, IndexError):
            accepted = False
        else:
            accepted = all(
                not aliasing.has_effect(new) and (self.supports(new) is None or self.replace(new, within))
                for new in list(_between(start, holder))
                if _is_tensor_op(new)
            )
        if not accepted:
            for new in reversed(list(_between(start, node))):
                graph.erase_node(new)
            return False
        finals: Any = holder.args[0]
        for (old, _), new in zip(used, finals, strict=True):
            old.replace_all_uses_with(new)
        for spent in (holder, *list(node.users), node):
            graph.erase_node(spent)
        return True

    def _replay(self, node: fx.Node, call: Any, recording: fx.Graph, wanted: list[int]) -> list[fx.Node]:
        """The steps of a recording that the wanted results need, on the arguments of `node`."""
        results: Any = recording.output_node().args[0]
        needed = {results[index] for index in wanted}
        for step in reversed(recording.nodes):
            if step in needed:
                needed.update(step.all_input_nodes)
        given: list[fx.Node] = []
        fx.node.map_arg(call, given.append)
        given = [arg for arg in given if not isinstance(_static_value(arg.meta["val"]), int | float)]
        made = dict(zip((s for s in recording.nodes if s.op == "placeholder"), given, strict=True))
        for step in recording.nodes:
            if step.op == "call_function" and step in needed:
                args, kwargs = fx.node.map_arg((step.args, step.kwargs), made.__getitem__)
                made[step] = ir.add_call(self.graph, step.target, *args, like=node, **kwargs)
                if ir.is_scalar(made[step]) or ir.is_getitem(step):
                    made[step].meta.pop("origin", None)
        return [made[results[index]] for index in wanted]

    def _like(self, old: fx.Node, new: fx.Node, node: fx.Node) -> fx.Node:
        """`new`, checked against `old`, and copied where it would share memory that `old` does not."""
        was, now = old.meta["val"], new.meta["val"]
        if not same_sizes(was.shape, now.shape) or (was.dtype, was.device) != (now.dtype, now.device):
            raise ValueError("the decomposition gives another shape or type")
        inputs = {aliasing.storage(tensor) for arg in node.all_input_nodes for tensor in ir.tensors(arg)}
        shared = aliasing.storage(now) in inputs and aliasing.storage(was) not in inputs
        if shared or (is_contiguous_or_false(was) and not is_contiguous_or_false(now)):
            clone = torch.ops.aten.clone.default
            return ir.add_call(self.graph, clone, new, like=node, memory_format=torch.contiguous_format)
        return new

    def _kinds(self, call: Any) -> Any:
        """The arguments with each node replaced by all that a decomposition may know of it."""
        sizes: dict[Any, Size] = {}

        def size(number: Any) -> Any:
            if not isinstance(number := _static_value(number), torch.SymInt):
                return number
            expression = number.node.expr
            if expression not in sizes:
                sizes[expression] = Size(len(sizes), *size_bounds(self.graph, number))
            return sizes[expression]

        def kind(arg: fx.Node) -> Any:
            value = _static_value(arg.meta["val"])
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                return TensorKind(tuple(map(size, value.shape)), value.dtype, value.device)
            if isinstance(value, torch.SymInt | int | float):
                return size(value)
            raise NotImplementedError

        try:
            return fx.node.map_arg(call, kind)
        except NotImplementedError:
            return None


def _static_value(value: Any) -> Any:
    """A symbolic size that can take only one value, as that value."""
    return int(value) if isinstance(value, torch.SymInt) and value.node.expr.is_number else value


def _schema_order(node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional arguments in full, and the keyword-only ones that were given."""
    assert isinstance(node.target, ir.OpOverload)
    named = {argument.name for argument in node.target._schema.arguments if argument.kwarg_only}
    positional = tuple(value for name, value in ir.arguments(node).items() if name not in named)
    return positional, {name: value for name, value in node.kwargs.items() if name in named}


def _used_results(node: fx.Node) -> list[tuple[fx.Node, int]]:
    """The nodes that stand for an op's results, with their positions. Empty if it is used as a whole list."""
    if isinstance(node.meta["val"], torch.Tensor):
        return [(node, 0)]
    if not all(ir.is_getitem(user) for user in node.users):
        return []
    return [(user, user.args[1]) for user in node.users if user.users]  # type: ignore[misc]


def _between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while (first := first.next) is not last:
        yield first
