"""One signature of an ONNX model, built for an engine and checked against ONNX Runtime."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir
import torch
import xxhash
from torch import fx

from porosx.engines import Engine, Executable, Session, make_engine
from porosx.engines.onnx_plan import serialise
from porosx.engines.onnxruntime import OnnxRuntimeExecutable
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.engine import TensorRTEngine
from porosx.errors import EngineError
from porosx.lowering.cache import EngineCache, Entry, key_of
from porosx.onnx_model import precision, tensorrt
from porosx.onnx_model.examples import CPU
from porosx.onnx_model.source import OnnxSource
from porosx.options import PorosOptions
from porosx.report.records import Check
from porosx.runtime.program import Part
from porosx.signature import Examples, Signature
from porosx.verify.measure import FLOORS, Trial, judge

PRECISIONS = {None: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear", "MatMulNBits"}


@dataclass
class Lowered:
    part: Part
    precision: str
    check: Check
    seconds: float
    cached: bool


class OnHost(Executable):
    """A CPU engine for tensors that live elsewhere."""

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self._executable, self._device = executable, device

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        run = self._executable.session()
        return lambda inputs: [result.to(self._device) for result in run([tensor.cpu() for tensor in inputs])]


class Lowerer:
    """Builds one model in any engine and precision."""

    def __init__(self, source: OnnxSource, options: PorosOptions, device: torch.device) -> None:
        self.source = source
        self.options = options
        self.device = device

    @functools.cached_property
    def reference(self) -> OnnxRuntimeExecutable:
        """The model in float32, node by node, with none of ONNX Runtime's rewrites."""
        return OnnxRuntimeExecutable(serialise(self.widened()), optimise=False)

    def widened(self) -> onnx_ir.Model:
        model = self.source.editable()
        if self.source.stored_half:
            precision.widen(model)
        return model

    def engine(self, name: str, low: torch.dtype | None = None) -> Engine:
        options = self.options.replace(use_fp16=low == torch.float16, use_bf16=low == torch.bfloat16)
        return make_engine(name, options, self.device if name == "tensorrt" else CPU)

    def model_for(self, group: Examples, low: torch.dtype | None) -> bytes:
        """The model with the signature's sizes, in a precision."""
        model = self.widened()
        _pin_sizes(model, group.signature)
        if low is not None:
            precision.narrow(model, low, [call.args for call in group.calls])
        return serialise(model)

    def lower(self, group: Examples, name: str, low: torch.dtype | None) -> Lowered:
        """Raises `EngineError`. A mismatch is left in the result's check."""
        start, engine = time.perf_counter(), self.engine(name, low)
        model = self.model_for(group, low)
        if isinstance(engine, TensorRTEngine):
            if reason := self.tensorrt_obstacle(low):
                raise EngineError(reason)
            plan, executable, cached = self._through_parser(engine, model, group.signature)
        else:
            plan, executable, cached = model, engine.load(model), False
        if engine.device != self.device:
            executable = OnHost(executable, self.device)
        seconds = time.perf_counter() - start

        session = executable.session()
        samples = [call.args for call in group.calls] if self.options.verify else [group.calls[-1].args]
        results = [session([tensor.to(self.device) for tensor in sample]) for sample in samples]
        dtypes = [port.dtype for port in self.source.outputs]
        if [result.dtype for result in results[-1]] != dtypes:
            raise EngineError(f"{name} does not return the model's types, {', '.join(map(str, dtypes))}")
        tf32 = name == "tensorrt" and self.options.use_nvidia_tf32
        check = self._check(samples, results, low, tf32) if self.options.verify else Check()
        part = Part(name, engine.version(), plan, executable, None, self.device)
        return Lowered(part, PRECISIONS[low], check, seconds, cached)

    def _through_parser(
        self, engine: TensorRTEngine, model: bytes, signature: Signature
    ) -> tuple[bytes, Executable, bool]:
        """The plan, the loaded engine, and whether it came from the cache."""
        ranges = {spec.name: signature.shape_range(spec) for spec in signature.tensors}
        ranges = {name: one for name, one in ranges.items() if one.min != one.max}
        cache = None if self.options.cache_dir is None else EngineCache(self.options.cache_dir)
        key = key_of(fx.GraphModule({}, fx.Graph()), engine, xxhash.xxh3_128_hexdigest(model), repr(ranges))
        if cache and (entry := cache.get(key)):
            with contextlib.suppress(EngineError):
                return entry.plan, engine.load(entry.plan, entry.kernels), True
        plan = tensorrt.build(engine, model, ranges)
        executable = engine.load(plan)
        if cache:
            executable.session()  # TensorRT-RTX compiles its kernels now.
            cache.put(key, Entry(plan, executable.kernel_cache(), Check()))
        return plan, executable, False

    def tensorrt_obstacle(self, low: torch.dtype | None) -> str | None:
        if low is None and not self.options.use_nvidia_tf32 and library.is_rtx():
            products = sorted(self.source.op_types & precision.PRODUCTS)
            if products:
                return f"use_nvidia_tf32 is off, and TensorRT-RTX computes onnx::{products[0]} in TF32"
        return None

    def _check(
        self,
        samples: Sequence[Sequence[torch.Tensor]],
        results: Sequence[Sequence[torch.Tensor]],
        low: torch.dtype | None,
        tf32: bool,
    ) -> Check:
        trials = [
            Trial(got, self.reference.run(one), None) for got, one in zip(results, samples, strict=True)
        ]
        ported = {port.dtype for port in self.source.outputs}
        kinds = {PRECISIONS.get(dtype, "fp32") for dtype in (low, *ported)}
        if tf32 and self.source.op_types & precision.PRODUCTS:
            kinds.add("tf32")
        if self.source.op_types & _QUANTISERS:  # Eight bits, as in bf16.
            kinds.add("bf16")
        floor = max(FLOORS[kind] for kind in kinds)
        check = judge(trials, floor, self.options.tolerance)
        if check.verdict == "mismatch" and self.options.tolerance is None and (low or tf32):
            model = self.widened()
            precision.round_products(model, low or torch.float16, samples)  # TF32 has the digits of fp16.
            rounded = OnnxRuntimeExecutable(serialise(model), optimise=False)
            for trial, sample in zip(trials, samples, strict=True):
                trial.rounded = rounded.run(sample)
            check = judge(trials, floor)
        return check


def _pin_sizes(model: onnx_ir.Model, signature: Signature) -> None:
    """An axis that the file leaves open but no example varies is static, which makes for faster engines."""
    for value, spec in zip(model.graph.inputs, signature.tensors, strict=True):
        value.shape = onnx_ir.Shape([f"porosx_{n}" if isinstance(n, str) else n for n in spec.shape])
