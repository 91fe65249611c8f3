"""`compile` and `explain` for an ONNX file."""

from __future__ import annotations

import os
import time
from typing import Any

import torch

from porosx.devices import choose_device, examples_device
from porosx.engines import COMPILED_AT_LOAD
from porosx.engines.onnx_plan import serialise
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.errors import EngineError, OptionError, PorosError, summary, warn
from porosx.onnx_model import describe, examples, serving, tensorrt
from porosx.onnx_model.binding import OnnxBinder
from porosx.onnx_model.lowering import PRECISIONS, Lowered, Lowerer
from porosx.onnx_model.source import OnnxSource
from porosx.options import PorosOptions, checked_options
from porosx.report.progress import Progress
from porosx.report.report import Report
from porosx.runtime.module import PorosModule
from porosx.signature import Examples

Model = str | os.PathLike[str] | OnnxSource
_FALLBACK = "onnxruntime"


def compile_onnx(model: Model, inputs: Any, options: PorosOptions | None = None) -> PorosModule:
    start, options = time.perf_counter(), checked_options(options)
    with Progress(options.debug) as progress, torch.inference_mode(False):
        progress.stage("reading the ONNX model")
        job = _Job(model, inputs, options)
        lowerer = job.lowerer
        if options.engine != "auto" and (reason := lowerer.engine(job.engine).unavailable()):
            raise EngineError(f"engine {job.engine!r} cannot be used: {reason}")
        reference = lowerer.reference
        groups = examples.gather(
            job.source, job.spelt, lambda call: reference.run(call.args), options.is_dynamic
        )
        built = [job.lower(group, progress) for group in groups]
        original = serving.Original(serialise(lowerer.widened()), job.binder)
    report = describe.report(job.source, groups, [one.part.engine for one in built], job.device, job.notes)
    describe.add_outcomes(report, built)
    compiled = serving.assemble(job.source, groups, [one.part for one in built], original, job.home, options)
    report.cuda_graph = compiled.programs[0].describe_replay()
    report.compile_seconds = time.perf_counter() - start
    if job.setbacks:
        warn(f"{job.source.name}: {job.setbacks[0]}")
    module = PorosModule(compiled, report, options)
    if job.device.type == "cuda":
        module._warm_up([group.calls[-1].map(lambda tensor: tensor.to(job.device)) for group in groups])
        module.stats.reset_calls()
    return module


def explain_onnx(model: Model, inputs: Any, options: PorosOptions | None = None) -> Report:
    options = checked_options(options)
    job = _Job(model, inputs, options, planning=True)
    groups = examples.gather(job.source, job.spelt, lambda call: None, options.is_dynamic)
    engines = [job.foresee(group) for group in groups]
    report = describe.report(job.source, groups, engines, job.device, job.notes)
    report.precision = PRECISIONS[job.low if engines[0] == job.engine else None]
    return report


class _Job:
    """What is to be built, and what to try when that fails."""

    def __init__(self, model: Model, inputs: Any, options: PorosOptions, planning: bool = False) -> None:
        if options.engine in COMPILED_AT_LOAD:
            raise OptionError(
                f'an ONNX model runs on "tensorrt", "onnxruntime" or "openvino", not "{options.engine}"'
            )
        self.options = options
        self.source = model if isinstance(model, OnnxSource) else OnnxSource.open(model)
        self.spelt = examples.spell_out(self.source, inputs)
        self.device = choose_device(options, None, inputs, building=not planning)
        self.home = home if (home := examples_device(inputs)) != self.device else None
        self.binder = OnnxBinder([port.name for port in self.source.inputs], self.device)
        on_gpu = self.device.type == "cuda" or options.device == "GPU"
        self.engine = options.engine if options.engine != "auto" else "tensorrt" if on_gpu else _FALLBACK
        self.low = options.compute_dtype or (self.source.stored_half if self.engine == "tensorrt" else None)
        self.lowerer = Lowerer(self.source, options, self.device)
        self.setbacks: list[str] = []
        ignored = [
            name for name in ("unsupport_op_list", "autotune", "long_to_int") if getattr(options, name)
        ]
        self._remarks = [f"{name} has no effect on an ONNX model, which is one engine" for name in ignored]

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self.setbacks + self._remarks))

    def lower(self, group: Examples, progress: Progress) -> Lowered:
        """The first attempt that builds and matches. ONNX Runtime in float32 has nothing behind it."""
        attempts = list(dict.fromkeys([(self.engine, self.low), (self.engine, None), (_FALLBACK, None)]))
        failures: list[str] = []
        for name, low in attempts:
            label, last = f"{name} in {PRECISIONS[low]}", (name, low) == attempts[-1]
            progress.stage(f"building for {label}")
            try:
                if reason := self.lowerer.engine(name).unavailable():
                    raise EngineError(reason)
                lowered = self.lowerer.lower(group, name, low)
            except Exception as error:  # A parser, a runtime and ONNX's own tools are all foreign code.
                if last or isinstance(error, torch.OutOfMemoryError):
                    raise
                failure = summary(error)
            else:
                if lowered.check.verdict != "mismatch":
                    break
                failure = f"it does not match the plain model in ONNX Runtime: {lowered.check.detail}"
            self._record(failures, label, failure)
        if failures:
            place = " on the CPU" if name == _FALLBACK else ""
            self.setbacks.append(f"it runs on {label}{place}. {'. '.join(failures)}")
        return lowered

    def foresee(self, group: Examples) -> str:
        """The engine that `lower` is expected to end on. Only TensorRT's parser is asked, if it is there."""
        engine = self.lowerer.engine(self.engine)
        if not isinstance(engine, TensorRTEngine):
            return self.engine
        if engine.unavailable() and not library.is_rtx():
            self._remarks.append("TensorRT does not work here, so its parser has not seen the model")
            return self.engine
        try:
            if reason := self.lowerer.tensorrt_obstacle(self.low):
                raise EngineError(reason)
            tensorrt.check(self.lowerer.model_for(group, None))
        except EngineError as error:
            self.setbacks.append(f"it would run on {_FALLBACK} on the CPU. {error}")
            return _FALLBACK
        return self.engine

    def _record(self, failures: list[str], label: str, failure: str) -> None:
        if self.options.require_full_compilation:
            raise PorosError(f"require_full_compilation is set, and {label} failed: {failure}")
        if not any(earlier.endswith(failure) for earlier in failures):
            failures.append(f"{label} failed: {failure}")
