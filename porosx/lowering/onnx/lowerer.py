"""Choose the engine and precision for an ONNX model, and fall back when one fails."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from porosx.calls.signature import Call, Examples
from porosx.capture.onnx import examples
from porosx.capture.onnx.binding import OnnxBinder
from porosx.capture.onnx.source import OnnxSource
from porosx.engines import Engine, default_engine, engine_class, engine_classes, make_engine
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.engines.onnx.plans import serialise
from porosx.engines.selection import choose_device, examples_device
from porosx.errors import EngineError, OptionError, PorosError, summary
from porosx.lowering.build import Built, build_segment
from porosx.lowering.cache import EngineCache
from porosx.lowering.onnx import describe, precision, program
from porosx.lowering.onnx.quantization import layer_formats, quantization_of
from porosx.lowering.onnx.segment import PRECISIONS, OnnxSegment, widened
from porosx.options import PorosOptions
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled
from porosx.runtime.program import Part

_FALLBACK = default_engine(examples.CPU)


class OnnxLowerer:
    def __init__(
        self, source: OnnxSource, inputs: Any, options: PorosOptions, *, building: bool = True
    ) -> None:
        if options.engine != "auto" and not engine_class(options.engine).reads_onnx:
            *others, last = (f'"{engine.name}"' for engine in engine_classes() if engine.reads_onnx)
            raise OptionError(f'an ONNX model runs on {", ".join(others)} or {last}, not "{options.engine}"')
        if options.quantize:
            raise OptionError(
                "quantize takes a PyTorch model. An ONNX file that is quantised already runs as such "
                "without it, and compare(..., data=..., output=...) writes one"
            )
        self._source, self._options = source, options
        self._inputs = examples.canonical_inputs(source, inputs)
        self._device = choose_device(options, None, inputs, building=building)
        self._home = home if (home := examples_device(inputs)) != self._device else None
        aimed_at = torch.device("cuda") if options.device == "GPU" else self._device
        self._name = default_engine(aimed_at) if options.engine == "auto" else options.engine
        on_gpu = "cuda" in engine_class(self._name).devices
        self._low = options.compute_dtype or (source.stored_half if on_gpu else None)
        self.fallbacks: list[str] = []
        ignored = [
            name for name in ("unsupport_op_list", "autotune", "long_to_int") if getattr(options, name)
        ]
        self._notes = [f"{name} has no effect on an ONNX model, which is one engine" for name in ignored]

    def lower(self, stage: Callable[[str], None]) -> tuple[Compiled, Report, list[Call]]:
        """The compiled model, its report, and a call for each signature."""
        source, options, device = self._source, self._options, self._device
        if options.engine != "auto" and (reason := self._engine(self._name).unavailable()):
            raise EngineError(f"engine {self._name!r} cannot be used: {reason}")
        groups = examples.gather(
            source, self._inputs, lambda call: self._reference.run(call.args), options.is_dynamic
        )
        built = [self._build(group, stage) for group in groups]
        report = self._report(
            groups, [one.engine.name for one in built], built[0].engine.options.compute_dtype
        )
        describe.add_outcomes(report, built)
        binder = OnnxBinder([port.name for port in source.inputs], device)
        original = program.Original(serialise(widened(source)), binder)
        compiled = program.assemble(
            source, groups, list(map(self._part, built)), original, self._home, options
        )
        report.cuda_graph = compiled.programs[0].describe_replay()
        return compiled, report, [group.calls[-1].map(lambda tensor: tensor.to(device)) for group in groups]

    def plan(self) -> Report:
        """The report, with nothing built."""
        groups = examples.gather(self._source, self._inputs, lambda call: None, self._options.is_dynamic)
        engines = list(map(self._predict_engine, groups))
        return self._report(groups, engines, self._low if engines[0] == self._name else None)

    @functools.cached_property
    def _reference(self) -> OnnxRuntimeExecutable:
        """The model in float32, node by node, with none of ONNX Runtime's rewrites."""
        return OnnxRuntimeExecutable(serialise(widened(self._source)), optimise=False)

    def _engine(self, name: str, low: torch.dtype | None = None) -> Engine:
        options = self._options.replace(use_fp16=low == torch.float16, use_bf16=low == torch.bfloat16)
        return make_engine(
            name, options, self._device if "cuda" in engine_class(name).devices else examples.CPU
        )

    def _segment(self, group: Examples, low: torch.dtype | None) -> OnnxSegment:
        return OnnxSegment(self._source, group, low, lambda inputs: self._reference.run(inputs))

    def _build(self, group: Examples, stage: Callable[[str], None]) -> Built:
        """The first attempt that builds and matches. ONNX Runtime in float32 has nothing behind it."""
        cache = None if self._options.cache_dir is None else EngineCache(self._options.cache_dir)
        failures: list[str] = []
        for name, low in dict.fromkeys([(self._name, self._low), (self._name, None), (_FALLBACK, None)]):
            label, engine = f"{name} in {PRECISIONS[low]}", self._engine(name, low)
            stage(f"building for {label}")
            try:
                reason = engine.unavailable() or self._why_unsupported(engine)
                built = reason or build_segment(self._segment(group, low), engine, cache)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # ONNX's own tools are foreign code.
                built = summary(error)
            if isinstance(built, Built):
                if failures:
                    place = " on the CPU" if name == _FALLBACK else ""
                    self.fallbacks.append(f"it runs on {label}{place}. {'. '.join(failures)}")
                return built
            if self._options.require_full_compilation:
                failure = EngineError(f"{label} failed: {built}")
                raise PorosError(f"require_full_compilation is set, and {failure}") from failure
            if not any(earlier.endswith(built) for earlier in failures):
                failures.append(f"{label} failed: {built}")
        raise EngineError(f"{self._source.name}: {'. '.join(failures)}")

    def _why_unsupported(self, engine: Engine) -> str | None:
        products = sorted(self._source.op_types & precision.PRODUCTS)
        strict = not engine.options.compute_dtype and not engine.options.use_nvidia_tf32
        if products and strict and (library := engine.forces_tf32()):
            return f"use_nvidia_tf32 is off, and {library} computes onnx::{products[0]} in TF32"
        return None

    def _predict_engine(self, group: Examples) -> str:
        """The engine that `_build` is expected to end on."""
        engine = self._engine(self._name, self._low)
        try:
            if reason := self._why_unsupported(engine):
                raise EngineError(reason)
            self._notes += filter(None, [engine.parse_onnx(lambda: self._segment(group, None).model)])
        except EngineError as error:
            self.fallbacks.append(f"it would run on {_FALLBACK} on the CPU. {error}")
            return _FALLBACK
        return self._name

    def _part(self, built: Built) -> Part:
        engine, executable = built.engine, built.executable
        if engine.device != self._device:
            executable = program.OnHost(executable, self._device)
        return Part(engine.name, engine.version(), built.plan, executable, None, self._device)

    def _report(self, groups: list[Examples], engines: list[str], low: torch.dtype | None) -> Report:
        notes = list(dict.fromkeys(self.fallbacks + self._notes))
        report = describe.report(self._source, groups, engines, self._device, notes)
        quantization = quantization_of(model := self._source.editable())
        if quantization:
            report.quantization = layer_formats(model, PRECISIONS[low])
        report.precision = quantization.format if quantization else PRECISIONS[low]
        return report
