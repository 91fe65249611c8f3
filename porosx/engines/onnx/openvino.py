"""OpenVINO on the CPU. Its plan is the same ONNX model as ONNX Runtime's."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.base import Executable, Session
from porosx.engines.onnx import export, plans
from porosx.engines.onnx.engine import OnnxEngine, shape_difference
from porosx.errors import EngineError, OutOfProfileError, summary

_PRECISIONS = {torch.float16: ("FP16", "f16"), torch.bfloat16: ("BF16", "bf16")}
_INT32 = torch.iinfo(torch.int32)
_WIDE_INTEGERS = (torch.int32, torch.int64)
_EXACT_IN_INT32 = {"add", "sub", "rsub", "mul", "neg"}
_MOVES = {
    *(
        "to",
        "_to_copy",
        "type_as",
        "clone",
        "copy",
        "detach",
        "lift_fresh_copy",
        "cat",
        "stack",
        "repeat",
        "tile",
    ),
    *("flip", "roll", "gather", "index", "index_select", "slice_scatter", "select_scatter", "_unsafe_view"),
    *("zeros_like", "ones_like", "new_zeros", "new_ones"),
}


def library() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    return openvino


@functools.cache
def _core() -> Any:
    return library().Core()


def _read(plan: bytes) -> Any:
    try:
        with plans.opened(plan) as model:
            return _core().read_model(model)
    except Exception as error:
        raise EngineError(f"OpenVINO cannot read it: {_message(error)}") from error


def _hint(precision: torch.dtype | None) -> str:
    """Left alone, or asked for a type that the processor lacks, OpenVINO takes bf16 wherever it can."""
    capability, hint = _PRECISIONS[precision] if precision else ("", "")
    return hint if capability in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES") else "f32"


class OpenVinoExecutable(Executable):
    """A compiled model. `precision` is the type to compute in, where the processor has it."""

    def __init__(self, plan: bytes, precision: torch.dtype | None = None) -> None:
        settings = {
            "INFERENCE_PRECISION_HINT": _hint(precision),
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
        }
        model = _read(plan)
        try:
            self._model = _core().compile_model(model, "CPU", settings)
        except Exception as error:
            raise EngineError(f"OpenVINO cannot compile it: {_message(error)}") from error
        self._shapes = [port.get_partial_shape() for port in self._model.inputs]
        self._count = len(self._model.outputs)

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return functools.partial(self._run, self._model.create_infer_request())

    def _run(self, request: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        dense = [tensor.detach().contiguous() for tensor in tensors]
        for index, (tensor, shape) in enumerate(zip(dense, self._shapes, strict=True)):
            if not shape.compatible(library().PartialShape(list(tensor.shape))):
                raise OutOfProfileError(f"input {index} has the shape {list(tensor.shape)}, not {shape}")
            _check_width(tensor)
        try:
            request.set_input_tensors(dict(enumerate(map(_to_tensor, dense))))
            request.infer(share_outputs=True)
        except Exception as error:
            raise EngineError(f"OpenVINO failed: {_message(error)}") from error
        return [_from_tensor(request.get_output_tensor(index)) for index in range(self._count)]


class OpenVinoEngine(OnnxEngine):
    name = "openvino"

    def unavailable(self) -> str | None:
        return self._unavailable(library, 'pip install "porosx[openvino]"')

    def version(self) -> str:
        return f"openvino {library().get_version()}, {export.version()}"

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return OpenVinoExecutable(plan, self.options.compute_dtype)

    def _try_alone(self, node: fx.Node) -> str | None:
        if reason := _inexact(node, self.options.long_to_int):
            return reason
        model = _read(export.export_op(node))
        shapes = [port.get_partial_shape() for port in model.outputs]
        found = [
            [size.get_length() if size.is_static else None for size in shape]
            if shape.rank.is_static
            else None
            for shape in shapes
        ]
        return shape_difference(node, found)


def _inexact(node: fx.Node, long_to_int: bool) -> str | None:
    """OpenVINO computes in 32 bits whatever the model says, and takes most integer ops through float32."""
    target: Any = node.target
    name, result = ir.op_name(node).removeprefix("aten::"), ir.tensors(node)[0].dtype
    read = [tensor.dtype for used in node.all_input_nodes for tensor in ir.tensors(used)]
    if torch.float64 in (*read, result):
        return "OpenVINO computes float64 in float32"
    if name in ("floor_divide", "fmod", "remainder") or node.kwargs.get("rounding_mode"):
        return "OpenVINO's remainder and rounded division are not exact"
    if not read or read[0] not in _WIDE_INTEGERS or target.is_view or name in _MOVES:
        return None
    if name in _EXACT_IN_INT32:
        narrowed = result == torch.int64 and not long_to_int
        return "OpenVINO computes int64 in 32 bits; set long_to_int if the values fit" if narrowed else None
    other = ir.arguments(node).get("other")
    compares_with_small = result == torch.bool and isinstance(other, int | float) and abs(other) < 2**24
    if result.is_floating_point or compares_with_small:
        return None
    return "OpenVINO takes these integers through float32"


def _check_width(tensor: torch.Tensor) -> None:
    if tensor.dtype == torch.int64 and tensor.numel():
        low, high = map(int, torch.aminmax(tensor))
        if low < _INT32.min or high > _INT32.max:
            raise OutOfProfileError("an int64 input has values beyond the 32 bits that OpenVINO computes in")


def _to_tensor(tensor: torch.Tensor) -> Any:
    ov = library()
    if tensor.dtype == torch.bfloat16:
        return ov.Tensor(tensor.view(torch.float16).numpy(), ov.Shape(tensor.shape), ov.Type.bf16)
    return ov.Tensor(tensor.numpy(force=True), shared_memory=bool(tensor.ndim and tensor.numel()))


def _from_tensor(tensor: Any) -> torch.Tensor:
    """A copy, since the request writes its next result to the same memory."""
    result = torch.from_numpy(tensor.data).clone()
    return result.view(torch.bfloat16) if tensor.element_type == library().Type.bf16 else result


def _message(error: Exception) -> str:
    """OpenVINO's message without the C++ locations that it passed through."""
    lines = [line.strip() for line in str(error).splitlines() if " src/" not in line]
    return summary(RuntimeError(" ".join(filter(None, lines)) or str(error)))
