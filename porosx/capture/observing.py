"""What a model's own code asks about its tensors, besides shapes and values.

Questions from torch's own layers do not count: they only choose between kernels.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.assumptions import Assumptions
from porosx.calls.attributes import ANY
from porosx.capture.handlers import may_catch
from porosx.capture.location import is_users, past_standard_library
from porosx.capture.objects import is_local
from porosx.capture.reads import compares_identity
from porosx.capture.tracing import Tracer
from porosx.utils.compat import FakeTensor

_ASSUMED = {
    "is_contiguous": "contiguous",
    "stride": "strides",
    "dim_order": "strides",
    "_debug_has_internal_overlap": "strides",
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


def caller_of(frame: types.FrameType) -> types.FrameType:
    """Where the call was made that has reached a torch function mode from `frame`."""
    while frame.f_back is not None and frame.f_code.co_filename in _RELAYS:
        frame = frame.f_back
    return frame


def called_by_user(frame: types.FrameType) -> bool:
    return is_users(caller_of(frame).f_code.co_filename)


def asks_identity(frame: types.FrameType) -> bool:
    """Whether the user's own function that makes a call has an `is`, as in `x.contiguous() is x`."""
    code = caller_of(frame).f_code
    return is_local(code.co_filename) and compares_identity(code)


def is_tried(frame: types.FrameType) -> bool:
    """Whether the traced model may catch the error of a call that is made in `frame`."""
    return may_catch(frame, Tracer.record.__code__)


class _Attributes(dict[str, Any]):
    """A fake's `__dict__`, as `vars` gives it. The model's code sees only what it has set itself."""

    def __init__(self, fake: torch.Tensor, on_read: Callable[[], None]) -> None:
        super().__init__(vars(fake))
        self.hidden, self.on_read = set(vars(fake)), on_read


def _as_the_model_sees(name: str) -> Callable[..., Any]:
    def method(table: _Attributes, *args: Any) -> Any:
        if not is_users(past_standard_library(sys._getframe(1)).f_code.co_filename):
            return getattr(dict, name)(table, *args)
        table.on_read()
        return getattr({key: one for key, one in dict.items(table) if key not in table.hidden}, name)(*args)

    return method


for _name in (
    *("get", "keys", "values", "items", "copy", "__getitem__", "__contains__", "__iter__", "__len__"),
    *("__eq__", "__ne__", "__or__", "__ror__", "__repr__"),
):
    setattr(_Attributes, _name, _as_the_model_sees(_name))


class TensorReads:
    """The traced tensors whose layout or autograd state the model has read."""

    def __init__(self) -> None:
        self._nodes: dict[str, set[fx.Node]] = defaultdict(set)
        self._attributes: set[str] = set()

    @staticmethod
    def covers(name: str) -> bool:
        return name in _ASSUMED or name == "__dir__"

    def add(self, name: str, node: fx.Node, has_arguments: bool) -> None:
        if name == "__dir__":
            return self._attributes.add(ANY)
        kind = _ASSUMED[name]
        # Only an input's own contiguity or offset is settled by less than all its strides.
        if kind in ("contiguous", "offset") and (has_arguments or node.op != "placeholder"):
            self._nodes["strides"].add(node)
        self._nodes[kind].add(node)

    @contextlib.contextmanager
    def noting_attributes(self, inputs: Sequence[torch.Tensor]) -> Iterator[None]:
        """Those that the model looks for on an input, as in `getattr(x, "scale", 1)`. A fake has none."""

        def lacking(tensor: torch.Tensor, name: str) -> Any:
            file = past_standard_library(sys._getframe(1)).f_code.co_filename
            # An op that returns its argument, as `to` may, gives that another node, but not another identity.
            if not name.startswith("__") and is_users(file) and any(tensor is one for one in inputs):
                self._attributes.add(name)
            return object.__getattribute__(tensor, name)

        for one in inputs:
            one.__dict__ = _Attributes(one, functools.partial(self._attributes.add, ANY))
        FakeTensor.__getattr__ = lacking  # type: ignore[attr-defined]
        try:
            yield
        finally:
            del FakeTensor.__getattr__  # type: ignore[attr-defined]
            for one in inputs:
                one.__dict__ = dict(dict.items(vars(one)))

    def assumptions(self, graph: fx.Graph) -> Assumptions:
        """Layout and `requires_grad` pass from op to op, so a read counts for each input behind it."""
        inputs = graph.find_nodes(op="placeholder")
        found: dict[str, Any] = {}
        for kind, nodes in self._nodes.items():
            behind = _ancestors(nodes)
            places = tuple(index for index, node in enumerate(inputs) if node in behind)
            found[kind] = True if kind == "no_inference" else places
        return Assumptions(**found, attributes=tuple(sorted(self._attributes)))


def _ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found and not ir.is_scalar(node):
            found.add(node)
            pending += node.all_input_nodes
    return found
