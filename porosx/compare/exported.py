"""The dtypes that an exported program declares, for inputs that are given by their shapes alone."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.export import ExportedProgram

from porosx.calls.inputs import Input
from porosx.capture import files


def with_declared_types(model: Any, specs: dict[str, Any] | tuple[Any, ...]) -> Any:
    """`specs`, by name or by position, with missing dtypes filled in if `model` is an exported program."""
    if isinstance(model, str | os.PathLike) and files.file_kind(model) == "exported":
        model = files.load_exported(model)
    if not isinstance(model, ExportedProgram):
        return specs
    values = {node.name: node.meta.get("val") for node in model.graph.find_nodes(op="placeholder")}
    names = [name for name in model.graph_signature.user_inputs if isinstance(values.get(name), torch.Tensor)]
    declared: dict[Any, torch.dtype] = {name: values[name].dtype for name in names}
    declared |= dict(enumerate(declared.values()))

    def typed(key: Any, spec: Input | torch.Tensor) -> Input | torch.Tensor:
        if isinstance(spec, torch.Tensor):
            return spec
        low, best, high = spec.shapes
        return Input(min_shape=low, opt_shape=best, max_shape=high, dtype=spec.dtype or declared.get(key))

    if isinstance(specs, dict):
        return {name: typed(name.lower(), spec) for name, spec in specs.items()}
    return tuple(typed(index, spec) for index, spec in enumerate(specs))
