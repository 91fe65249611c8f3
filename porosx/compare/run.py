"""`compare`: build, check and time each variant."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from porosx.calls.signature import Call, dtype_name
from porosx.calls.structure import flatten
from porosx.capture.files import file_kind
from porosx.compare import accuracy
from porosx.compare.accuracy import Outputs
from porosx.compare.result import SUMMARIES, Comparison, Row, Sample
from porosx.compare.timing import Timer, interleave
from porosx.compare.variants import BuiltVariant, ModelVariants, Setting, Variant
from porosx.errors import FileError, OptionError, PorosError, PorosWarning, summary
from porosx.options import ENGINES, FORMATS, PorosOptions, checked_options, is_data
from porosx.process import compile_lock, preserved_generators, quiet, timing
from porosx.report import strings
from porosx.report.progress import Progress
from porosx.utils import outputs

if TYPE_CHECKING:
    from porosx.compare.config import Config

PEERS = ("torch.compile", "torch_tensorrt")
_CALLS = 3
_SAMPLED_VALUES = 10
Metric = Callable[[Any], float]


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
    data: Any = None,
    metric: Metric | None = None,
) -> Comparison:
    """Time every variant of `model` that the device allows, and measure its error against the original.

    `model`, `inputs` and `options` are those of `compile`; each variant sets its own engine and precision.
    `config` is a YAML file with the device and the shapes. `output` is a folder for the converted models and
    the summaries. `peers` adds `"torch.compile"` or `"torch_tensorrt"`. Each variant is timed on `runs`
    calls, or on fewer where those would take longer than `seconds`.

    `data` is real calls, and `metric(module)` a number where higher is better. Each adds a column, and serves
    the quantised variants as `calibration` or `metric` where the options have none.
    """
    peers = [peers] if isinstance(peers, str) else list(peers)
    _check_arguments(peers, runs, seconds)
    options, data = checked_options(options), accuracy.rereadable(data)
    if data is not None and not is_data(data):
        raise OptionError(f"data must be an iterable of calls, such as a list or a DataLoader, not {data!r}")
    given, metric = (
        options.calibration,
        options.replace(metric=options.metric if metric is None else metric).metric,
    )
    options.calibration = data if given is None else accuracy.rereadable(given)
    options.metric = options.metric or metric
    if output is not None:
        _check_output(output, [one for one in (model, config) if isinstance(one, str | os.PathLike)])
    with compile_lock, Progress() as progress, torch.no_grad(), preserved_generators():
        progress.stage("opening the model")
        target = _target(model, inputs, options, config, peers)
        calls = _calls(target)
        for name, one in (("data", data), ("calibration", None if given is None else options.calibration)):
            if one is not None:  # Before the minutes that the builds may take.
                collections.deque(accuracy.calls_of(target, one, name), maxlen=0)
        with _folder(output) as folder:
            rows, built = _build_all(target, folder, calls, metric, progress)
        if data is not None and not target.noise:
            progress.stage("running the data")
            accuracy.add_data_errors(target, built, accuracy.calls_of(target, data, "data"))
        progress.stage("timing")
        timers = {
            row.variant: Timer(one.function, list(map(one.adapt, calls)), target.device) for row, one in built
        }
        with timing():
            interleave(list(timers.values()), runs, seconds)
    tensors = calls[-1].flatten()[0]
    largest = max(tensors, key=lambda tensor: (tensor.ndim, tensor.numel()), default=torch.empty(()))
    batch = largest.shape[0] if largest.ndim > 1 else 1
    for row in rows:
        row.file = row.file if output is not None else None
        if row.variant in timers:
            if given is None and data is not None and row.variant.endswith(FORMATS):
                row.add_note("it was calibrated on the same data")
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
    stems = {Setting(*one).stem for one in itertools.product(ENGINES, switches, switches, (None, *FORMATS))}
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
    """Calls that the model is known to accept, with the optimum's shapes in their results too.

    Other values may mean other work, as they do for a speech synthesiser.
    """

    def shapes(value: Any) -> list[torch.Size]:
        return [tensor.shape for tensor in flatten(value, (torch.Tensor,))[0]]

    *others, example = target.examples.calls
    calls = [call for call in others if shapes(tuple(call)) == shapes(tuple(example))][:_CALLS]
    expected = shapes(target.run(example.clone()))
    return [*(call for call in calls if shapes(target.run(call.clone())) == expected), example][:_CALLS]


def _build_all(
    target: ModelVariants, folder: Path, calls: list[Call], metric: Metric | None, progress: Progress
) -> tuple[list[Row], list[tuple[Row, BuiltVariant]]]:
    """Every row, and those that were built."""
    rows: list[Row] = []
    working = []
    expected: list[Outputs] = []
    for variant in target.variants(folder):
        progress.stage(f"building {variant.name}")
        try:
            row, built = _build(target, variant, folder, calls, expected)
        except Exception as error:
            if not rows:
                raise PorosError(f"{target.name} fails on random inputs: {summary(error)}") from error
            rows.append(Row(variant.name, reason=summary(error)))
            continue
        try:
            if metric:
                accuracy.add_metric(target, row, built, metric)
        except OptionError as error:
            if not rows:
                raise
            row.add_note(summary(error))
        rows.append(row)
        working.append((row, built))
    return rows, working


def _build(
    target: ModelVariants, variant: Variant, folder: Path, calls: list[Call], expected: list[Outputs]
) -> tuple[Row, BuiltVariant]:
    """The first variant's outputs become `expected`."""
    with quiet(PorosWarning):  # The row says what fell back.
        built = variant.build()
    results = [accuracy.outputs_of(target, built, call) for call in calls]
    expected += [] if expected else results
    file = built.file.relative_to(folder).as_posix() if built.file else None
    row = Row(variant.name, file, built.file_bytes, note=built.note)
    if target.noise:
        row.add_note(f"no error is given, as {target.noise} draws noise")
    else:
        errors = accuracy.Errors()
        for pair in zip(results, expected, strict=True):
            errors.add(*pair)
        row.mean_error, row.max_error = errors.mean, errors.largest
    for (name, _), (_, tensor) in zip(expected[0], results[0], strict=True):
        values = accuracy.real(tensor).flatten()[:_SAMPLED_VALUES].tolist()
        row.outputs.append(Sample(name, dtype_name(tensor.dtype), list(tensor.shape), values))
    return row, built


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
