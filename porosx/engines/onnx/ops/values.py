"""Types, constants and casts for building an ONNX graph, and the registry of our own translations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import onnx_ir
import torch
from onnx_ir import DataType, Value
from onnx_ir.tensor_adapters import TorchTensor
from onnxscript import opset18

from porosx.calls.signature import dtype_name
from porosx.engines.onnx.dtypes import ONNX_TYPES, TORCH_TYPES

op: Any = opset18
Translation = TypeVar("Translation", bound=Callable[..., Any])
TRANSLATIONS: dict[Any, Callable[..., Any]] = {}


class Unsupported(Exception):
    """An op has no exact translation. The message is the reason that the report shows."""


def translation(*targets: Any) -> Callable[[Translation], Translation]:
    """Register the translation of overloads or whole ops. It takes every schema argument, in order."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(targets, function))
        return function

    return register


def stored_type(dtype: torch.dtype) -> DataType:
    """The type of an input, an output or a weight."""
    if dtype not in ONNX_TYPES:
        raise Unsupported(f"ONNX engines do not take {dtype_name(dtype)} tensors")
    return ONNX_TYPES[dtype]


def computed_type(dtype: torch.dtype) -> DataType:
    """The type between two ops. CPU runtimes have few 16-bit kernels, so those values travel as float32."""
    return DataType.FLOAT if dtype in (torch.float16, torch.bfloat16) else stored_type(dtype)


def constant(tensor: torch.Tensor) -> Value:
    value = op.Constant(value=TorchTensor(tensor))
    value.dtype, value.shape = stored_type(tensor.dtype), onnx_ir.Shape(tensor.shape)
    return value


def cast(x: Any, to: DataType | None) -> Value:
    """A value, or a Python number, as that type."""
    assert to is not None
    if not isinstance(x, Value):
        return constant(
            torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None).to(TORCH_TYPES[to])
        )
    if x.dtype == to:
        return x
    # OpenVINO's cast takes NaN for false.
    is_truth = to == DataType.BOOL and is_float(x)
    result = op.Not(op.Equal(x, cast(0, x.dtype))) if is_truth else op.Cast(x, to=to)
    result.dtype, result.shape = to, x.shape
    return result


def sizes(x: Value) -> list[int | None]:
    """The shape, with None for each dynamic size."""
    assert x.shape is not None
    return [size if isinstance(size, int) else None for size in x.shape]


def is_float(x: Value) -> bool:
    return x.dtype in (DataType.FLOAT, DataType.DOUBLE)


def is_nan(x: Value) -> Value:
    """OpenVINO's `IsNaN`, like its `IsFinite`, may misread a tensor that was cast from a narrower type."""
    return op.Not(op.Equal(x, x))


def vector(numbers: list[Any]) -> Value:
    """Integers and 0-d values as one int64 vector."""
    if all(isinstance(number, int) for number in numbers):
        return constant(torch.tensor(numbers, dtype=torch.int64))
    return op.Concat(*(op.Reshape(cast(number, DataType.INT64), [1]) for number in numbers), axis=0)
