"""`compile` and `explain`, for a PyTorch model or an ONNX file."""

from __future__ import annotations

import contextlib
import copy
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from porosx.calls.signature import Examples
from porosx.capture import Source, file_kind, model_device
from porosx.cuda.driver import empty_cache
from porosx.engines.selection import choose_device, examples_device
from porosx.errors import FileError, OptionError, warn
from porosx.frontends import quantizing, speedup
from porosx.frontends.job import Job
from porosx.frontends.module import PorosModule
from porosx.options import PorosOptions, checked_options
from porosx.process import compile_lock, keeping_young
from porosx.report.paths import shorten_in_report
from porosx.report.progress import Progress
from porosx.report.report import Report
from porosx.runtime.program import Program
from porosx.storage import Bundle
from porosx.utils import outputs


def compile(model: Any, inputs: Any, options: PorosOptions | None = None) -> PorosModule:
    """Compile `model` for calls like `inputs`. docs/api.md gives every form of both."""
    options = checked_options(options)
    check_dump_dir(options)
    with compile_lock:
        start = time.perf_counter()
        module = (compile_onnx if _is_onnx(model) else _compile_torch)(model, inputs, options)
    module.report.compile_seconds = time.perf_counter() - start
    publish(module.report, options)
    return module


def compile_part(source: Source, examples: Examples, options: PorosOptions) -> PorosModule:
    """For a caller that runs the programs in its own way, only in Python. They are not warmed up or timed."""
    with compile_lock:
        module = _compile_torch(source, examples, options, serving=False)
    publish(module.report, options)
    return module


def explain(model: Any, inputs: Any, options: PorosOptions | None = None) -> Report:
    """The report that `compile` would give if every engine built and matched. Nothing is built."""
    options = checked_options(options)
    check_dump_dir(options)
    if _is_onnx(model):
        from porosx.lowering.onnx import OnnxLowerer, OnnxSource  # ONNX is slow to import.

        with compile_lock:
            report = OnnxLowerer(OnnxSource.open(model), inputs, options, building=False).plan()
    else:
        with compile_lock, _compiling(model, inputs, options, building=False) as job:
            verifier = next(job.faithful_captures())
            report, lowered = job.lower(verifier.captured, job.lowerer(verifier).plan)
            quantizing.describe(report, lowered, options)
    publish(report, options)
    return report


def _compile_torch(model: Any, inputs: Any, options: PorosOptions, *, serving: bool = True) -> PorosModule:
    with keeping_young() as collect:
        with _compiling(model, inputs, options, building=True) as job:
            module = job.compile(serving)
        if job.device.type == "cuda" and serving:  # Other callers collect once, after their last part.
            del job
            collect()  # FX graphs are full of cycles, and these hold copies of the weights.
            empty_cache()
    return module


def compile_again(source: Source, groups: list[Examples], old: Bundle, previous: Sequence[Program]) -> Bundle:
    """For a changed copy of a compiled model's own. It is neither timed nor cached."""
    options, device = old.options.replace(cache_dir=None, dump_dir=None), old.compiled.device
    job = Job(source, None, options, device, old.compiled.home, lambda stage: None, True)
    job.groups, job.previous = groups, previous
    for group in groups:  # To learn what it reads now.
        job.run_original(group.calls[-1].clone())
    module, _ = job.build()
    if job.caveat:
        warn(job.caveat)
    module.report.cuda_graph = old.report.cuda_graph
    return Bundle(module._compiled, module.report, old.options)


def compile_onnx(model: Any, inputs: Any, options: PorosOptions) -> PorosModule:
    """`model` is a path or an `OnnxSource`."""
    from porosx.lowering.onnx import OnnxLowerer, OnnxSource

    with Progress(options.debug) as progress, torch.inference_mode(False):
        progress.stage("reading the ONNX model")
        source = model if isinstance(model, OnnxSource) else OnnxSource.open(model)
        lowerer = OnnxLowerer(source, inputs, options)
        compiled, report, calls = lowerer.lower(progress.stage)
        module = PorosModule(compiled, report, options)
        if compiled.device.type == "cuda":
            module._warm_up(calls)
        progress.stage("timing")
        assert compiled.original is not None
        # A copy has a session of its own, which goes with it.
        speedup.measure(module, copy.copy(compiled.original), calls[-1])
        module.stats.reset_calls()
    if lowerer.fallbacks:
        warn(f"{report.model}: {lowerer.fallbacks[0]}")
    elif speedup.is_slower(report):
        warn(speedup.advice(report, options))
    return module


def _is_onnx(model: Any) -> bool:
    return isinstance(model, str | os.PathLike) and file_kind(model) == "onnx"


@contextlib.contextmanager
def _compiling(model: Any, inputs: Any, options: PorosOptions, *, building: bool) -> Iterator[Job]:
    home = model.device if isinstance(model, Source) else model_device(model)
    device = choose_device(options, home, inputs, building=building)
    with (
        Progress(options.debug) as progress,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device(device.index if device.type == "cuda" else -1),
    ):
        yield Job(model, inputs, options, device, home or examples_device(inputs), progress.stage, building)


def publish(report: Report, options: PorosOptions) -> None:
    shorten_in_report(report)
    if options.dump_dir is not None:
        for suffix in ("txt", "json", "dot", "html"):
            report.save(Path(options.dump_dir).expanduser() / f"report.{suffix}")
    if options.debug:
        print(report)


def check_dump_dir(options: PorosOptions) -> None:
    try:
        if options.dump_dir is not None:
            outputs.check_folder(options.dump_dir)
    except FileError as error:
        raise OptionError(f"dump_dir {error}") from None
