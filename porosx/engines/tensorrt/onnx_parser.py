"""Fill a TensorRT network from an ONNX model, with TensorRT's own parser."""

from __future__ import annotations

from typing import Any

from porosx.engines.tensorrt import library
from porosx.errors import EngineError, summary


def parse(network: Any, model: bytes | str) -> Any:
    """Fill a network from a model or its path. The parser owns the weights, which must outlive the build."""
    parser = library.load().OnnxParser(network, library.logger())
    if not (parser.parse(model) if isinstance(model, bytes) else parser.parse_from_file(model)):
        raise EngineError(f"TensorRT's parser refuses {_refusal(parser)}")
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise EngineError(
                f"the values of {tensor.name!r} decide a shape, and TensorRT needs a bound on them"
            )
    return parser


def _refusal(parser: Any) -> str:
    if not parser.num_errors:
        return "the model"
    error = parser.get_error(0)
    operator = error.node_operator()
    cause = (
        "it has no such operator" if "plugin" in error.desc().lower() else summary(RuntimeError(error.desc()))
    )
    return f"{f'onnx::{operator} ({error.node_name()})' if operator else 'the model'}: {cause}"
