"""One signature of an ONNX model, built for an engine and checked against ONNX Runtime."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir
import torch
import xxhash

from porosx.calls.signature import Examples, ShapeRange, Signature
from porosx.capture.onnx.source import OnnxSource
from porosx.cuda.hardware import capability, has_tf32
from porosx.engines import Engine, Session
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.engines.onnx.plans import serialise
from porosx.errors import EngineError
from porosx.lowering.build import Buildable, build_segment
from porosx.lowering.cache import key_for
from porosx.lowering.onnx import noise, precision
from porosx.lowering.onnx.quantization import quantization_of
from porosx.report.records import Check
from porosx.verify.measure import FLOORS, Trial, judge

PRECISIONS = {None: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_DRAWS = 3


def widened(source: OnnxSource) -> onnx_ir.Model:
    """The model in float32."""
    model = source.editable()
    if source.stored_half:
        precision.widen(model)
    return model


@dataclass
class OnnxSegment(Buildable):
    source: OnnxSource
    examples: Examples
    low: torch.dtype | None
    """The 16-bit type to compute in."""
    reference: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
    reference_name = "the plain model in ONNX Runtime"

    @functools.cached_property
    def model(self) -> bytes:
        """With the signature's sizes, in the precision."""
        model = widened(self.source)
        _pin_sizes(model, self.examples.signature)
        if self.low is not None:
            precision.narrow(model, self.low, [call.args for call in self.examples.calls])
        return serialise(model)

    @property
    def _ranges(self) -> dict[str, ShapeRange]:
        signature = self.examples.signature
        ranges = {spec.name: signature.shape_range(spec) for spec in signature.tensors}
        return {name: one for name, one in ranges.items() if one.min != one.max}

    def key(self, engine: Engine) -> str:
        return key_for(engine, [xxhash.xxh3_128_hexdigest(self.model), repr(self._ranges)])

    def build(self, engine: Engine) -> bytes:
        return engine.build_onnx(self.model, self._ranges)

    def check(self, engine: Engine, session: Session, cached: bool) -> Check:
        options, low = engine.options, self.low
        samples = [call.args for call in self.examples.calls[0 if options.verify else -1 :]]
        results = [session([tensor.to(engine.device) for tensor in sample]) for sample in samples]
        dtypes = [port.dtype for port in self.source.outputs]
        if [result.dtype for result in results[-1]] != dtypes:
            raise EngineError(f"it does not return the model's types, {', '.join(map(str, dtypes))}")
        if not options.verify:
            return Check()
        plain = self.source.editable()
        if drawing := noise.random_nodes(plain):
            return self._check_with_noise(engine, session, f"it draws noise with onnx::{drawing[0].op_type}")
        tf32 = (
            engine.device.type == "cuda" and options.use_nvidia_tf32 and has_tf32(capability(engine.device))
        )
        trials = [Trial(got, self.reference(one), None) for got, one in zip(results, samples, strict=True)]
        ported = {port.dtype for port in self.source.outputs}
        kinds = {PRECISIONS.get(dtype, "fp32") for dtype in (low, *ported)}
        if tf32 and self.source.op_types & precision.PRODUCTS:
            kinds.add("tf32")
        if (quantization := quantization_of(plain)) and quantization.rounds_activations:
            kinds.add("quantised")
        floor = max(FLOORS[kind] for kind in kinds)
        check = judge(trials, floor, options.tolerance)
        if (
            check.verdict == "mismatch"
            and options.tolerance is None
            and (low or tf32 or "quantised" in kinds)
        ):
            model = widened(self.source)
            if low or tf32:  # TF32 has the digits of fp16.
                precision.round_products(model, low or torch.float16, samples)
            precision.round_before_quantisers(model)
            rounded = OnnxRuntimeExecutable(serialise(model), optimise=False)
            for trial, sample in zip(trials, samples, strict=True):
                trial.rounded = rounded.run(sample)
            check = judge(trials, floor)
        return check

    def _check_with_noise(self, engine: Engine, session: Session, cause: str) -> Check:
        """This very plan cannot be compared. One of the same model with fixed noise can, and must match."""
        sample = self.examples.calls[-1].args
        ours = [session([tensor.to(engine.device) for tensor in sample]) for _ in range(_DRAWS)]
        theirs = [self.reference(sample) for _ in range(_DRAWS)]
        if all(_agreements(ours)) and not any(_agreements(theirs)):
            return Check("mismatch", detail=f"{cause}, and the engine draws the same in every call")
        detail = f"{cause}, so no two runs agree"
        model = widened(self.source)
        if not noise.fix_noise(model):
            return Check("inconclusive", detail=detail)
        source = OnnxSource(self.source.name, onnx_ir.to_proto(model))
        reference = OnnxRuntimeExecutable(serialise(model), optimise=False)
        built = build_segment(dataclasses.replace(self, source=source, reference=reference.run), engine, None)
        if isinstance(built, str):
            return Check("mismatch", detail=f"with its noise fixed, {built}")
        detail += "; the figures are those of a second build, with the noise fixed"
        return dataclasses.replace(built.check, verdict="inconclusive", detail=detail)


def _agreements(runs: Sequence[Sequence[torch.Tensor]]) -> list[bool]:
    """For each pair of runs, whether their results are the same."""
    return [all(map(torch.equal, first, second)) for first, second in itertools.combinations(runs, 2)]


def _pin_sizes(model: onnx_ir.Model, signature: Signature) -> None:
    """An axis that the file leaves open but no example varies is static, which makes for faster engines."""
    for value, spec in zip(model.graph.inputs, signature.tensors, strict=True):
        value.shape = onnx_ir.Shape([f"porosx_{n}" if isinstance(n, str) else n for n in spec.shape])
