"""One model on its way through the compiler: capture, passes, partition, build, verify."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from porosx import ir
from porosx.calls.attributes import lost_attributes
from porosx.calls.binding import Binder
from porosx.calls.inputs import concrete_calls, gather_examples, statistics, with_static_optima
from porosx.calls.inputs.forms import input_forms
from porosx.calls.signature import Call, Examples, Signature
from porosx.calls.structure import flatten, unflatten
from porosx.capture import Source, captures
from porosx.capture.weights import named_tensors
from porosx.cuda.driver import empty_cache
from porosx.engines.selection import choose_engine
from porosx.errors import CaptureError, warn
from porosx.frontends import quantizing, speedup
from porosx.frontends.module import PorosModule
from porosx.ir.captured import Capture
from porosx.lowering import Lowered, Lowerer, require_full
from porosx.lowering.cache import EngineCache
from porosx.lowering.describe import describe_inputs
from porosx.lowering.usage import weigh_by_usage
from porosx.options import PorosOptions
from porosx.process import quiet
from porosx.report.records import TORCH, Check, Op, Segment
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, CompiledRegion, preserved
from porosx.runtime.program import Program
from porosx.runtime.stored_trace import StoredTrace
from porosx.storage.model_cache import ModelCache
from porosx.verify import Verifier

_SHELL = "shell"


class Job:
    def __init__(
        self,
        model: Any,
        inputs: Any,
        options: PorosOptions,
        device: torch.device,
        home: torch.device | None,
        stage: Callable[[str], None],
        building: bool,
    ) -> None:
        self.asked = options
        if options.quantize:  # The tolerance is then the budget, and no engine gets to use it up.
            options = options.replace(tolerance=None)
        self.options, self.device, self.stage = options, device, stage
        self.home = home if home != device else None
        self.engine = choose_engine(options, device, building=building)
        quantizing.check_options(options, self.engine)
        self.caveat: str | None = None
        """What the user must know of how quantising went."""
        self.dump_dir = None if options.dump_dir is None else Path(options.dump_dir).expanduser()
        self.rejected: list[str] = []
        self.cache = None if options.cache_dir is None else EngineCache(options.cache_dir)
        self.inputs = inputs
        """As the user gave them, or None for new weights."""
        self.previous: Sequence[Program] = ()
        self.source = model if isinstance(model, Source) else Source.open(model, device)
        self.binder = Binder(self.source.parameters)

    @functools.cached_property
    def groups(self) -> list[Examples]:
        self.stage("checking the examples")
        floats = (weight.dtype for weight in self.source.module.parameters() if weight.is_floating_point())
        groups = gather_examples(
            self.inputs,
            self.binder,
            self.run_original,
            self._place,
            self.device,
            is_dynamic=self.options.is_dynamic,
            float_dtype=next(floats, torch.get_default_dtype()),
        )
        self._warn_of_attributes()
        wanted = self.options.static_optimum or self.options.autotune
        groups = with_static_optima(groups, self.binder) if wanted else groups
        is_script = isinstance(self.source.module, torch.jit.ScriptModule)
        return [group.untyped() for group in groups] if is_script else groups

    def _warn_of_attributes(self) -> None:
        if isinstance(self.inputs, Examples):
            return
        for call in input_forms(self.inputs, self.binder)[0].calls:
            given = [*call.args, *call.kwargs.values()]
            for name in lost_attributes(given, unflatten(*flatten(given))):
                if name in self.source.reads:
                    return warn(
                        f"an example has the attribute {name}, which the model may read. The graph is for "
                        "calls without it; pass that value as an argument or an item"
                    )

    def _place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device) if tensor.device == self.home else tensor

    def run_original(self, call: Call) -> Any:
        source = self.source
        with quiet(), source.preserved(), torch.jit.optimized_execution(False), source.reads.recording():
            return call.run(source.module)

    def compile(self, serving: bool) -> PorosModule:
        model_cache = None
        if not isinstance(self.engine, str):
            self.engine.standalone_plans = self.engine.times_kernels = serving
        if self.cache and not isinstance(self.engine, str) and not self.options.quantize:
            model_cache = ModelCache.of(self.cache, self.source, self.inputs, self.engine)
        if model_cache and (found := model_cache.get(self.binder, self.home)):
            module = PorosModule(*found)
            # These examples have not been run, so any that holds indices waits for a real call.
            signatures = module._compiled.signatures
            calls = concrete_calls(self.inputs, self.binder, signatures, self.device, self.run_original)
            module._compiled.statistics = self._statistics(signatures, calls)
            floats = [call for call in calls[-1:] if all(t.is_floating_point() for t in call.flatten()[0])]
            self._make_ready(module, [call.map(self._place) for call in floats if serving], timed=False)
            self._warn(module.report, [])
            return module
        module, failures = self.build()
        self._make_ready(module, [group.calls[-1] for group in self.groups if serving], timed=True)
        self._warn(module.report, failures)
        if model_cache and module.report.coverage and not failures:
            model_cache.put(module._bundle)
        return module

    def build(self) -> tuple[PorosModule, list[str]]:
        """The module, and a line for each fault that was worked around."""
        routes = self.faithful_captures()
        while True:
            verifier = next(routes)
            capture = verifier.captured
            lowerer, stored = self.lowerer(verifier), self._stored(capture)
            report, lowered = self.lower(capture, lowerer.lower)
            report.notes += lowerer.notes
            if len(used := {segment.engine for segment in report.segments} - {TORCH}) == 1:
                (report.engine,) = used
            for trace, one in zip(stored, lowered[0] if stored else (), strict=False):
                cast(Program, one.program).trace = trace
            if self.options.require_full_compilation:
                require_full(report.segments)
            if self.options.autotune and self.device.type == "cuda":
                empty_cache()  # Or a lasting buffer would pin a large block that timing has left free.
            module = PorosModule(self.link(capture, lowered), report, self.options)
            self.stage("verifying the whole model")
            report.check = check_whole(verifier, module, [one for region in lowered for one in region])
            if report.check.verdict != "mismatch":
                if self.options.quantize:
                    module, self.caveat = quantizing.quantize(self, module, verifier, lowered)
                else:
                    quantizing.describe(report, lowered, self.options)
                return module, [line for region in lowered for one in region for line in one.failures]
            self.rejected.append(f"{capture.route}: the compiled model differs, as {report.check.detail}")

    def _stored(self, capture: Capture) -> list[StoredTrace | None]:
        """What lets new weights skip capture."""
        if capture.shell is not None or self.options.quantize:
            return []
        graphs = [trace.graph for trace in capture.regions[0].traces]
        named = named_tensors(self.source.module, [tensor for graph in graphs for tensor in ir.state(graph)])
        return [StoredTrace.of(graph, named, self.device) for graph in graphs] if named else []

    def _make_ready(self, module: PorosModule, calls: list[Call], *, timed: bool) -> None:
        self.stage("warming up")
        if self.device.type == "cuda":  # Or a small lasting buffer may pin a large block of the references'.
            empty_cache()
        calls = [call for call in calls if module._compiled.accepts(call)]
        with quiet():
            module._warm_up(calls)
        if timed and calls:
            self.stage("timing")
            is_graph = module._compiled.shell is None  # A shell may take another branch on a later call.
            with self.source.repeating() if is_graph else contextlib.nullcontext():
                speedup.measure(module, self.source.module, calls[-1])
        module.stats.reset_calls()
        if module._premises is not None:
            module._premises.forget_misses()
        module.report.cuda_graph = _describe_replay(module)
        module._compiled.offload()

    def faithful_captures(self) -> Iterator[Verifier]:
        """A verifier for each route's capture that computes what the model does; then an error."""
        calls = [call for group in self.groups for call in group.calls]
        self.stage("capturing")
        try:
            for capture in captures(self.source, self.groups, self.options):
                keep_state = functools.partial(preserved, self.source, capture.shell)
                verifier = Verifier(self.options, self.device, capture, calls, keep_state)
                check = verifier.capture() if self.options.verify else Check()
                if check.verdict == "mismatch":
                    self.rejected.append(
                        f"{capture.route}: its graph differs from the model, as {check.detail}"
                    )
                else:
                    yield verifier
        except CaptureError as error:
            if not self.rejected:
                raise
            raise CaptureError("\n".join([str(error), *self.rejected])) from error
        raise CaptureError("\n".join([f"{self.source.name} cannot be captured faithfully", *self.rejected]))

    def lowerer(self, verifier: Verifier) -> Lowerer:
        return Lowerer(
            self.options, self.device, self.engine, verifier, self.cache, self.stage, previous=self.previous
        )

    def lower(self, capture: Capture, lower: Callable[..., Lowered]) -> tuple[Report, list[list[Lowered]]]:
        """Apply `lower` to each trace of each region, and report on them in execution order."""
        report = Report(
            self.source.name,
            str(self.device),
            TORCH if isinstance(self.engine, str) else self.engine.name,
            "fp16" if self.options.use_fp16 else "bf16" if self.options.use_bf16 else "fp32",
            capture.route,
            describe_inputs([group.signature for group in self.groups]),
            notes=[*capture.notes, *self.rejected],
        )
        several = capture.shell is not None or len(capture.regions[0].traces) > 1
        results: list[list[Lowered]] = []
        for number, region in enumerate(capture.regions):
            report.segments += _shell_segments(capture, number)
            results.append([])
            for variant, trace in enumerate(region.traces):
                label = (
                    region.name + (f", shape {variant + 1}" if len(region.traces) > 1 else "")
                    if several
                    else ""
                )
                dump_dir = self.dump_dir
                if dump_dir is not None and several:
                    dump_dir /= f"region_{number}_shape_{variant}"
                lowered = lower(trace, label, len(report.segments), dump_dir)
                for record in lowered.passes:
                    record.region = label
                report.segments += lowered.segments
                report.passes += lowered.passes
                report.notes += lowered.failures
                results[-1].append(lowered)
        report.segments += _shell_segments(capture, len(capture.regions))
        if capture.shell is not None:
            in_shell = [op for one in report.segments if one.region == _SHELL for op in one.details]
            keep_state = functools.partial(preserved, self.source, capture.shell)
            weigh_by_usage(capture, self.groups, keep_state, in_shell, results)
        return report, results

    def link(self, capture: Capture, lowered: list[list[Lowered]]) -> Compiled:
        regions = [
            CompiledRegion(region.name, [one.program for one in results if one.program], region.original)
            for region, results in zip(capture.regions, lowered, strict=True)
        ]
        if capture.shell is None:
            signatures = [trace.signature for trace in capture.regions[0].traces]
        else:
            asked = [group.signature for group in self.groups]
            signatures = [one.assuming(capture.autograd.assumptions(len(one.tensors))) for one in asked]
        return Compiled(
            self.device,
            self.binder,
            signatures,
            regions,
            capture.original,
            capture.shell,
            self.source,
            self.home,
            examples=[
                one._replace(calls=[call.map(torch.Tensor.cpu) for call in one.calls]) for one in self.groups
            ],
            statistics=self._statistics(signatures, [call for one in self.groups for call in one.calls]),
        )

    def _statistics(self, signatures: Sequence[Signature], calls: Sequence[Call]) -> statistics.Statistics:
        return statistics.measure(signatures, calls) if self.options.use_fp16 else {}

    def _warn(self, report: Report, failures: list[str]) -> None:
        if self.caveat:
            warn(self.caveat)
        if isinstance(self.engine, str):
            warn(f"running the passes and CUDA graphs alone, without an engine: {self.engine}")
        elif failures:
            more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
            warn(f"{failures[0]}{more}. The result is right, but slower; see compiled.report")
        elif self.caveat:  # It is the one warning, and the report has the rest.
            return
        elif not report.coverage and any(segment.engine != TORCH for segment in report.segments):
            warn("every engine is in a branch that no example takes. See compiled.report")
        elif not report.coverage:
            reason = next((segment.reason for segment in report.segments), "the model has no op to lower")
            warn(f"nothing was lowered to {report.engine}: {reason}. See compiled.report")
        elif speedup.is_slower(report):
            warn(speedup.advice(report, self.options))


