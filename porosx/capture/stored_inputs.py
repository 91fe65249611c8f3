"""The inputs that a model brings with it: an exported program's examples and ranges."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.export import ExportedProgram

from porosx.calls.inputs import Input
from porosx.calls.signature import Call
from porosx.capture import files
from porosx.errors import InputError
from porosx.utils.compat import pytree


def stored_inputs(model: Any) -> Any:
    """What `inputs` is when it is left out. For an ONNX file, None means its declared shapes."""
    if isinstance(model, str | os.PathLike):
        kind = files.file_kind(model)
        if kind == "onnx":
            return None
        model = files.load_exported(model) if kind == "exported" else model
    if not isinstance(model, ExportedProgram):
        raise InputError(
            "inputs must be given: a tensor, a tuple of arguments, a dict or a porosx.Input. Only an "
            "ExportedProgram, a .pt2 file, an .onnx file of fixed shapes and a transformers model that "
            "generates bring their own"
        )
    declared = {node.name: node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")}
    specs = [spec for spec in model.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    values = [getattr(spec.arg, "value", declared.get(spec.arg.name)) for spec in specs]
    ranges = [_declared(value, model.range_constraints) for value in values]
    ranged = Call(*pytree.tree_unflatten(ranges, model.call_spec.in_spec))
    if not model.example_inputs:
        return [ranged]
    example = Call(*model.example_inputs)
    return (
        [ranged, example] if any(isinstance(one, Input) and one.is_dynamic for one in ranges) else [example]
    )


def _declared(value: Any, constraints: dict[Any, Any]) -> Any:
    """A tensor as an `Input`. A size with no upper bound goes as far as the example's."""
    if isinstance(value, torch.SymInt):
        return value.node.hint
    if not isinstance(value, torch.Tensor):
        return value
    ends = [_range(size, constraints) for size in value.shape]
    least, optimum, most = ([end[index] for end in ends] for index in range(3))
    return Input(min_shape=least, opt_shape=optimum, max_shape=most, dtype=value.dtype)


def _range(size: Any, constraints: dict[Any, Any]) -> tuple[int, int, int]:
    if isinstance(size, int):
        return size, size, size
    expression, example = size.node.expr, size.node.hint
    bounds = {symbol: constraints[symbol] for symbol in expression.free_symbols}
    least = int(expression.subs({symbol: max(bound.lower, 1) for symbol, bound in bounds.items()}))
    example = least if example is None else int(example)
    if not all(bound.upper.is_Integer for bound in bounds.values()):
        return min(least, example), example, example
    most = int(expression.subs({symbol: bound.upper for symbol, bound in bounds.items()}))
    return min(least, example), example, most
