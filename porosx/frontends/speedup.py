"""`report.speedup`: a brief timing against the original, and what to try if the compiled model loses."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from porosx.calls.signature import Call
from porosx.cuda.timing import least_seconds
from porosx.frontends.module import PorosModule
from porosx.options import PorosOptions
from porosx.process import quiet
from porosx.report.records import TORCH, ReportData
from porosx.runtime.program import plain_inference

NOISE = 0.1
"""The share by which so brief a timing may be off."""
LEAST_CPU_LOSS_MS, LEAST_GPU_LOSS_MS = 2.0, 1.0
"""A smaller loss may be the fixed cost of a call, or the work of another process."""
_CALLS, _SECONDS = 10, 0.1
_CALLS_WITH_STATE = 3  # Restoring it takes time.


def measure(module: PorosModule, original: Callable[..., Any], call: Call) -> None:
    """Fill in the report's `speedup`, unless a side cannot repeat the call. The caller resets `stats`."""
    compiled, report = module._compiled, module.report
    stateful = compiled.shell is not None or any(program.state for program in compiled.programs)

    def milliseconds(function: Callable[..., Any]) -> float:
        def prepare() -> Callable[[], Any]:
            if stateful:  # It may have room for only one call, as a cache of fixed length does.
                last_call.close()
                last_call.enter_context(compiled.preserved())
            return functools.partial(call.clone().run, function)

        with compiled.preserved(), contextlib.ExitStack() as last_call:
            calls = _CALLS_WITH_STATE if stateful else _CALLS
            return 1e3 * least_seconds(prepare, compiled.device, calls, _SECONDS)

    before = after = math.inf
    with (
        contextlib.suppress(Exception),  # The model is compiled and checked, and a timing must not undo that.
        quiet(),
        plain_inference(compiled.device),
        torch.jit.optimized_execution(False),  # TorchScript's fuser would spend these calls compiling.
    ):
        for _ in range(2):  # A loss is believed only if it recurs.
            before, after = min(before, milliseconds(original)), min(after, milliseconds(module._forward))
            report.speedup, report.original_milliseconds = before / after, before
            if not is_slower(report):
                break


def is_slower(report: ReportData) -> bool:
    """Whether compiling has cost more time than noise and overhead explain."""
    if report.speedup is None or report.original_milliseconds is None:
        return False
    loss = report.original_milliseconds * (1 / report.speedup - 1)
    least = LEAST_CPU_LOSS_MS if report.device == "cpu" else LEAST_GPU_LOSS_MS
    return report.speedup < 1 - NOISE and loss > least


def advice(report: ReportData, options: PorosOptions) -> str:
    """The warning for a model that `is_slower`."""
    on_gpu, is_onnx, half = report.device != "cpu", report.route == "onnx", report.precision != "fp32"
    split = not is_onnx and any(segment.engine == TORCH for segment in report.segments)
    other = "onnxruntime" if report.engine == "openvino" else "openvino"
    tries = {
        'the fixes under "Left in PyTorch" in compiled.report': split,
        "use_fp16=True": on_gpu and not half,
        "float32, in which most CPUs are faster": half and not on_gpu,
        "use_cuda_graph=True": on_gpu and not options.use_cuda_graph,
        f'engine="{other}"': not on_gpu,
        "autotune=True": not is_onnx and not options.autotune,
        "the original model": True,
    }
    return (
        f"{report.model} is slower than {report.baseline} on the last example, "
        f"at {report.speedup:.2f} times its speed. Try {'; or '.join(one for one in tries if tries[one])}"
    )
