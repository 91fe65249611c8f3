"""`compile`, `explain` and `compare`, from parsed arguments."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from porosx.cli.models import resolve
from porosx.compare.run import compare as compare_variants
from porosx.compare.tensor_files import read_tensors
from porosx.engines.selection import allows_gpu
from porosx.frontends import compiler
from porosx.options import FIELDS, PorosOptions
from porosx.report.report import Report, format_of
from porosx.report.strings import printable
from porosx.utils import outputs


def compile_model(arguments: Namespace) -> None:
    options = _options(arguments)
    _check_outputs(arguments, arguments.output)
    model, inputs = resolve(arguments.model, arguments.input)
    compiled = compiler.compile(_placed(model, options), inputs, options)
    try:
        _publish(compiled.report, arguments)
    finally:  # A report that cannot be written must not lose the build.
        if arguments.output:
            outputs.write(arguments.output, compiled.save_to_buffer(), parents=True)
    if arguments.output:
        print(f"Saved to {printable(arguments.output)}")
    else:
        print("Nothing was saved; add --output FILE to keep the result")


def explain_model(arguments: Namespace) -> None:
    options = _options(arguments)
    _check_outputs(arguments)
    model, inputs = resolve(arguments.model, arguments.input)
    _publish(compiler.explain(_placed(model, options), inputs, options), arguments)


def compare_model(arguments: Namespace) -> None:
    options = _options(arguments)
    model, inputs = resolve(arguments.model, arguments.input, has_config=arguments.config is not None)
    timing = {name: value for name in ("runs", "seconds") if (value := getattr(arguments, name)) is not None}
    places = {"config": arguments.config, "output": arguments.output, "data": _data(arguments.data)}
    model = model if arguments.config else _placed(model, options)
    _show(compare_variants(model, inputs, options, peers=arguments.peer, **places, **timing))
    if arguments.output:
        print(f"Saved to {printable(str(Path(arguments.output, 'summary.xlsx')))}, with .csv, .json and .md")


def _options(arguments: Namespace) -> PorosOptions:
    fields = {name: value for name, value in vars(arguments).items() if name in FIELDS}
    device = fields.pop("device", {})
    return PorosOptions(**device | fields, calibration=_data(arguments.calibration))


def _data(path: str | None) -> Any:
    """A tuple in a file is one call, as it is in `inputs`."""
    found = None if path is None else read_tensors(path)
    return [found] if isinstance(found, tuple) else found


def _placed(model: Any, options: PorosOptions) -> Any:
    """A model that was made here goes where one from a file would: to the GPU, if there is one."""
    on_gpu = options.device != "CPU" and allows_gpu(options)
    if (
        isinstance(model, torch.nn.Module)
        and on_gpu
        and max(options.device_id, 0) < torch.cuda.device_count()
    ):
        return model.cuda(max(options.device_id, 0))
    return model


def _check_outputs(arguments: Namespace, saved: str | None = None) -> None:
    """Before the minutes that a build may take."""
    keep = [arguments.model, *filter(None, [arguments.calibration])]
    if saved is not None:
        outputs.check_file(saved, keep)
        keep.append(saved)
    for path in arguments.report:
        format_of(path)
        outputs.check_file(path, keep)


def _publish(report: Report, arguments: Namespace) -> None:
    if not getattr(arguments, "debug", False):  # Which prints it already.
        _show(report)
    for path in arguments.report:
        report.save(path)


def _show(result: Any) -> None:
    console = Console()
    if console.is_terminal:
        console.print(result)
    else:
        print(result)
