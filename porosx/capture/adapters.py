"""Functions and exported programs as modules, and the parameters that each kind of model takes."""

from __future__ import annotations

import inspect
import keyword
import operator
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.split_module import split_module

from porosx.capture.copying import outer_modules
from porosx.utils.compat import HigherOrderOperator, pytree


class FunctionModule(nn.Module):
    """A plain function. The modules that it uses are its children."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training = False
        self.function = function
        for index, module in enumerate(outer_modules(function)):
            self.add_module(f"module_{index}", module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class ProgramModule(nn.Module):
    """An exported program that takes each argument by position or by name, however it was exported."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        super().__init__()
        self.training = False
        self.program = program.module()
        inputs = program.call_spec.in_spec
        args, kwargs = pytree.tree_unflatten([torch.empty(0)] * inputs.num_leaves, inputs)
        signature = program.module_call_graph[0].signature
        names = (signature and signature.forward_arg_names) or [f"arg{i}" for i in range(len(args))]
        self.positional = len(args)
        self.kinds = dict(
            zip([*names[: len(args)], *kwargs], map(type, [*args, *kwargs.values()]), strict=True)
        )

    @property
    def signature(self) -> inspect.Signature:
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([Parameter(name, kind, annotation=one) for name, one in self.kinds.items()])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = list(self.signature.bind(*args, **kwargs).arguments.items())
        return self.program(
            *(value for _, value in given[: self.positional]), **dict(given[self.positional :])
        )


def split_at_control_flow(module: fx.GraphModule) -> None:
    """Make a child of each subgraph between a graph's `torch.cond`s and loops, so that it can be captured."""
    parts: dict[Any, int] = {}
    number = 0
    for node in module.graph.nodes:
        is_control = isinstance(node.target, HigherOrderOperator) and "wrap" not in node.target.name()
        follows_control = node.target is operator.getitem and parts.get(node.args[0], 0) % 2
        parts[node] = parts[node.args[0]] if follows_control else number + is_control
        number += 2 * is_control
    if number:
        split = split_module(module, module, parts.__getitem__, keep_original_order=True)
        for name, child in split.named_children():
            if name.startswith("submod_"):
                module.add_module(f"part_{name.removeprefix('submod_')}", child)
        for node in split.graph.find_nodes(op="call_module"):
            node.target = str(node.target).replace("submod_", "part_")
        split.graph.set_codegen(module.graph._codegen)
        module.graph = split.graph


def parameters_of(module: nn.Module) -> inspect.Signature:
    """The parameters of `forward`, without `self`."""
    if isinstance(module, torch.jit.ScriptModule):
        return _schema_parameters(module._c._get_method("forward").schema)
    if isinstance(module, ProgramModule):
        return module.signature
    function = module.function if isinstance(module, FunctionModule) else module.forward
    try:
        return inspect.signature(function, eval_str=True)
    except Exception:  # An annotation names something that is not imported, or it is a builtin.
        try:
            return inspect.signature(function)
        except ValueError:
            return inspect.signature(module.forward)


def _schema_parameters(schema: torch.FunctionSchema) -> inspect.Signature:
    parameters = []
    for argument in schema.arguments[1:]:
        name = argument.name.replace(".", "_")  # A trace may call its input `input.1`.
        parameters.append(
            Parameter(
                name + "_" * keyword.iskeyword(name),
                Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else Parameter.empty,
                annotation=_annotation(argument.type),
            )
        )
    return inspect.Signature(parameters)


_SIMPLE = {
    "TensorType": torch.Tensor,
    "IntType": int,
    "FloatType": float,
    "BoolType": bool,
    "StringType": str,
}
_GENERIC: dict[str, Any] = {"ListType": list, "DictType": dict, "TupleType": tuple}


def _annotation(kind: Any) -> Any:
    inner = tuple(map(_annotation, kind.containedTypes())) if kind.kind() != "ClassType" else ()
    if kind.kind() == "OptionalType":
        return inner[0] | None
    if kind.kind() in _GENERIC:
        return _GENERIC[kind.kind()][inner]
    return _SIMPLE.get(kind.kind(), typing.Any)
