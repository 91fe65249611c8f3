"""The public `compile` and `explain`, which take every spelling of their arguments."""

from __future__ import annotations

import functools
import types
from pathlib import Path
from typing import Any, cast

import torch

from porosx.capture import Source
from porosx.capture.stored_inputs import stored_inputs
from porosx.frontends import compiler, generation, peers, quantizing
from porosx.frontends.backend import backend
from porosx.frontends.module import PorosModule
from porosx.options import PorosOptions, checked_options
from porosx.report.report import Report
from porosx.utils import atomic


def compile(
    model: Any = None, inputs: Any = None, options: PorosOptions | None = None, **keywords: Any
) -> PorosModule:
    """Compile `model` for calls like `inputs`. docs/api.md gives every form of both.

    `keywords` are those of Poros and Torch-TensorRT, which docs/migrating.md lists.
    """
    model, inputs, options, ir, dryrun = peers.compile_request(model, inputs, options, keywords)
    if dryrun:
        return cast(PorosModule, _dry_run(model, explain(model, inputs, options), dryrun))
    if ir == "torch_compile" and not inputs:
        return cast(PorosModule, torch.compile(model, backend=functools.partial(backend, options=options)))
    if generation.is_for_steps(model, inputs):
        from porosx.frontends.generation.compiling import compile_steps  # It imports transformers.

        steps, options = functools.partial(compile_steps, model), checked_options(options)
        return quantizing.quantize_steps(steps, options) if options.quantize else steps(options)
    return compiler.compile(model, stored_inputs(model) if inputs is None else inputs, options)


def explain(model: Any, inputs: Any = None, options: PorosOptions | None = None) -> Report:
    """The report that `compile` would give if every engine built and matched. Nothing is built."""
    if generation.is_for_steps(model, inputs):
        from porosx.frontends.generation.compiling import compile_steps

        return compile_steps(model, options, only_plan=True).report
    return compiler.explain(model, stored_inputs(model) if inputs is None else inputs, options)


def _dry_run(model: Any, report: Report, path: bool | str) -> torch.nn.Module:
    """As in Torch-TensorRT: the report is printed, and the result runs in PyTorch."""
    print(report)
    if isinstance(path, str):
        with atomic.replacing(Path(path).expanduser()) as file:
            file.write(str(report).encode())
    module = Source.open(model).module
    vars(module).setdefault("report", report)
    return module


# Torch-TensorRT's entry points for one front end: `torch_tensorrt.dynamo.compile` and `.ts.compile`.
dynamo = types.SimpleNamespace(compile=functools.partial(compile, ir="dynamo"))
ts = types.SimpleNamespace(compile=functools.partial(compile, ir="ts"))
