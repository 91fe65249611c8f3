"""An ONNX model through TensorRT's own parser."""

from __future__ import annotations

from typing import Any

from porosx.engines import onnx_plan
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.errors import EngineError, summary
from porosx.signature import ShapeRange


def build(engine: TensorRTEngine, model: bytes, ranges: dict[str, ShapeRange]) -> bytes:
    """The plan for a serialised model. `ranges` has its dynamic inputs. Raises `EngineError`."""
    parsers = []  # It owns the weights, which must outlive the build.

    def fill(network: Any, errors: list[str]) -> dict[str, ShapeRange]:
        parsers.append(_parse(network, readable))
        return ranges

    def explain(errors: list[str]) -> str:
        return f"TensorRT cannot build it: {' '.join(errors[0].split()) if errors else 'it gave no reason'}"

    with onnx_plan.opened(model) as readable:
        return engine.build_network(fill, explain)


def check(model: bytes) -> None:
    """Parse without building. Raises `EngineError`."""
    trt = library.load()
    builder = trt.Builder(library.logger())
    with onnx_plan.opened(model) as readable:
        _parse(builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)), readable)


def _parse(network: Any, model: bytes | str) -> Any:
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
