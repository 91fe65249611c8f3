"""`compare`: build, check and time each variant."""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from porosx.calls.signature import Call, dtype_name
from porosx.capture.files import file_kind
from porosx.compare.result import SUMMARIES, Comparison, Row, Sample
from porosx.compare.timing import Timer, interleave
from porosx.compare.variants import ModelVariants, Setting, Variant
from porosx.errors import FileError, OptionError, PorosError, PorosWarning, summary
from porosx.options import ENGINES, PorosOptions, checked_options
from porosx.process import compile_lock, preserved_generators, quiet, timing
from porosx.report import strings
from porosx.report.progress import Progress
from porosx.utils import outputs

if TYPE_CHECKING:
    from porosx.compare.config import Config

PEERS = ("torch.compile", "torch_tensorrt")
_CALLS = 3
_SAMPLED_VALUES = 10
Outputs = list[tuple[str, torch.Tensor]]


def compare(
    model: Any,
    inputs: Any = None,
    options: PorosOptions | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    peers: Sequence[str] = (),
    runs: int = 200,
    seconds: float = 2.0,
) -> Comparison:
    """Time every variant of `model` that the device allows, and measure its error against the original.

    `model`, `inputs` and `options` are those of `compile`; each variant sets its own engine and precision.
    `config` is a YAML file with the device and the shapes. `output` is a folder for the converted models and
    the summaries. `peers` adds `"torch.compile"` or `"torch_tensorrt"`. Each variant is timed on `runs`
    calls, or on fewer where those would take longer than `seconds`.
    """
    peers = [peers] if isinstance(peers, str) else list(peers)
    _check_arguments(peers, runs, seconds)
    options = checked_options(options)
    if output is not None:
        _check_output(output, [one for one in (model, config) if isinstance(one, str | os.PathLike)])
    with compile_lock, Progress() as progress, torch.no_grad(), preserved_generators():
        progress.stage("opening the model")
        target = _target(model, inputs, options, config, peers)
        calls = _calls(target)
        with _folder(output) as folder:
            rows, timers = _build_all(target, folder, calls, progress)
        progress.stage("timing")
        with timing():
            interleave(list(timers.values()), runs, seconds)
    tensors = calls[-1].flatten()[0]
    largest = max(tensors, key=lambda tensor: (tensor.ndim, tensor.numel()), default=torch.empty(()))
    batch = largest.shape[0] if largest.ndim > 1 else 1
    for row in rows:
        row.file = row.file if output is not None else None
        if row.variant in timers:
            _add_times(row, timers[row.variant], batch, rows[0])
    specs = zip(target.examples.signature.tensors, tensors, strict=True)
    described = [f"{spec.name}: {dtype_name(tensor.dtype)}{list(tensor.shape)}" for spec, tensor in specs]
    comparison = Comparison(target.name, _device_name(target.device), described, batch, rows)
    if output is not None:
        comparison.save(output)
    return comparison


def _check_arguments(peers: list[str], runs: Any, seconds: Any) -> None:
    if unknown := [peer for peer in peers if peer not in PEERS]:
        raise OptionError(f"peers may hold {' and '.join(map(repr, PEERS))}, not {unknown[0]!r}")
    if not isinstance(runs, numbers.Integral) or int(runs) < 1:
        raise OptionError(f"runs must be an integer of at least 1, not {runs!r}")
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise OptionError(f"seconds must be a finite number above 0, not {seconds!r}")


def _check_output(output: Any, read: list[outputs.AnyPath]) -> None:
    """Before the minutes that the builds may take. No file that is `read` may be written over."""
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"output must be the path of a folder, not {output!r}")
    outputs.check_folder(output)
    switches = (False, True)
    stems = {Setting(*one).stem for one in itertools.product(ENGINES, switches, switches)}
    # A model with external data is in a folder that is named as a variant is.
    names = [Path(*parts[-n:]) for parts in (Path(one).resolve().parts for one in read) for n in (1, 2)]
    for name in [*map(Path, SUMMARIES), *(name for name in names if Path(name.parts[0]).stem in stems)]:
        outputs.check_file(Path(output, name), keep=read)


