"""Builds TorchScript nodes, and ScriptModules from graphs."""

from __future__ import annotations

import itertools
import keyword
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from porosx.capture.torchscript.nodes import Graph, Node, Type, Value, forward_schema, inlined
from porosx.errors import CaptureError


def module_of(function: torch.jit.ScriptFunction) -> torch.jit.ScriptModule:
    """A module whose `forward` is a scripted or traced function."""
    return module_with({}, inlined(function.graph), function.schema.arguments)  # type: ignore[attr-defined]


def with_hooks(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """A module whose `forward` does all that calling `module` does. Only a caller's graph holds hooks."""
    if not module._c._get_forward_hooks() and not module._c._get_forward_pre_hooks():
        return module
    parameters = forward_schema(module).arguments[1:]
    call = f"self.model({', '.join(parameter.name for parameter in parameters)})"
    return _defined({"model": module}, [p.type for p in parameters], parameters, call, {})


def module_with(
    children: Mapping[str, torch.jit.ScriptModule], graph: Graph, parameters: Sequence[Any] = ()
) -> torch.jit.ScriptModule:
    """A module whose `forward` runs `graph` on its children, then its arguments.

    `parameters` are the schema's arguments that give those their names and defaults.
    """
    # A method can only be made from source. This one calls a stub with the right type, whose
    # call is then replaced by the graph.
    stub: Graph = torch._C.Graph()
    stub.registerOutput(add(stub, "prim::Uninitialized", [], next(graph.outputs()).type()).output())
    scope = {"stub": torch._C._create_function_from_graph("stub", stub)}
    types = [value.type() for value in graph.inputs()][len(children) :]
    module = _defined(children, types, parameters, "stub()", scope)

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


def pack(graph: Graph, values: Sequence[Value]) -> Value:
    of = torch.TupleType([value.type() for value in values])
    return add(graph, "prim::TupleConstruct", values, of).output()


def function_of(node: Node) -> Any:
    """A function that runs one node on its inputs, and returns a tuple of its outputs."""
    graph: Graph = torch._C.Graph()
    inputs = {value: graph.addInput().setType(value.type()) for value in dict.fromkeys(node.inputs())}
    clone = graph.insertNode(graph.createClone(node, inputs.__getitem__))
    graph.registerOutput(pack(graph, list(clone.outputs())))
    return torch._C._create_function_from_graph("node", graph)


def _defined(
    children: Mapping[str, torch.jit.ScriptModule],
    types: Sequence[Type],
    parameters: Sequence[Any],
    result: str,
    scope: Mapping[str, Any],
) -> Any:
    """A ScriptModule that shares the children, and whose `forward` returns the expression `result`."""
    holder = nn.Module().eval()
    for name, child in children.items():
        holder.add_module(name, child)
    module = torch.jit._recursive.create_script_module(holder, lambda _: (), share_types=False)
    declared = ["self"]
    for index, (of, parameter) in enumerate(itertools.zip_longest(types, parameters)):
        name = parameter.name if parameter else f"arg{index}"
        if parameter and parameter.kwarg_only and "*" not in declared:
            declared.append("*")
        default = (
            f" = {_literal(parameter.default_value)}" if parameter and parameter.has_default_value() else ""
        )
        declared.append(
            f"{name}{'_' * (name == 'self' or keyword.iskeyword(name))}: {_annotation(of)}{default}"
        )
    source = f"def forward({', '.join(declared)}):\n    return {result}\n"
    module._c._define(module._concrete_type, source, {"torch": torch, **scope}.get)
    return module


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
