"""An ONNX model in INT8, by ONNX Runtime's quantiser. porosx's own takes PyTorch models."""

from __future__ import annotations

import logging
import tempfile
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir

from porosx.calls.signature import Call
from porosx.errors import EngineError
from porosx.lowering.onnx.quantization import quantization_of
from porosx.process import quiet


def quantized(model: onnx_ir.Model, format: str, calls: Iterable[Call], seven_bits: bool) -> onnx.ModelProto:
    """As its manual advises: calibrated where there are convolutions, and else scaled in each call."""
    from onnxruntime import quantization

    if format != "int8":
        raise EngineError(f"an ONNX model has no {format} variant")
    if found := quantization_of(model):
        raise EngineError(f"the model is in {found.format} already")
    names = [value.name for value in model.graph.inputs]
    feeds = ({name: one.numpy() for name, one in zip(names, call.args, strict=True)} for call in calls)
    reader: Any = types.SimpleNamespace(get_next=lambda: next(feeds, None))
    settings: dict[str, Any] = {"per_channel": True, "reduce_range": seven_bits}
    # It logs to the root logger, which would get a handler for good if it had none.
    logging.root.addHandler(silent := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory() as folder, quiet():
            wide, narrow = Path(folder, "wide.onnx"), Path(folder, "narrow.onnx")
            onnx_ir.save(model, wide)
            if any(node.op_type == "Conv" for node in model.graph):
                settings["activation_type"] = quantization.QuantType.QUInt8
                settings["op_types_to_quantize"] = ["Conv", "Gemm", "MatMul", "Relu", "Clip", "MaxPool"]
                quantization.quantize_static(wide, narrow, reader, **settings)
            else:
                quantization.quantize_dynamic(wide, narrow, ["MatMul"], **settings)
            result = onnx.load(narrow)
    finally:
        logging.root.removeHandler(silent)
    if not quantization_of(onnx_ir.from_proto(result)):
        raise EngineError("it has no layer that can be quantised")
    return result
