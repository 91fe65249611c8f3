"""Accuracy and speed of quantised trained models on a CPU, beside PyTorch's and ONNX Runtime's quantisers.

python -m benchmarks.quantization resnet18 minilm --peers
python -m benchmarks.quantization --engine triton --format int8 fp8 int8_weights --no-speed
"""

from __future__ import annotations

import argparse
import collections
import copy
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import porosx
from benchmarks import command, quantization_reference
from benchmarks.accuracy import relative_error
from benchmarks.quantization_cases import CASES, Case

Model = Callable[..., Tensor]
_TURNS = 21


def pytorch_int8(case: Case) -> Iterator[tuple[str, Model]]:
    """As its documentation advises: calibrated for convolutions, and dynamic for transformers."""
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    model = copy.deepcopy(case.model)
    if not _has_convolutions(case):
        for name in ("default", "per_channel"):
            scheme = {nn.Linear: getattr(quantization, f"{name}_dynamic_qconfig")}
            yield f"PyTorch, dynamic, {name.replace('_', ' ')}", quantization.quantize_dynamic(model, scheme)
        return
    prepared = quantize_fx.prepare_fx(model, quantization.get_default_qconfig_mapping("x86"), case.test[0])
    for call in case.calibration:
        prepared(*call)
    yield "PyTorch, static", quantize_fx.convert_fx(prepared)


def onnxruntime_int8(case: Case, folder: Path) -> Iterator[tuple[str, Model]]:
    """In 7 bits too, which is its advice for a processor without VNNI."""
    import onnxruntime
    from onnxruntime import quantization

    names = [f"x{index}" for index in range(len(case.test[0]))]

    def feed(call: tuple[Tensor, ...]) -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in zip(names, call, strict=True)}

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.feeds = map(feed, case.calibration)

        def get_next(self) -> Any:
            return next(self.feeds, None)

    wide, ready, narrow = (str(folder / f"{name}.onnx") for name in ("wide", "ready", "narrow"))
    torch.onnx.export(case.model, case.test[0], wide, input_names=names, external_data=False, verbose=False)
    quantization.quant_pre_process(wide, ready, skip_symbolic_shape=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    for bits in (8, 7):
        how = {"per_channel": True, "reduce_range": bits == 7}
        if static := _has_convolutions(case):
            quantization.quantize_static(
                ready, narrow, Reader(), activation_type=quantization.QuantType.QUInt8, **how
            )
        else:
            quantization.quantize_dynamic(ready, narrow, op_types_to_quantize=["MatMul"], **how)
        session = onnxruntime.InferenceSession(narrow, settings)
        yield (
            f"ONNX Runtime, {'static' if static else 'dynamic'}, {bits}-bit weights",
            lambda *call, session=session: torch.from_numpy(session.run(None, feed(call))[0]),
        )


def _has_convolutions(case: Case) -> bool:
    return any(isinstance(module, nn.Conv2d) for module in case.model.modules())


def in_turns(models: list[Model], call: tuple[Tensor, ...]) -> list[float]:
    """Each model's median milliseconds. With one thread it is CPU time, so other load matters less."""
    alone = torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter

    def turn(model: Model) -> float:
        time.sleep(0 if alone else 0.3)  # The last model's threads must stop spinning.
        ends = [clock()]
        while len(ends) < 3 or ends[-1] - ends[0] < 0.2:
            model(*call)
            ends.append(clock())
        return 1e3 * statistics.median(after - before for before, after in itertools.pairwise(ends[1:]))

    turns = [list(map(turn, models)) for _ in range(_TURNS)]
    return list(map(statistics.median, zip(*turns, strict=True)))


@torch.no_grad()
def measure(case: Case, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    models: dict[str, Model] = {}
    notes = {}
    for engine in arguments.engine:
        budgets = [(format, one) for format in arguments.format for one in (None, *arguments.tolerance)]
        for format, tolerance in [(None, None)] * arguments.speed + budgets:
            data = {"quantize": format, "calibration": case.calibration} if format else {}
            options = porosx.PorosOptions(engine=engine, cache_dir=None, tolerance=tolerance, **data)
            name = f"porosx, {engine}, {format or 'fp32'}" + f", tolerance {tolerance}" * bool(tolerance)
            start = time.perf_counter()
            compile = quantization_reference.compile if engine == "triton" else porosx.compile
            models[name] = module = compile(case.model, [case.calibration[0]], options)
            layers = collections.Counter(layer.format for layer in module.report.quantization)
            counts = "".join(f"{count} {one}, " for one, count in layers.items())
            notes[name] = f"{counts}compiled in {time.perf_counter() - start:.0f} s"
    if arguments.peers:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            models |= dict([*pytorch_int8(case), *onnxruntime_int8(case, Path(folder))])
    expected = [case.model(*call) for call in case.test]
    rows = []
    for name, model in models.items():
        results = [model(*call) for call in case.test]
        error = relative_error(torch.cat(results), torch.cat(expected))
        score = case.score(case.test, results, expected)
        rows.append({"variant": name, "score": score, "error": error, "note": notes.get(name, "")})
    if arguments.speed:
        for row, taken in zip(rows, in_turns(list(models.values()), case.test[0]), strict=True):
            row["milliseconds"] = taken
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"shell patterns of {', '.join(CASES)}")
    parser.add_argument("--format", nargs="+", default=["int8"])
    parser.add_argument("--engine", nargs="+", default=["onnxruntime"], help="triton runs as its reference")
    parser.add_argument("--tolerance", nargs="+", type=float, default=[], help="besides the default budget")
    parser.add_argument("--peers", action="store_true", help="add PyTorch's and ONNX Runtime's quantisers")
    parser.add_argument("--speed", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for the results")
    arguments = parser.parse_args()
    if arguments.speed and "triton" in arguments.engine:
        parser.error("the Triton engine's reference says nothing of its speed; add --no-speed")
    output, results, tables = command.Output(arguments.out, "quantization"), {}, [command.machine("cpu")]
    for name in command.select(CASES, arguments.cases):
        case = CASES[name]()
        rows = results[name] = measure(case, arguments)
        forms = {"score": ".4f", "error": ".4f", "milliseconds": ".1f"}
        cells = (
            [
                row["variant"],
                *(command.number(row.get(key), form) for key, form in forms.items()),
                row["note"],
            ]
            for row in rows
        )
        tables.append(command.table([name, case.measure, "relative error", "ms", ""], cells))
        print(tables[-1], end="\n\n", flush=True)
        output.write(results, "\n\n".join(tables))


if __name__ == "__main__":
    main()
