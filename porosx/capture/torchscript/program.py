"""A module's `forward` as one inlined graph, with the static analysis of its attributes and state.

The graph is not frozen: it reads tensors and changing attributes from the module itself, so everything
built from it shares the module's state.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Hashable
from typing import Any

import torch

from porosx import ir
from porosx.calls.signature import Call
from porosx.capture.torchscript import building, nodes
from porosx.capture.torchscript.alias_analysis import AliasAnalysis, Key, attribute_key, holds_container
from porosx.capture.torchscript.nodes import Graph, Node, Value
from porosx.capture.torchscript.objects import EnumMember, ObjectRef
from porosx.errors import InputError
from porosx.utils.compat import tree_leaves

_SETTINGS = {"BoolType", "IntType", "FloatType", "StringType", "NoneType", "OptionalType"}
_NO_GRAD = "torch.autograd.grad_mode.no_grad"
UNSET = torch.empty(0, device="cpu")
"""The value of a tensor variable that a `return` or a `raise` has skipped."""


class ScriptProgram:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self.module = module
        self.root = ObjectRef(module._c)
        self.graph = _inlined(module, "forward")
        # The model's other public methods stay callable, and may change what `forward` reads.
        others = [name for name in module._c._method_names() if name != "forward" and name[0] != "_"]
        graphs = [self.graph, *(_inlined(module, name) for name in others)]
        self._roots = [next(graph.inputs()) for graph in graphs]
        self._assigned: set[Hashable] = set()
        self._find_assignments(graphs)
        for graph in graphs:
            self._fold_settings(graph)
        self._assigned.clear()  # Some were in branches that are now gone.
        self._find_assignments(graphs)
        self._forward_stores()
        self.aliases = AliasAnalysis(self.graph)
        self.state: list[torch.Tensor] = []
        for graph in graphs:
            self._find_writes(graph, self.aliases if graph is self.graph else AliasAnalysis(graph))

    def changes(self, node: Node) -> bool:
        """Whether a GetAttr may give another value from one call to the next."""
        key = attribute_key(node)
        is_object = node.output().type().kind() == "ClassType"
        return key in self._assigned or (key[0] in self._assigned and not is_object)

    def assigns(self, kind: str, name: str) -> bool:
        """Whether a method may change that attribute of the class `kind`, so that no graph fixes it."""
        return (kind, name) in self._assigned or kind in self._assigned

    def is_fixed(self, value: Value) -> bool:
        """Whether a value is the module, or always the same attribute of it."""
        node = value.node()
        if node.kind() == "prim::GetAttr":
            return not self.changes(node) and self.is_fixed(node.input())
        return value in self._roots

    def is_invariant(self, node: Node) -> bool:
        """Whether a node can be recomputed anywhere."""
        kind = node.kind()
        return kind == "prim::Constant" or (kind == "prim::GetAttr" and self.is_fixed(node.output()))

    def resolve(self, value: Value) -> Any:
        """What a fixed value is."""
        if value in self._roots:
            return self.root
        return self.resolve(value.node().input()).get(value.node().s("name"), value.type())

    def arguments(self, call: Call) -> dict[Value, Any]:
        """The graph's inputs for a call, converted as TorchScript converts them."""
        root, *inputs = self.graph.inputs()
        values: dict[Value, Any] = {root: self.root}
        parameters = nodes.forward_schema(self.module).arguments[1:]
        for index, (value, parameter) in enumerate(zip(inputs, parameters, strict=True)):
            if index < len(call.args):
                given = call.args[index]
            elif parameter.name in call.kwargs or parameter.has_default_value():
                given = call.kwargs.get(parameter.name, parameter.default_value)
            else:
                raise InputError(f"the examples give no value for forward's argument {parameter.name!r}")
            values[value] = _converted(given, value.type())
        return values

    def prepare_for_splitting(self) -> None:
        """Make every value fit to cross a region's boundary, and hoist the invariant nodes."""
        graph = self.graph
        for node in graph.findAllNodes("prim::Uninitialized"):
            for use in list(node.output().uses()):
                with graph.insert_point_guard(node):
                    use.user.replaceInput(use.offset, _placeholder(graph, node.output().type()))
            node.destroy()
        for node in reversed([node for node in nodes.walk(graph.nodes()) if self.is_invariant(node)]):
            if node is not (first := next(iter(graph.nodes()))):
                node.moveBefore(first)
        self.aliases = AliasAnalysis(graph)

    def _find_assignments(self, graphs: list[Graph]) -> None:
        for graph in graphs:
            self._assigned.update(map(attribute_key, graph.findAllNodes("prim::SetAttr")))
            for node in graph.findAllNodes("prim::PythonOp"):  # Python may assign anything of an object.
                types = (value.type() for value in node.inputs())
                self._assigned.update(of.annotation_str for of in types if of.kind() == "ClassType")

    def _fold_settings(self, graph: Graph) -> None:
        """Replace attributes such as `training` by their values, and drop the branches that they rule out."""
        for node in graph.findAllNodes("prim::GetAttr"):
            value = node.output()
            if nodes.kinds(value.type()) <= _SETTINGS and self.is_fixed(value):
                with graph.insert_point_guard(node):
                    value.replaceAllUsesWith(graph.insertConstant(self.resolve(value)))
        torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]

    def _forward_stores(self) -> None:
        """Store-to-load forwarding: where `forward` reads back what it has just assigned, use the value."""
        stores = collections.defaultdict(list)
        for node in self.graph.findAllNodes("prim::SetAttr"):
            stores[attribute_key(node)].append(node)
        if not stores or any(map(self.graph.findNode, ("prim::PythonOp", "prim::CallMethod"))):
            return
        for load in self.graph.findAllNodes("prim::GetAttr"):
            if len(stores.get(attribute_key(load), ())) != 1:
                continue
            (store,) = stores[attribute_key(load)]
            owners = store.inputsAt(0), load.input()
            same = all(map(self.is_fixed, owners)) and self.resolve(owners[0]) is self.resolve(owners[1])
            if same and _dominates(store, load):
                load.output().replaceAllUsesWith(store.inputsAt(1))
                load.destroy()

    def _find_writes(self, graph: Graph, aliases: AliasAnalysis) -> None:
        written = set().union(*(aliases.sources(value) for _, value in aliases.tensor_writes))
        edited = {aliases.alias_set(value) for _, value in aliases.container_writes}
        for node in graph.findAllNodes("prim::GetAttr"):
            key: Key = attribute_key(node)
            value = node.output()
            if holds_container(value) and aliases.alias_set(key) in edited:
                self._assigned.add(key)
            if key in written and self.is_fixed(value):
                self.state += [t for t in tree_leaves(self.resolve(value)) if isinstance(t, torch.Tensor)]
            elif key in written:
                self._assigned.add(key)


