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
from porosx.engines.onnx.engine import OnnxEngine, dense_input, shape_difference
from porosx.engines.onnx.openvino_indices import check_indices
from porosx.engines.onnx.openvino_limits import fits_int32, inexact
from porosx.engines.onnx.saturation import SAFE_WEIGHT, saturates
from porosx.errors import EngineError, OutOfProfileError, summary
from porosx.ir.quantization import Kernels
from porosx.passes.attention_masks import masked_scores
from porosx.process import PerProcess

_CACHED_PER_OP, _LEAST_CACHED, _MOST_CACHED = 4, 64, 1024
_MASKED = "masked_scores"
"""In the metadata of a plan that adds a mask to scores, which bf16 would round away."""


def library() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    import openvino

    return openvino


# A second core in a forked child can hang, while the first works there on the calling thread.
_core = PerProcess(lambda: library().Core(), inherited=True).get


def _read(plan: bytes) -> Any:
    try:
        with plans.opened(plan) as model:
            return _core().read_model(model)
    except Exception as error:
        raise EngineError(f"OpenVINO cannot read it: {_message(error)}") from error


def _hint(precision: torch.dtype | None) -> str:
    """Left alone, OpenVINO takes bf16 wherever it can.

    It is never asked for f16, in which it would also compute what the plan keeps in float32 for its range.
    """
    capabilities = _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return "bf16" if precision == torch.bfloat16 and "BF16" in capabilities else "f32"


def _order_comparisons(model: Any) -> None:
    """`a > b` as `b < a`. With AVX-512, OpenVINO computes it as "not less or equal", which is true of NaN."""
    from openvino import opset13 as ops

    mirrored = {"Greater": ops.less, "GreaterEqual": ops.less_equal}
    for node in model.get_ordered_ops():
        if node.get_type_name() in mirrored and node.get_input_element_type(0).is_real():
            node.output(0).replace(mirrored[node.get_type_name()](*node.input_values()[::-1]).output(0))


def _bind(model: Any, weights: dict[str, torch.Tensor]) -> None:
    """Make constants of the inputs that are weights, in the tensors' own memory."""
    ov = library()
    for parameter in model.get_parameters():
        for name in parameter.output(0).get_names() & weights.keys():
            constant = ov.op.Constant(_to_tensor(weights[name]), shared_memory=True)
            for user in parameter.output(0).get_target_inputs():
                user.replace_source_output(constant.output(0))
            model.remove_parameter(parameter)
    model.validate_nodes_and_infer_types()


@functools.cache
def _saturates() -> bool:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "NUM_STREAMS": 0}
    return saturates(lambda model, x: _core().compile_model(_read(model), "CPU", settings)(x)[0])


def _check_integer_sums(model: Any) -> None:
    ops = model.get_ops()
    if any(one.get_type_name() == "FakeQuantize" for one in ops) and _saturates():
        constants = (one for one in ops if one.get_type_name() == "Constant")
        weights = (one.data for one in constants if one.get_element_type() == library().Type.i8)
        if any(one.size and (one.max() > SAFE_WEIGHT or one.min() < -SAFE_WEIGHT) for one in weights):
            raise EngineError(
                "its 8-bit weights would overflow OpenVINO's sums on this CPU, which lacks VNNI"
            )


def _compile(
    plan: bytes, weights: dict[str, torch.Tensor], precision: torch.dtype | None
) -> tuple[Any, bool]:
    """The compiled model, and whether it has one more output, which reports a bad index."""
    model, threads = _read(plan), torch.get_num_threads()
    settings = {
        "INFERENCE_PRECISION_HINT": _hint(None if model.has_rt_info(["framework", _MASKED]) else precision),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
        # It keeps kernels for each shape that it has met, by default 5,000 of every kind.
        "CPU_RUNTIME_CACHE_CAPACITY": min(
            max(_CACHED_PER_OP * len(model.get_ops()), _LEAST_CACHED), _MOST_CACHED
        ),
    }
    if threads == 1:  # A stream of one thread swallows exceptions, and leaves the last call's results.
        settings["NUM_STREAMS"] = 0
    try:
        _bind(model, weights)
        _check_integer_sums(model)
        _order_comparisons(model)
        checks_indices = check_indices(model)
        return _core().compile_model(model, "CPU", settings), checks_indices
    except Exception as error:
        raise EngineError(f"OpenVINO cannot compile it: {_message(error)}") from error


