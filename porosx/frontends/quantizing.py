"""`PorosOptions.quantize`: from a compiled and verified module to a quantised one, and the report on it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import fx

from porosx.calls.inputs import Input
from porosx.calls.inputs.batches import read_calls
from porosx.calls.structure import flatten
from porosx.engines import Engine
from porosx.errors import EngineError, warn
from porosx.frontends.module import PorosModule
from porosx.ir import quantization
from porosx.ir.captured import Capture, Trace
from porosx.lowering import Lowered, Lowerer
from porosx.lowering.quantization.budget import MetricBudget
from porosx.lowering.quantization.calibration import Graphs
from porosx.lowering.quantization.search import Outcome, Search
from porosx.options import UNSAVED, PorosOptions
from porosx.passes.quantizable import Quantizable, distinct_names, find_layers
from porosx.report import strings
from porosx.report.records import Check, LayerFormat
from porosx.report.report import Report
from porosx.verify import Verifier

if TYPE_CHECKING:
    from porosx.frontends.job import Job

_WIDE = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def check_options(options: PorosOptions, engine: Engine | str) -> None:
    """Before any time is spent."""
    if not options.quantize:
        if unused := [name for name in UNSAVED if getattr(options, name) is not None]:
            warn(f"{unused[0]} has no effect, since quantize is not set")
        return
    kernels = engine if isinstance(engine, str) else engine.kernels(str(options.quantize))
    if isinstance(kernels, str):
        raise EngineError(
            f'quantize="{options.quantize}" cannot be used: {kernels}. "int8" and "int8_weights" run on a '
            'CPU in ONNX Runtime and OpenVINO; they and "fp8" run on a GPU in the Triton engine'
        )


def describe(report: Report, lowered: Sequence[Sequence[Lowered]], options: PorosOptions) -> None:
    """Record the layers of a model that came quantised, or those that `explain` expects to be."""
    graphs: list[fx.GraphModule] = [one.graph for region in lowered for one in region if one.graph]
    layers = [layer for graph in graphs for layer in find_layers(graph)]

    def record(layer: Quantizable) -> tuple[str, str]:
        if layer.obstacle or not options.quantize:
            return _format(
                layer
            ), layer.obstacle or "the model has it in floats, or in no form that the engine runs"
        return options.quantize, "if it is faster so, and the budget holds"

    _record(report, layers, record)


def quantize(
    job: Job, plain: PorosModule, verifier: Verifier, lowered: Sequence[Sequence[Lowered]]
) -> tuple[PorosModule, str | None]:
    """The module to use, and the warning that is due."""
    options, capture, compiled = job.asked, verifier.captured, plain._compiled
    engine = cast(Engine, job.engine)
    kernels = cast(quantization.Kernels, engine.kernels(str(options.quantize)))
    regions = [
        dataclasses.replace(
            region,
            traces=[
                dataclasses.replace(t, graph=one.graph or t.graph)
                for t, one in zip(region.traces, found, strict=True)
            ],
        )
        for region, found in zip(capture.regions, lowered, strict=True)
    ]
    graphs = Graphs(dataclasses.replace(capture, regions=regions), verifier.preserved)
    build = functools.partial(_build, job, verifier, plain.report.notes)
    search = Search(options, engine, kernels, graphs, build, plain, job.groups, job.cache, job.stage)
    given = options.calibration
    data = None if given is None else read_calls(given, "calibration", compiled.binder, compiled.signatures)
    outcome = search.run(data, compiled.source.module if compiled.source and not compiled.home else plain)
    module = plain if isinstance(outcome, str) else outcome.module
    plain.options = options

    def record(layer: Quantizable) -> tuple[str, str]:
        candidate, choice = search.candidates[layer.key], search.choice
        reason, level = choice.reasons.get(layer.key), choice.levels.get(layer.key)
        if level is None or isinstance(outcome, str):
            return _format(layer), candidate.obstacle or (reason if level is None else None) or str(outcome)
        how = f"{candidate.options[level]}{', smoothed' * (layer.key in search.smoothed)}"
        return search.format, f"{how}; {reason or 'faster, and within the budget'}"

    _record(module.report, list(graphs.layers.values()), record)
    if isinstance(outcome, str):
        plain.report.notes.append(f"it is not quantised, since {outcome}")
        advice = ". Raise the budget, or give a metric" if "budget" in outcome else ""
        return (
            plain,
            f"{plain.report.model} is not quantised, since {outcome}{advice}. See report.quantization",
        )
    _conclude(outcome, plain.report, search)
    if given is None and search.format != "int8_weights":
        return module, (
            "there is no calibration data, so the examples gave the ranges of activations, and other inputs "
            "may lose more accuracy. Set PorosOptions.calibration to real inputs"
        )
    is_made_up = job.inputs is None or flatten(job.inputs, (Input,))[0]
    if given is not None and not is_made_up and (error := search.error_beyond_calibration(module)):
        unlike = (
            f"in 8 bits the example has a relative error of {error:.2g}, far above the calibration data's"
        )
        module.report.notes.append(unlike)
        return (
            module,
            f"{unlike}. If real inputs are like the example, calibrate on data that is prepared as they are",
        )
    return module, None


def quantize_steps(compile: Callable[[PorosOptions], PorosModule], options: PorosOptions) -> PorosModule:
    """A model that generates. Its steps keep to the tolerance, so the metric can only refuse the whole."""
    if options.calibration is not None:
        warn("calibration has no effect on generate(), whose steps are quantised without data")
    module = compile(options)
    if (reason := judge_steps(module)) is None:
        return module
    plain = compile(options.replace(quantize=None, tolerance=None))
    wide = plain.report.precision
    plain.report.quantization = [LayerFormat(one.name, wide, reason) for one in module.report.quantization]
    warn(f"{plain.report.model} is not quantised, since {reason}. A lower tolerance quantises fewer layers")
    return plain


def judge_steps(module: PorosModule) -> str | None:
    """How a module that only generates misses the budget of its metric, if it does."""
    options, compiled = module.options, module._compiled
    if options.metric is None or compiled.source is None or module.report.precision != options.quantize:
        return None
    with module._staying_offloaded():
        if not compiled.home:  # The metric's tensors are then on the device.
            compiled.reload()
        budget = MetricBudget(options, compiled.source.module, compiled.source.preserved)
    check = budget.check(module)
    module.stats.reset_calls()
    if check.verdict == "mismatch":
        return f"{check.detail} in 8 bits, and the budget is {budget}"
    module.report.notes.append(f"quantised within {budget}, {check.detail}")
    return None


def _build(
    job: Job, verifier: Verifier, known: list[str], capture: Capture, final: bool
) -> PorosModule | str:
    """`known` has the faults that the unquantised model has met too."""
    options = job.options.replace(autotune=False, verify=final and job.options.verify)
    verifier = dataclasses.replace(verifier, options=options, captured=capture)
    cache, stage = (job.cache, job.stage) if final else (None, lambda text: None)
    lowerer = Lowerer(options, job.device, job.engine, verifier, cache, stage, optimised=True)

    def lower(trace: Trace, label: str, first_index: int, dump_dir: Path | None) -> Lowered:
        return lowerer.lower(
            trace, label, first_index, dump_dir / "quantized" if dump_dir and final else None
        )

    report, lowered = job.lower(capture, lower)
    faults = (line for region in lowered for one in region for line in one.failures if line not in known)
    if fault := next(faults, None):
        return f"in 8 bits {fault}"
    report.notes += lowerer.notes
    return PorosModule(job.link(capture, lowered), report, job.asked)


def _conclude(outcome: Outcome, plain: Report, search: Search) -> None:
    """The verdict is no better than that on the unquantised model, on which it builds."""
    report, check, calibration = outcome.module.report, outcome.check, search.calibration
    if plain.check.verdict == "unchecked":
        check = Check(detail=f"but for the budget: {check.detail}")
    elif plain.check.verdict != "verified":
        check = dataclasses.replace(
            check, verdict="inconclusive", detail=f"unquantised, {plain.check.detail}"
        )
    elif not calibration.held and not search.budget.metric:
        detail = "within the budget, but no call was left that calibration had not used"
        check = dataclasses.replace(check, verdict="inconclusive", detail=detail)
    report.check, report.passes = check, plain.passes
    calibrated = f", calibrated on {strings.count(calibration.count, 'call')}" if calibration.count else ""
    note = f"quantised within {search.budget}{calibrated}"
    if (speedup := outcome.speedup) is not None:
        note += (
            f"; briefly timed, it runs at {speedup:.2f} times the speed of the same model compiled without"
        )
    report.notes.append(note)


def _record(
    report: Report, layers: list[Quantizable], record: Callable[[Quantizable], tuple[str, str]]
) -> None:
    names, last = distinct_names(layers), {layer.key: layer for layer in layers}
    report.quantization = [LayerFormat(names[key], *record(layer)) for key, layer in last.items()]
    narrow = (one.format for one in report.quantization if "8" in one.format)
    report.precision = next(narrow, report.precision)


def _format(layer: Quantizable) -> str:
    if layer.node.target not in quantization.REFERENCES:
        return _WIDE.get(layer.node.meta["val"].dtype, "fp32")
    rounding = quantization.rounding_of(layer.node)
    return rounding.format + ("_weights" if rounding.scaling == "none" else "")
