"""The interpreter's object model: submodules, class instances and enumerations."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from porosx.capture.torchscript import building, nodes
from porosx.capture.torchscript.nodes import AttributePath, Graph, Node, Type, Value

OBJECT_KINDS = {"ClassType", "InterfaceType", "EnumType"}
_FIELDS: weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class LocalObject:
    """An object that the program made itself."""

    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EnumMember:
    """A member of an enumeration."""

    name: str
    value: Any


class ObjectRef:
    """A submodule of the model, or an object that one holds.

    Python cannot receive such an object where the source of its class is missing, so it is known by
    the way to it from the nearest module.
    """

    def __init__(self, module: Any, steps: AttributePath = ()) -> None:
        self.module = module
        self._steps = steps
        self._fields: dict[str, Any] = {}

    def get(self, name: str, of: Type) -> Any:
        if name not in self._fields:
            self._fields[name] = self._read(name, of)
        return self._fields[name]

    def is_loaded(self, name: str, of: Type) -> bool:
        """Whether `get` is sure to run no code."""
        if name in self._fields:
            return True
        return not self._steps and (of.kind() == "TensorType" or nodes.has_child(self.module, name))

    def unwrapped(self) -> Any:
        """The module or object itself."""
        return (
            _run(*_path_graph(self.module._type(), self._steps), self.module) if self._steps else self.module
        )

    def _read(self, name: str, of: Type) -> Any:
        if not self._steps and nodes.has_child(self.module, name):
            return ObjectRef(self.module.getattr(name))
        if not self._steps and nodes.kinds(of).isdisjoint(OBJECT_KINDS):
            return self.module.getattr(name)
        steps = (*self._steps, (name, of))
        graph, value = _path_graph(self.module._type(), steps)
        if of.kind() == "EnumType":
            return EnumMember(*_run(graph, _name_and_value(graph, value), self.module))
        if of.kind() == "OptionalType" and of.getElementType().kind() == "ClassType":
            is_none = graph.insert("aten::__is__", [value, graph.insertConstant(None)])
            return None if _run(graph, is_none, self.module) else ObjectRef(self.module, steps)
        return ObjectRef(self.module, steps) if of.kind() == "ClassType" else _run(graph, value, self.module)


def member_of(constant: Node) -> EnumMember:
    graph: Graph = torch._C.Graph()
    clone = graph.insertNode(graph.createClone(constant, lambda value: value))
    return EnumMember(*_run(graph, _name_and_value(graph, clone.output())))


def field_accessors(
    module: torch.jit.ScriptModule,
) -> list[tuple[str, Callable[[], Any], Callable[[Any], Any]]]:
    """The path, reader and writer of each field that a module's methods use in the objects that it holds."""
    if module not in _FIELDS:
        _FIELDS[module] = {
            ".".join(name for name, _ in steps): _accessors(module._c._type(), steps)
            for steps in _fields(module._c)
        }
    partial = functools.partial
    return [
        (path, partial(get, module._c), partial(put, module._c))
        for path, (get, put) in _FIELDS[module].items()
    ]


def _fields(module: Any) -> Iterator[AttributePath]:
    for method in module._method_names():
        graph = nodes.inlined(module._get_method(method).graph)
        for node in [*graph.findAllNodes("prim::GetAttr"), *graph.findAllNodes("prim::SetAttr")]:
            steps = nodes.attribute_path(node.inputsAt(0), next(graph.inputs()))
            of = (node.output() if node.outputsSize() else node.inputsAt(1)).type()
            if (
                steps
                and not nodes.has_child(module, steps[0][0])
                and nodes.kinds(of).isdisjoint(OBJECT_KINDS)
            ):
                yield (*steps, (node.s("name"), of))


def _accessors(module: Type, steps: AttributePath) -> tuple[Any, Any]:
    reader, value = _path_graph(module, steps)
    reader.registerOutput(value)
    writer, owner = _path_graph(module, steps[:-1])
    name, of = steps[-1]
    building.add(writer, "prim::SetAttr", [owner, writer.addInput().setType(of)]).s_("name", name)
    writer.registerOutput(writer.insertConstant(None))
    create = torch._C._create_function_from_graph
    return create("read", reader), create("write", writer)


def _path_graph(module: Type, steps: AttributePath) -> tuple[Graph, Value]:
    """A graph that takes a module, and the attribute at the end of `steps` in it."""
    graph: Graph = torch._C.Graph()
    value = graph.addInput().setType(module)
    for name, of in steps:
        if value.type().kind() == "OptionalType":
            value = building.add(
                graph, "prim::unchecked_cast", [value], value.type().getElementType()
            ).output()
        value = building.attribute(graph, value, name, of)
    return graph, value


def _name_and_value(graph: Graph, member: Value) -> Value:
    name = building.add(graph, "prim::EnumName", [member], torch.StringType.get())
    value = building.add(graph, "prim::EnumValue", [member], *member.type().containedTypes())
    return building.pack(graph, [name.output(), value.output()])


def _run(graph: Graph, result: Value, *args: Any) -> Any:
    graph.registerOutput(result)
    return torch._C._create_function_from_graph("attribute", graph)(*args)