def _target(model: Any, inputs: Any, options: PorosOptions, path: Any, peers: list[str]) -> ModelVariants:
    from porosx.compare.config import read_config

    config: Config | None = None if path is None else read_config(path)
    if config and config.inputs and inputs is not None:
        raise config.error(
            "input", "gives the shapes, and so do the inputs passed beside it; keep one of them"
        )
    if config and options.device is None:
        options = options.replace(**config.device)
        index = max(options.device_id, 0)
        if options.device == "GPU" and index >= torch.cuda.device_count():
            found = f"this machine has {torch.cuda.device_count() or 'none'}"
            raise config.error(
                "device",
                f"asks for GPU {index}, and {found}; write `device: cpu`, or pass --device",
            )
    if isinstance(model, str | os.PathLike) and file_kind(model) == "onnx":
        from porosx.compare.onnx_variants import OnnxVariants

        if peers:
            raise OptionError(f"{peers[0]} takes a PyTorch model, and {model} is an ONNX one")
        return OnnxVariants(model, inputs, options, config)
    from porosx.compare.torch_variants import TorchVariants

    return TorchVariants(model, inputs, options, config, peers)


@contextlib.contextmanager
def _folder(output: str | os.PathLike[str] | None) -> Iterator[Path]:
    if output is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    folder = Path(os.path.expanduser(output))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot use {folder} as the output folder: {error.strerror}") from None
    yield folder


def _calls(target: ModelVariants) -> list[Call]:
    """Calls of the optimum shapes, all of which the model is known to accept."""

    def shapes(call: Call) -> list[torch.Size]:
        return [tensor.shape for tensor in call.flatten()[0]]

    calls = [call for call in target.examples.calls if shapes(call) == shapes(target.examples.calls[-1])]
    return calls[:_CALLS]


def _build_all(
    target: ModelVariants, folder: Path, calls: list[Call], progress: Progress
) -> tuple[list[Row], dict[str, Timer]]:
    rows: list[Row] = []
    timers = {}
    expected: list[Outputs] = []
    for variant in target.variants(folder):
        progress.stage(f"building {variant.name}")
        try:
            row, timers[variant.name] = _build(target, variant, folder, calls, expected)
        except Exception as error:
            if not rows:
                raise PorosError(f"{target.name} fails on random inputs: {summary(error)}") from error
            row = Row(variant.name, reason=summary(error))
        rows.append(row)
    return rows, timers


def _build(
    target: ModelVariants, variant: Variant, folder: Path, calls: list[Call], expected: list[Outputs]
) -> tuple[Row, Timer]:
    """The first variant's outputs become `expected`."""
    with quiet(PorosWarning):  # The row says what fell back.
        built = variant.build()
    results = [target.outputs(built.adapt(call).run(built.function)) for call in calls]
    results = [[(name, tensor.to("cpu", copy=True)) for name, tensor in result] for result in results]
    expected += [] if expected else results
    file = built.file.relative_to(folder).as_posix() if built.file else None
    row = Row(variant.name, file, built.file_bytes, note=built.note)
    if target.noise:
        row.note = "; ".join(filter(None, [row.note, f"no error is given, as {target.noise} draws noise"]))
    else:
        row.mean_error, row.max_error = _errors(results, expected)
    for (name, _), (_, tensor) in zip(expected[0], results[0], strict=True):
        values = _real(tensor).flatten()[:_SAMPLED_VALUES].tolist()
        row.outputs.append(Sample(name, dtype_name(tensor.dtype), list(tensor.shape), values))
    return row, Timer(built.function, [built.adapt(call) for call in calls], target.device)


def _errors(results: list[Outputs], expected: list[Outputs]) -> tuple[float, float]:
    """The mean and the largest absolute difference. NaN where only one side is NaN."""
    differences = [torch.zeros(0, dtype=torch.float64)]
    for ours, theirs in zip(results, expected, strict=True):
        for (_, got), (name, wanted) in zip(ours, theirs, strict=True):
            if got.shape != wanted.shape:
                raise PorosError(f"{name} has the shape {list(got.shape)}, not {list(wanted.shape)}")
            got, wanted = _real(got).double(), _real(wanted).double()
            same = torch.isclose(got, wanted, rtol=0, atol=0, equal_nan=True)
            differences.append((got - wanted).abs().masked_fill(same, 0).flatten())
    joined = torch.cat(differences)
    return (float(joined.mean()), float(joined.max())) if joined.numel() else (0.0, 0.0)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _add_times(row: Row, timer: Timer, batch: int, original: Row) -> None:
    if timer.error is not None:
        row.reason = summary(timer.error)
        return
    median, p99 = (float(one) for one in np.percentile(timer.latencies, [50, 99]))
    row.median_ms, row.p99_ms, row.throughput, row.runs = (
        median * 1e3,
        p99 * 1e3,
        batch / median,
        len(timer.latencies),
    )
    row.speedup = original.median_ms and original.median_ms / row.median_ms


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    return f"the CPU ({strings.count(torch.get_num_threads(), 'thread')})"