class OpenVinoExecutable(Executable):
    """A compiled model. `precision` is the type to compute in, where the processor has it."""

    def __init__(
        self, plan: bytes, precision: torch.dtype | None = None, weights: Sequence[torch.Tensor] = ()
    ) -> None:
        make = functools.partial(_compile, plan, plans.by_name(weights), precision)
        self._model = PerProcess(make, inherited=True)
        model, self._checks_indices = self._model.get()
        self._count = len(model.outputs) - self._checks_indices
        self._shapes = [port.get_partial_shape() for port in model.inputs]

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        request = PerProcess(lambda: self._model.get()[0].create_infer_request(), inherited=True)
        return lambda tensors: self._run(request.get(), tensors)

    def _run(self, request: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        dense = list(map(dense_input, tensors))
        for index, (tensor, shape) in enumerate(zip(dense, self._shapes, strict=True)):
            if not shape.compatible(library().PartialShape(list(tensor.shape))):
                raise OutOfProfileError(f"input {index} has the shape {list(tensor.shape)}, not {shape}")
            if not fits_int32(tensor):
                raise OutOfProfileError(
                    "an int64 input has values beyond the 32 bits that OpenVINO computes in"
                )
        try:
            request.set_input_tensors(dict(enumerate(map(_to_tensor, dense))))
            request.infer(share_outputs=True)
        except Exception as error:
            raise EngineError(f"OpenVINO failed: {_message(error)}") from error
        if self._checks_indices and request.get_output_tensor(self._count).data.any():
            raise OutOfProfileError("an index is out of range")
        return [_from_tensor(request.get_output_tensor(index)) for index in range(self._count)]


class OpenVinoEngine(OnnxEngine):
    name = "openvino"

    def unavailable(self) -> str | None:
        return self._unavailable(library, 'pip install "porosx[openvino]"')

    def version(self) -> str:
        return f"openvino {library().get_version()}, {export.version()}"

    def build(self, segment: fx.GraphModule) -> bytes:
        masked = any("softmax" in ir.op_name(user) for node in masked_scores(segment) for user in node.users)
        return export.export(segment, self.name, **({_MASKED: "1"} if masked else {}))

    def load_with(
        self, plan: bytes, weights: Sequence[torch.Tensor], kernel_cache: bytes | None = None
    ) -> Executable:
        return OpenVinoExecutable(plan, self.options.compute_dtype, weights)

    def _integer_kernels(self, weights_only: bool) -> Kernels:
        if weights_only:
            return Kernels(convolutions=False)
        return Kernels(chained=True, weight_top=SAFE_WEIGHT if _saturates() else 127)

    def _try_alone(self, node: fx.Node) -> str | None:
        if reason := inexact(node, self.options.long_to_int):
            return reason
        model = _read(export.export_op(node, self.name))
        shapes = [port.get_partial_shape() for port in model.outputs]
        found = [
            [size.get_length() if size.is_static else None for size in shape]
            if shape.rank.is_static
            else None
            for shape in shapes
        ]
        return shape_difference(node, found)


def _to_tensor(tensor: torch.Tensor) -> Any:
    ov = library()
    if tensor.dtype == torch.bfloat16:
        return ov.Tensor(tensor.view(torch.float16).numpy(), ov.Shape(tensor.shape), ov.Type.bf16)
    return ov.Tensor(tensor.numpy(force=True), shared_memory=bool(tensor.ndim and tensor.numel()))


def _from_tensor(tensor: Any) -> torch.Tensor:
    """A copy, since the request writes its next result to the same memory."""
    result = torch.from_numpy(tensor.data.copy())
    return result.view(torch.bfloat16) if tensor.element_type == library().Type.bf16 else result


def _message(error: Exception) -> str:
    """OpenVINO's message without the C++ locations that it passed through."""
    lines = [line.strip() for line in str(error).splitlines() if " src/" not in line]
    return summary(RuntimeError(" ".join(filter(None, lines)) or str(error)))