def check_whole(verifier: Verifier, forward: Callable[..., Any], lowered: list[Lowered]) -> Check:
    if not verifier.options.verify:
        return Check()
    capture, bound = verifier.captured, 0.0
    if capture.shell is None:  # Each program is then the whole model, for its shapes.
        if all(one.cached for one in lowered):
            return max((one.check for one in lowered), key=lambda c: (c.verdict != "verified", c.error))
        bound = max(one.check.bound or 0.0 for one in lowered)
    check = verifier.model(forward, bound if math.isfinite(bound) else 0.0)
    doubts = [one.check for one in lowered if one.check.verdict == "inconclusive"]
    if check.verdict == "mismatch" and (capture.shell is not None or doubts) and check.error is not None:
        # The capture is faithful and each graph matches it, so rounding has changed a decision.
        detail = f"each graph matches PyTorch, but rounding changes a later decision, so that {check.detail}"
        return Check("inconclusive", check.error, check.bound, doubts[0].detail if doubts else detail)
    if check.verdict == "verified" and doubts and capture.shell is None:
        return Check("inconclusive", check.error, doubts[0].bound, doubts[0].detail)
    return check


def _shell_segments(capture: Capture, before: int) -> list[Segment]:
    last = len(capture.regions)
    ops = [op for op in (capture.shell.ops if capture.shell else []) if min(op.before, last) == before]
    details = [Op(op.name, op.module, op.source, op.reason) for op in ops]
    return [Segment(TORCH, details, region=_SHELL)] if details else []


def _describe_replay(module: PorosModule) -> str:
    if failures := module.stats.capture_failures:
        return f"not for all of it, because recording failed: {min(failures)}"
    texts = dict.fromkeys(program.describe_replay() for program in module._compiled.programs)
    each = "in each region: " if module._compiled.shell is not None and any(texts) else ""
    return each + "; ".join(texts)
