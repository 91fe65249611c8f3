"""What a model's own code asks about its tensors, besides shapes and values.

Questions from torch's own layers do not count: they only choose between kernels.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.assumptions import Assumptions
from porosx.capture.location import is_users
from porosx.ir.aliasing import storage, written

_ASSUMED = {
    "is_contiguous": "contiguous",
    "stride": "strides",
    "dim_order": "strides",
    "storage_offset": "offset",
    **dict.fromkeys(("requires_grad", "grad_fn", "is_leaf", "grad", "retains_grad"), "detached"),
    "is_inference": "no_inference",
}
MEMORY_READS = frozenset(
    {"data_ptr", "const_data_ptr", "untyped_storage", "storage", "is_set_to", "is_shared", "is_pinned"}
    | {"_base", "_is_view", "_version", "_cdata", "is_conj", "is_neg"}
)
"""A fake tensor has no answer to these that holds for any real one."""
_RELAYS = (torch.overrides.__file__, torch.Tensor.dim_order.__code__.co_filename)


def name_of(function: Any) -> str:
    """The name of a method, or of the property that a torch function mode is given the getter of."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def called_by_user(frame: types.FrameType | None) -> bool:
    """Whether the model's own code made the call that has reached a torch function mode from `frame`."""
    while frame is not None and frame.f_code.co_filename in _RELAYS:
        frame = frame.f_back
    return frame is not None and is_users(frame.f_code.co_filename)


class TensorReads:
    """The traced tensors whose layout or autograd state the model has read."""

    def __init__(self) -> None:
        self._nodes: dict[str, set[fx.Node]] = defaultdict(set)
        self._made_dense: list[tuple[fx.Node, bool]] = []

    @staticmethod
    def covers(name: str) -> bool:
        return name in _ASSUMED

    def add(self, name: str, node: fx.Node, has_arguments: bool) -> None:
        kind = _ASSUMED[name]
        # Only an input's own contiguity or offset is settled by less than all its strides.
        if kind in ("contiguous", "offset") and (has_arguments or node.op != "placeholder"):
            self._nodes["strides"].add(node)
        self._nodes[kind].add(node)

    def add_no_copy(self, node: fx.Node, has_arguments: bool) -> None:
        """`contiguous` has returned its argument, which leaves no op. With other strides it would copy."""
        self._made_dense.append((node, has_arguments))

    def _add_written_inputs(self, graph: fx.Graph) -> None:
        """Only a write tells an input from its copy."""
        given = {storage(t) for node in graph.find_nodes(op="placeholder") for t in ir.tensors(node)}
        shared = [one for one in self._made_dense if given & set(map(storage, ir.tensors(one[0])))]
        targets = (one for node in (graph.nodes if shared else ()) for one in written(node))
        changed = {storage(tensor) for target in targets for tensor in ir.tensors(target)}
        for node, has_arguments in shared:
            if changed & set(map(storage, ir.tensors(node))):
                self.add("is_contiguous", node, has_arguments)

    def assumptions(self, graph: fx.Graph) -> Assumptions:
        """Layout and `requires_grad` pass from op to op, so a read counts for each input behind it."""
        self._add_written_inputs(graph)
        inputs = graph.find_nodes(op="placeholder")
        found: dict[str, Any] = {}
        for kind, nodes in self._nodes.items():
            behind = _ancestors(nodes)
            places = tuple(index for index, node in enumerate(inputs) if node in behind)
            found[kind] = True if kind == "no_inference" else places
        return Assumptions(**found)


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not ir.is_scalar(node):
            found.add(node)
            pending += node.all_input_nodes
    return found
