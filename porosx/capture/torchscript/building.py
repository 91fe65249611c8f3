"""Making ScriptModules out of graphs."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from porosx.capture.torchscript.nodes import Graph, Node, Type, Value
from porosx.errors import CaptureError


def module_of(function: torch.jit.ScriptFunction) -> torch.jit.ScriptModule:
    """A module whose `forward` is a scripted or traced function."""
    return module_with({}, function.inlined_graph, function.schema.arguments)  # type: ignore[attr-defined]


def module_with(
    children: Mapping[str, torch.jit.ScriptModule], graph: Graph, parameters: Sequence[Any] | None = None
) -> torch.jit.ScriptModule:
    """A module whose `forward` runs `graph` on its children, then its arguments.

    `parameters` are the schema's arguments that give those their names and defaults.
    """
    module = _holder(children)
    inputs = list(graph.inputs())[len(children) :]
    names = [p.name for p in parameters] if parameters else [f"arg{index}" for index in range(len(inputs))]
    names = [f"{name}_" if name == "self" or keyword.iskeyword(name) else name for name in names]
    scope: dict[str, Any] = {"torch": torch, "Tensor": torch.Tensor}
    declared = ["self"]
    for index, (name, value) in enumerate(zip(names, inputs, strict=True)):
        parameter = parameters[index] if parameters else None
        if parameter is not None and parameter.kwarg_only and "*" not in declared:
            declared.append("*")
        default = (
            f" = {_literal(parameter.default_value)}" if parameter and parameter.has_default_value() else ""
        )
        declared.append(f"{name}: {_annotation(value.type())}{default}")

    # A method can only be made from source. This one calls a stand-in with the right types, whose
    # call is then replaced by the graph.
    stand_in: Graph = torch._C.Graph()
    result = stand_in.insertNode(stand_in.create("prim::Uninitialized", []))
    stand_in.registerOutput(result.output().setType(next(graph.outputs()).type()))
    scope["stand_in"] = torch._C._create_function_from_graph("stand_in", stand_in)
    source = f"def forward({', '.join(declared)}):\n    return stand_in()\n"
    module._c._define(module._concrete_type, source, scope.get)

    body: Graph = module._c._get_method("forward").graph
    this, *arguments = body.inputs()
    call = body.findNode("prim::CallFunction")
    with body.insert_point_guard(call):
        held = [attribute(body, this, name, child._c._type()) for name, child in children.items()]
        (output,) = body.insertGraph(graph, [*held, *arguments])
    call.output().replaceAllUsesWith(output)
    callee = call.inputsAt(0).node()
    call.destroy()
    callee.destroy()
    return module


def add(graph: Graph, kind: str, inputs: Iterable[Value], *types: Type) -> Node:
    """A new node at the graph's insertion point, with an output of each type."""
    node = graph.insertNode(graph.create(kind, list(inputs), len(types)))
    for output, of in zip(node.outputs(), types, strict=True):
        output.setType(of)
    return node


def attribute(graph: Graph, owner: Value, name: str, of: Type) -> Value:
    return add(graph, "prim::GetAttr", [owner], of).s_("name", name).output()


def _holder(children: Mapping[str, torch.jit.ScriptModule]) -> Any:
    """A ScriptModule with no methods, of a type of its own, that shares the children."""
    holder = nn.Module()
    for name, child in children.items():
        holder.add_module(name, child)
    holder.training = False
    return torch.jit._recursive.create_script_module(holder, lambda _: (), share_types=False)


def _annotation(of: Type) -> str:
    """The source for a type. A named tuple is accepted wherever a plain one is."""
    kind = of.kind()
    generic = {"TupleType": "Tuple", "ListType": "List", "DictType": "Dict", "OptionalType": "Optional"}
    if kind in ("ClassType", "InterfaceType", "EnumType"):
        raise CaptureError(f"an argument of the class {of.annotation_str} is not supported; pass its fields")
    if kind in generic and of.containedTypes():
        return f"{generic[kind]}[{', '.join(map(_annotation, of.containedTypes()))}]"
    return of.annotation_str


def _literal(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        raise CaptureError("a tensor as the default value of an argument is not supported; pass it instead")
    if isinstance(value, list | tuple):
        items = "".join(f"{_literal(item)}, " for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, float):
        return f'float("{value}")'
    return f'torch.device("{value}")' if isinstance(value, torch.device) else repr(value)
