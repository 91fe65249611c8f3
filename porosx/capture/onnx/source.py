"""An ONNX file, read with its external data."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir
import torch
from google.protobuf.message import DecodeError
from onnx import external_data_helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from porosx.engines.onnx.dtypes import TORCH_TYPES
from porosx.errors import FileError, summary


@dataclass(frozen=True)
class Port:
    """An input or an output."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...] | None
    """A dynamic axis is its name, or `?`. None where even the rank is open."""

    def describe(self) -> str:
        return "[...]" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"


class OnnxSource:
    """A model that has at least one output, and only tensors as inputs and outputs."""

    def __init__(self, name: str, proto: onnx.ModelProto, file_bytes: int = 0) -> None:
        self.name = name
        self.proto = proto
        self.file_bytes = file_bytes
        weights = {weight.name for weight in proto.graph.initializer}
        self.inputs = [_port(name, value) for value in proto.graph.input if value.name not in weights]
        self.outputs = [_port(name, value) for value in proto.graph.output]
        self.op_types = {node.op_type for node in proto.graph.node}
        stored = {TORCH_TYPES.get(weight.data_type) for weight in proto.graph.initializer}
        self.stored_half = next((dtype for dtype in (torch.float16, torch.bfloat16) if dtype in stored), None)
        """The 16-bit type that the model was exported in, if it was."""
        if not self.outputs:
            raise FileError(f"{name} has no outputs; export it again")

    @staticmethod
    def open(path: str | os.PathLike[str]) -> OnnxSource:
        file = Path(path)
        try:
            proto = onnx.load_model_from_string(file.read_bytes())
        except OSError as error:
            raise FileError(f"{path} cannot be read: {error.strerror}") from None
        except DecodeError:
            raise FileError(f"{path} is truncated or damaged; export or copy it again") from None
        if not proto.opset_import:  # It follows the graph, so it is the first thing that a cut loses.
            raise FileError(f"{path} names no operator set, so it is truncated or damaged; export it again")
        stored = filter(external_data_helper.uses_external_data, proto.graph.initializer)
        data_files = {file.parent / external_data_helper.ExternalDataInfo(one).location for one in stored}
        if missing := sorted(str(data) for data in data_files if not data.exists()):
            raise FileError(f"{path} keeps its weights in {missing[0]}, which is missing; copy it there too")
        try:
            external_data_helper.load_external_data_for_model(proto, str(file.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise FileError(
                f"the external data of {path} cannot be read: {summary(error)}. "
                "Copy the whole data file into the model's folder"
            ) from None
        return OnnxSource(file.name, proto, sum(one.stat().st_size for one in [file, *data_files]))

    def editable(self) -> onnx_ir.Model:
        """A graph of its own over the same weights, in which no weight doubles as an input."""
        try:
            model = onnx_ir.from_proto(self.proto)
        except Exception as error:
            raise FileError(f"{self.name} is damaged: {summary(error.__cause__ or error)}") from error
        # Exporters put stack traces there, which a saved model would keep.
        ClearMetadataAndDocStringPass()(model)
        for value in list(model.graph.inputs):
            if value.is_initializer():
                model.graph.inputs.remove(value)
                model.ir_version = max(model.ir_version, 4)
        return model


def _port(model: str, value: onnx.ValueInfoProto) -> Port:
    kind = value.type.tensor_type
    if not value.type.HasField("tensor_type") or kind.elem_type not in TORCH_TYPES:
        found = onnx.helper.printable_type(value.type) if kind.elem_type else value.type.WhichOneof("value")
        raise FileError(
            f"{value.name!r} of {model} has the type {found}; "
            "porosx runs models whose inputs and outputs are tensors of real numbers or booleans"
        )
    shape = tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param or "?"
        for size in kind.shape.dim
    )
    return Port(value.name, TORCH_TYPES[kind.elem_type], shape if kind.HasField("shape") else None)
