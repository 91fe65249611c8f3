"""Compile a wide range of models, check each against eager on fresh inputs, and time it."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

import porosx
from benchmarks import accuracy, command, pool, timing
from benchmarks.command import number
from benchmarks.models import MODELS, Inputs, call
from porosx.options import ENGINES

Row = dict[str, Any]
_FLOOR = 1e-3
"""The least bound: TF32's own rounding, for models whose eager kernels happen not to use it."""
_DETECTION_FLOOR = 0.03
"""A few detections in a hundred may cross a threshold."""
_SLOWEST = ("rcnn", "retina", "ssd", "raft", "dynamic", "vit", "swin", "unet", "gpt", "bert", "dense", "xcit")
"""Parts of the names of the models that take longest to compile, and so start first."""
_TEXT_MODULES = ("bert.modeling_bert", "gpt2.modeling_gpt2", "t5.modeling_t5", "whisper.modeling_whisper")


def _convolutions_in_pytorch(compiled: Any, inputs: Inputs) -> int:
    """By the report, or by the profiler if that sees more: a shell around the regions could hide some."""
    kept = [op for segment in compiled.report.segments if segment.engine == "torch" for op in segment.ops]
    with torch.autograd.profiler.profile() as profile:
        call(compiled, inputs)
    seen = sum(event.name == "aten::convolution" for event in profile.function_events)
    return max(seen, sum("conv" in op for op in kept))


def _partition(report: Any) -> Row:
    kept = [segment for segment in report.segments if segment.engine == "torch"]
    fallback: dict[str, list[str]] = {}
    for op in (op for segment in kept for op in segment.details):
        fallback.setdefault(op.reason, []).append(op.name)
    return {
        "segments": len(report.segments),
        "engines": len(report.segments) - len(kept),
        "coverage": report.coverage,
        "fallback": fallback,
    }


def examine(name: str, device: str, fp16: bool, engine: str, worker: pool.Worker) -> None:
    spec = MODELS[name]
    detects = spec.group == "detection"
    model, examples, calls = spec.build(device), spec.examples(device), spec.fresh_inputs(device)
    source = spec.source(model, examples[-1])
    start = worker.clock()
    options = porosx.PorosOptions(use_fp16=fp16, engine=engine, is_dynamic=bool(spec.span))
    compiled = porosx.compile(source, examples, options)
    worker.record(compile_seconds=worker.clock() - start, **_partition(compiled.report))
    print(compiled.report)

    distance = accuracy.detection_error if detects else accuracy.relative_error
    reference = accuracy.Reference(model, calls, distance)
    eager_error = reference.eager_error(model, fp16)
    worker.record(
        error=reference.error(compiled),
        eager_error=eager_error,
        bound=max(accuracy.MARGIN * eager_error, _DETECTION_FLOOR if detects else _FLOOR),
        input_effect=distance(call(model, examples[-1]), reference.answers[0]),
        misses=compiled.stats.misses,
    )
    if detects:
        worker.record(convolutions_in_pytorch=_convolutions_in_pytorch(compiled, calls[0]))
    for _ in range(3):
        call(compiled, calls[0])
    with worker.alone():
        eager_ms, compiled_ms = (timing.measure(m, calls[:1], 0.05).milliseconds for m in (model, compiled))
    worker.record(eager_ms=eager_ms, compiled_ms=compiled_ms, speedup=eager_ms / compiled_ms)


def verdict(row: Row) -> str:
    if "failure" in row:
        return "failed"
    if row["misses"]:
        return "fell back"
    if not row["error"] <= row["bound"]:
        return "mismatch"
    # A bound so wide that another input's answer nearly passes proves nothing.
    return "matches" if row["bound"] < row["input_effect"] / 2 else "inconclusive"


def _cells(row: Row) -> list[object]:
    return [
        row["model"],
        row["form"],
        row.get("segments", "–"),
        number(row.get("coverage"), ".1%"),
        number(row.get("error"), ".1e"),
        number(row.get("bound"), ".1e"),
        verdict(row),
        number(row.get("speedup"), ".1f", "×"),
        number(row.get("compile_seconds"), ".0f", " s"),
    ]


def _is_one_engine(row: Row) -> bool:
    return row.get("segments") == row.get("engines") == 1


def _notes(row: Row) -> list[str]:
    notes = [row["failure"]] if "failure" in row else []
    if "convolutions_in_pytorch" in row:
        left = row["convolutions_in_pytorch"]
        notes.append(f"{left} convolutions run in PyTorch" if left else "every convolution is in an engine")
    reasons = row.get("fallback", {})
    return notes + [f"{', '.join(dict.fromkeys(ops))}: {reason}" for reason, ops in reasons.items()]


def markdown(results: dict[str, Any]) -> str:
    rows = sorted(results["rows"], key=lambda row: (row["group"], row["model"]))
    header = ["Model", "Form", "Segments", "Coverage", "Error", "Bound", "Verdict", "Speed-up", "Compile"]
    lines = [
        f"{results['machine']}; {results['precision']}, against eager fp32.\n",
        command.table(header, map(_cells, rows)),
        f"\nOf {len(rows)} models, {sum(verdict(row) == 'matches' for row in rows)} match, "
        f"{sum(map(_is_one_engine, rows))} are one engine, "
        f"and {sum(row.get('speedup', 1) < 1 for row in rows)} are slower than eager.\n",
    ]
    for row in rows:
        if notes := _notes(row):
            lines += [f"- {row['model']}", *(f"  - {note}" for note in notes)]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=150)
    parser.add_argument("models", nargs="*", help="names or shell patterns; all by default")
    parser.add_argument("--fp16", action="store_true", help="compile with use_fp16")
    parser.add_argument("--engine", choices=ENGINES, default="auto")
    args = parser.parse_args(argv)
    names = command.select((name for name in MODELS if MODELS[name].group != "fallback"), args.models)
    names.sort(key=lambda name: [part not in name for part in _SLOWEST])
    if len(names) > args.jobs > 1:
        command.preload(["timm", *(f"transformers.models.{module}" for module in _TEXT_MODULES)])

    device = command.default_device()
    output = command.Output(args.out, "zoo")
    rows: list[Row] = []
    results = {"machine": command.machine(device), "precision": "fp16" if args.fp16 else "fp32", "rows": rows}
    jobs = [pool.Job(name, partial(examine, name, device, args.fp16, args.engine)) for name in names]
    for job in pool.run(jobs, args.jobs, args.limit):
        rows.append({"model": job.name, "group": MODELS[job.name].group, "form": MODELS[job.name].form})
        rows[-1].update(job.result)
        output.log(job)
        output.write(results, markdown(results))
        print(f"[{len(rows)}/{len(jobs)}]", *_cells(rows[-1]), file=sys.stderr, flush=True)
    print(markdown(results))
    return int(any(verdict(row) not in ("matches", "inconclusive") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
