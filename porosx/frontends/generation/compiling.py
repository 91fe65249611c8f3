"""`compile(model)` and `explain(model)`, for a model that brings no examples but generates."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, cast

from porosx.calls.binding import Binder
from porosx.capture import Source, model_device
from porosx.engines.selection import choose_device
from porosx.errors import PorosError
from porosx.frontends.compiler import check_dump_dir, publish
from porosx.frontends.generation.building import CROSS, DECODE, ENCODER, STEP
from porosx.frontends.generation.generator import Generator
from porosx.frontends.module import PorosModule
from porosx.options import PorosOptions, checked_options
from porosx.process import compile_lock, keeping_young
from porosx.report.records import TORCH
from porosx.report.report import Report
from porosx.runtime.compiled import Compiled, CompiledRegion

_VERDICTS = ("verified", "unchecked", "inconclusive", "mismatch")


def compile_steps(model: Any, options: PorosOptions | None, *, only_plan: bool = False) -> PorosModule:
    """A module with no program for `forward` itself. Its `Generator` takes every call."""
    options = checked_options(options)
    check_dump_dir(options)
    with compile_lock, keeping_young():
        start, home = time.perf_counter(), model_device(model)
        device = choose_device(options, home, (), building=not only_plan)
        source = Source.open(model, device)
        regions = [CompiledRegion("forward", [], source.module)]
        compiled = Compiled(device, Binder(source.parameters), [], regions, source.module, None, source)
        compiled.home = home if home != device else None
        module = PorosModule(compiled, Report(source.name, str(device), TORCH, "fp32"), options)
        report = module.report
        if reason := build_steps(cast(Generator, module._generator), report, only_plan=only_plan):
            if options.require_full_compilation:
                raise PorosError(f"require_full_compilation is set, but generate() runs in PyTorch: {reason}")
            report.notes.append(f"generate() runs in PyTorch: {reason}")
    report.compile_seconds = None if only_plan else time.perf_counter() - start
    publish(report, options)
    return module


def build_steps(generator: Generator, report: Report, *, only_plan: bool = False) -> str | None:
    """Compile each part, and describe them in `report`. Returns why `generate` runs in PyTorch instead."""
    programs, parts = generator.programs, dict[str, Report]()

    def build(name: str, *part: Any) -> None:
        parts[name] = programs.build(name, *part, only_plan=only_plan)

    if isinstance(reason := programs.prepare(build), str):
        return reason
    _merge(report, {name: parts[name] for name in (ENCODER, CROSS, STEP, DECODE) if name in parts})
    return None


def _merge(report: Report, parts: dict[str, Report]) -> None:
    """The report of the step that makes the tokens, with the segments of every part."""
    main = DECODE if DECODE in parts else STEP
    vars(report).update(
        vars(parts[main]), model=report.model, segments=[], passes=[], notes=report.notes, quantization=[]
    )
    for name, part in parts.items():
        first = len(report.segments)
        for segment in part.segments:
            after = [first + index for index in segment.after]
            report.segments.append(dataclasses.replace(segment, region=name, after=after))
        report.passes += [dataclasses.replace(record, region=name) for record in part.passes]
        report.notes += part.notes
        report.quantization += part.quantization if name != STEP or name == main else []
    checks = (part.check for part in parts.values())
    report.check = max(checks, key=lambda check: (_VERDICTS.index(check.verdict), check.error or 0.0))