def _inlined(module: torch.jit.ScriptModule, method: str) -> Graph:
    graph = nodes.inlined(module._c._get_method(method).graph, module._c)
    for node in graph.findAllNodes("prim::SetAttr"):
        if _assigns_itself(node):
            node.destroy()
    for node in graph.findAllNodes("prim::CreateObject"):
        users = [use.user for use in node.output().uses()]
        if node.output().type().annotation_str.endswith(_NO_GRAD) and not any(u.hasUses() for u in users):
            for dead in [*users, node]:  # Compiled models never record gradients anyway.
                dead.destroy()
    return graph


def _assigns_itself(node: Node) -> bool:
    """`self.total += x` writes to the tensor in place, then assigns that same tensor."""
    update = node.inputsAt(1).node()
    if not nodes.is_tensor(node.inputsAt(1)) or ir.out_of_place(update.kind()) == update.kind():
        return False
    read = update.inputsAt(0).node()
    same_name = read.kind() == "prim::GetAttr" and read.s("name") == node.s("name")
    if not same_name or read.input() is not node.inputsAt(0):
        return False
    between = node.prev()
    while between is not read and between.kind() not in ("prim::SetAttr", "prim::Return"):
        if between.findAllNodes("prim::SetAttr"):
            return False
        between = between.prev()
    return between is read


def _dominates(first: Node, then: Node) -> bool:
    """Whether every way to `then` leads through `first`."""
    while then is not None and then.owningBlock() is not first.owningBlock():
        then = then.owningBlock().owningNode()
    return then is not None and first.isBefore(then)


def _placeholder(graph: Graph, of: nodes.Type) -> Value:
    """Any value of a type, for a variable that a `return` or a `raise` leaves unset."""
    kind = of.kind()
    constants = {"TensorType": UNSET, "IntType": 0, "FloatType": 0.0, "BoolType": False}
    constants |= {"StringType": "", "NoneType": None, "OptionalType": None}
    if kind in constants:
        return graph.insertConstant(constants[kind]).setType(of)
    items = [_placeholder(graph, item) for item in of.elements()] if kind == "TupleType" else []
    is_container = kind in ("TupleType", "ListType", "DictType")
    maker = f"prim::{kind.removesuffix('Type')}Construct" if is_container else "prim::Uninitialized"
    return building.add(graph, maker, items, of).output()


def _converted(value: Any, of: nodes.Type) -> Any:
    kind = of.kind()
    if value is None:
        return None
    if kind == "OptionalType":
        return _converted(value, of.getElementType())
    if kind == "ListType":
        return [_converted(item, of.getElementType()) for item in value]
    if kind == "DictType":
        return {key: _converted(item, of.getValueType()) for key, item in value.items()}
    if kind == "TupleType":
        return nodes.make_tuple(of, [_converted(*pair) for pair in zip(value, of.elements(), strict=True)])
    if isinstance(value, enum.Enum):
        return EnumMember(value.name, value.value)
    if kind == "IntType" and isinstance(value, torch.dtype):
        return nodes.dtype_code(value)
    if isinstance(value, int | float | str):
        convert = {"FloatType": float, "IntType": int, "BoolType": bool, "DeviceObjType": torch.device}
        return convert[kind](value) if kind in convert else value
    return value
