"""From `inputs` to example calls of an ONNX model, checked against what the file declares."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from porosx.calls.inputs import Input, gather_examples
from porosx.calls.inputs.forms import adopt_foreign_inputs
from porosx.calls.signature import Call, Examples, dtype_name
from porosx.capture.onnx.binding import OnnxBinder, from_numpy, in_order, is_numpy
from porosx.capture.onnx.source import OnnxSource, Port
from porosx.errors import InputError

CPU = torch.device("cpu")
Calls = list[tuple[torch.Tensor | Input, ...]]


def canonical_inputs(source: OnnxSource, inputs: Any) -> Calls:
    """Each example call as one tensor or typed `Input` for each of the model's inputs.

    None stands for the shapes in the file.
    """
    names = [port.name for port in source.inputs]
    inputs = adopt_foreign_inputs(inputs)
    if inputs is None:
        inputs = tuple(map(declared_input, source.inputs))
    if not isinstance(inputs, list):
        inputs = [inputs]
    elif len(names) != 1 and not any(isinstance(call, tuple | Mapping) for call in inputs):
        inputs = [tuple(inputs)]
    if not inputs:
        raise InputError("inputs is an empty list; give a tensor, an array or an Input for each input")
    calls = [in_order(names, call if isinstance(call, tuple) else (call,), {}) for call in inputs]
    return [tuple(map(_checked, source.inputs, call)) for call in calls]


def declared_input(port: Port) -> Input:
    if port.shape is None or not all(isinstance(size, int) for size in port.shape):
        raise InputError(f"the input {port.name!r} is dynamic, {port.describe()}, so its shape must be given")
    return Input([int(size) for size in port.shape], dtype=port.dtype)


def shape_mismatch(port: Port, spec: Input) -> tuple[int, str] | None:
    """Which of `spec.shapes` the file rules out, and why."""
    if port.shape is None:
        return None
    for end in (1, 0, 2):
        shape = spec.shapes[end]
        if len(shape) != len(port.shape):
            return end, f"has {len(shape)} axes, and the model takes {port.describe()}"
        for axis, (size, fixed) in enumerate(zip(shape, port.shape, strict=True)):
            if isinstance(fixed, int) and size != fixed:
                problem = f"has the size {size} on axis {axis}, which the model fixes at {fixed}"
                return end, f"{problem}: it takes {port.describe()}"
    return None


def _checked(port: Port, given: Any) -> torch.Tensor | Input:
    given = from_numpy(given) if is_numpy(given) else given
    if not isinstance(given, torch.Tensor | Input):
        kind = type(given).__name__
        raise InputError(f"the input {port.name!r} must be a tensor, a NumPy array or an Input, not {kind}")
    spec = given if isinstance(given, Input) else Input(tuple(given.shape), dtype=given.dtype)
    if spec.dtype is not None and spec.dtype != port.dtype:
        types = f"{dtype_name(spec.dtype)}, and the model takes {dtype_name(port.dtype)}"
        raise InputError(f"the input {port.name!r} is {types}; convert it")
    if found := shape_mismatch(port, spec):
        raise InputError(f"the input {port.name!r} {found[1]}")
    if isinstance(given, torch.Tensor):
        return given
    return Input(
        min_shape=spec.min_shape, opt_shape=spec.opt_shape, max_shape=spec.max_shape, dtype=port.dtype
    )


def gather(source: OnnxSource, calls: Calls, run: Callable[[Call], Any], is_dynamic: bool) -> list[Examples]:
    """The groups of calls, on the CPU."""
    binder = OnnxBinder([port.name for port in source.inputs], CPU)
    return gather_examples(calls, binder, run, torch.Tensor.cpu, CPU, is_dynamic=is_dynamic)
