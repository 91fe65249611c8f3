"""Alias analysis: which values of a TorchScript graph may share memory, and which nodes write to them.

TorchScript's own analysis puts every attribute and list element into one set, so a single in-place op
there would make all the weights look mutable.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Container, Hashable, Iterable
from typing import NamedTuple

import networkx as nx

from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.nodes import Graph, Node, Value

Key = tuple[str, str]
_INPUTS = "the caller's arguments"
_CONTAINERS = {"ListType", "DictType", "AnyType"}
_GENERIC = re.compile(r"\bt(Val|Key)?\b|\bDict\b|\bAny\b")
_FOREIGN = ("prim::PythonOp", "prim::CallMethod", "prim::CallFunction")
# These may return their argument or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = re.compile(
    r"aten::(\w*dropout|type_as|einsum|broadcast_tensors|meshgrid|atleast_\dd|as_tensor|sum_to_size|list|"
    r"unsafe_\w+|_unsafe_view|cartesian_prod|to_dense|dequantize|conj_physical|resolve_\w+)$"
)


def attribute_key(node: Node) -> Key:
    """Names the attribute that a GetAttr or SetAttr touches, for all objects of its class at once."""
    return node.inputsAt(0).type().annotation_str, node.s("name")


def holds_container(value: Value) -> bool:
    return not _CONTAINERS.isdisjoint(nodes.kinds(value.type()))


def is_flat_container(value: Value) -> bool:
    inner = (nodes.kinds(part) for part in value.type().containedTypes())
    return value.type().kind() in ("ListType", "DictType") and all(map(_CONTAINERS.isdisjoint, inner))


def is_generic(node: Node) -> bool:
    """Whether an op works on containers of any type, and so passes their items on untouched."""
    return _is_generic(node.schema())


@functools.cache
def _is_generic(schema: str) -> bool:
    return _GENERIC.search(schema.partition("(")[2]) is not None


class _SchemaArgument(NamedTuple):
    name: str
    aliased: bool
    written: bool


@functools.cache
def _parameters(schema: str) -> list[_SchemaArgument] | None:
    parsed = nodes.parse(schema)
    if parsed is None:
        return None
    marks = [(one.name, one.alias_info) for one in parsed.arguments]
    return [_SchemaArgument(name, at is not None, at is not None and at.is_write) for name, at in marks]


def _holds_memory(value: Value) -> bool:
    return not nodes.kinds(value.type()).isdisjoint({"TensorType", *_CONTAINERS})


def _always_false(value: Value) -> bool:
    return value.node().kind() == "prim::Constant" and not value.toIValue()


class AliasAnalysis:
    """A conservative analysis that ignores the order of nodes."""

    def __init__(self, graph: Graph) -> None:
        self._flow = nx.DiGraph()
        self._containers = nx.utils.UnionFind()
        self.tensor_writes: list[tuple[Node, Value]] = []
        self.container_writes: list[tuple[Node, Value]] = []
        for value in filter(_holds_memory, graph.inputs()):
            self._flow.add_edge(_INPUTS, value)
        for node in nodes.walk(graph.nodes()):
            if node.kind() != "prim::Constant":
                self._visit(node)

    def sources(self, value: Value, through: Container[Value] | None = None) -> set[Hashable]:
        """All that a value's tensors may be views of. Two values may alias if they share a source.

        With `through`, the search stops at any value that is not in it.
        """
        found, pending = {value}, [value]
        for step in pending:
            if step in self._flow and (through is None or step in through):
                new = set(self._flow.predecessors(step)) - found
                found |= new
                pending += new
        return found

    def alias_set(self, value: Value | Key) -> Hashable:
        """Equal for values that may be, or hold, the same list or dict."""
        return self._containers[value]

    def _visit(self, node: Node) -> None:
        kind, inputs, outputs = node.kind(), nodes.inputs(node), nodes.outputs(node)
        if kind == "prim::GetAttr":
            self._attribute(attribute_key(node), outputs[0], assigned=False)
        elif kind == "prim::SetAttr":
            self._attribute(attribute_key(node), inputs[1], assigned=True)
        elif kind == "prim::If":
            for block in nodes.blocks(node):
                self._connect(zip(nodes.results(block), outputs, strict=True))
        elif kind == "prim::Loop":
            (body,) = node.blocks()
            carried = list(body.inputs())[1:]
            self._connect(zip(inputs[2:], carried, strict=True))
            self._connect(zip(list(body.outputs())[1:], carried, strict=True))
            self._connect(zip(carried, outputs, strict=True))
        elif (parameters := _parameters(schema := node.schema())) is None:
            self._connect(itertools.product(inputs, outputs))
            if kind in _FOREIGN:
                self.tensor_writes += [(node, value) for value in inputs if _holds_memory(value)]
        else:
            self._operator(node, parameters, _is_generic(schema), inputs, outputs)

    def _operator(
        self,
        node: Node,
        parameters: list[_SchemaArgument],
        generic: bool,
        inputs: list[Value],
        outputs: list[Value],
    ) -> None:
        kind = node.kind()
        shares_all = generic or _UNDECLARED_VIEWS.match(kind)
        given = {parameter.name: value for parameter, value in zip(parameters, inputs, strict=False)}
        for parameter, value in zip(parameters, inputs, strict=False):
            declared = parameter.aliased and kind != "aten::copy"
            declared |= generic and kind.startswith("prim::")
            if declared or (shares_all and not is_flat_container(value)):
                self._connect((value, output) for output in outputs)
            elif shares_all:  # A new list of the same items.
                self._flow.add_edges_from((value, output) for output in filter(_holds_memory, outputs))
            if not parameter.written:
                continue
            if holds_container(value):
                self.container_writes.append((node, value))
                self._connect((other, value) for other in inputs)
            if not (generic and holds_container(value)):
                self.tensor_writes.append((node, value))
        flag = given.get("training", given.get("use_input_stats"))
        if "running_mean" in given and flag is not None and not _always_false(flag):
            self.tensor_writes += [(node, given["running_mean"]), (node, given["running_var"])]

    def _attribute(self, key: Key, value: Value, assigned: bool) -> None:
        if holds_container(value):
            self._containers.union(key, value)
            self._flow.add_edges_from([(key, value), (value, key)])
        elif _holds_memory(value):
            self._flow.add_edge(*((value, key) if assigned else (key, value)))

    def _connect(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        for source, target in pairs:
            if _holds_memory(source) and _holds_memory(target):
                self._flow.add_edge(source, target)
                if holds_container(source) and holds_container(target):
                    # What is put into a list under one name comes out under the other.
                    self._flow.add_edge(target, source)
                    self._containers.union(source, target)
