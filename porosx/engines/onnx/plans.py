"""Serialise ONNX models. Protobuf stops at 2 GiB, so a larger one is a zip of its graph and weights.

A segment's plan holds no weights. Its N-th constant is the input `weight_N`, after the real inputs, and
becomes a constant again as the plan is loaded.
"""

from __future__ import annotations

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from porosx.errors import EngineError

INLINE_WEIGHT_BYTES = 2**31 - 2**26
_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"
WEIGHT = "weight_"
_MOST_INLINE_INTEGERS = 1024


def is_external(constant: torch.Tensor) -> bool:
    """Single numbers and short lists of indices stay in the plan, where exporting folds them."""
    return constant.numel() > (1 if constant.is_floating_point() else _MOST_INLINE_INTEGERS)


def by_name(weights: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those of a segment's constants that its plan takes as inputs, dense and on the host."""
    return {
        f"{WEIGHT}{index}": tensor.detach().cpu().resolve_neg().contiguous()
        for index, tensor in enumerate(weights)
        if is_external(tensor)
    }


def _take_inputs(plan: bytes, weights: dict[str, torch.Tensor], constant: Any) -> Any:
    """The `onnx_ir.Model`, in which each weight is the initializer `constant(value, tensor)`."""
    import onnx
    import onnx_ir
    from google.protobuf.message import DecodeError

    try:
        model = onnx_ir.from_proto(onnx.load_model_from_string(plan))
    except DecodeError as error:
        raise EngineError(f"the plan is no ONNX model: {error}") from error
    for value in [value for value in model.graph.inputs if value.name in weights]:
        model.graph.inputs.remove(value)
        value.const_value = constant(value, weights[str(value.name)])
        model.graph.register_initializer(value)
    return model


def with_references(plan: bytes, weights: dict[str, torch.Tensor]) -> bytes:
    """The plan with each weight as external data, in a file of the weight's name."""
    if not weights or is_archive(plan):
        return plan
    import onnx_ir

    def reference(value: Any, tensor: torch.Tensor) -> Any:
        name = value.name
        return onnx_ir.ExternalTensor(name, 0, tensor.nbytes, value.dtype, shape=value.shape, name=name)

    return onnx_ir.to_proto(_take_inputs(plan, weights, reference)).SerializeToString()


def with_values(plan: bytes, weights: dict[str, torch.Tensor]) -> bytes:
    if not weights or is_archive(plan):
        return plan
    from onnx_ir.tensor_adapters import TorchTensor

    return serialise(_take_inputs(plan, weights, lambda value, tensor: TorchTensor(tensor, name=value.name)))


def serialise(model: Any) -> bytes:
    """The plan of an `onnx_ir.Model`."""
    import onnx_ir

    if sum(value.const_value.nbytes for value in model.graph.initializers.values()) <= INLINE_WEIGHT_BYTES:
        return onnx_ir.to_proto(model).SerializeToString()
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w") as archive:
        onnx_ir.save(model, Path(folder, _GRAPH), external_data=_WEIGHTS)
        for file in Path(folder).iterdir():
            archive.write(file, file.name)
    return packed.getvalue()


def is_archive(plan: bytes) -> bool:
    return plan.startswith(b"PK")


def unpack(plan: bytes, folder: str | Path) -> Path:
    """Write an archive's files to a folder, and return the graph's."""
    try:
        with zipfile.ZipFile(io.BytesIO(plan)) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, OSError) as error:
        raise EngineError(f"the ONNX model cannot be unpacked into {folder}: {error}") from error
    return Path(folder, _GRAPH)


@contextlib.contextmanager
def opened(plan: bytes) -> Iterator[bytes | str]:
    """What a runtime can read: the model's bytes, or a path that lasts for the block."""
    if not is_archive(plan):
        yield plan
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield str(unpack(plan, folder))
