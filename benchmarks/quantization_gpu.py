"""The speed of quantised models on a GPU, against `autotune` in float16.

The weights are random, so the budget is set aside. `benchmarks.quantization` measures accuracy.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch

import porosx
from benchmarks import accuracy, command, pool, timing
from benchmarks.models import MODELS
from benchmarks.workloads import WORKLOADS

CASES = {
    "vit": (MODELS["vit_b_16"], 32),
    "bert": (MODELS["bert"], 32),
    "llama_prefill": WORKLOADS["llama_prefill"],
    "resnet50": (MODELS["resnet50"], 128),
}
FORMATS = ("fp8", "int8")


@torch.no_grad()
def run(name: str, format: str, worker: pool.Worker) -> None:
    spec, batch = CASES[name]
    model, options = spec.build("cuda"), porosx.PorosOptions(engine="triton", use_fp16=True)
    example, *calls = (spec.inputs("cuda", seed, batch=batch) for seed in range(5))
    wide, start = porosx.compile(model, [example], options.replace(autotune=True)), worker.clock()
    options = options.replace(quantize=format, calibration=calls[1:], tolerance=1.0)
    compiled = porosx.compile(model, [example], options)
    print(compiled.report)
    layers = sum(layer.format == format for layer in compiled.report.quantization)
    worker.record(compile_seconds=worker.clock() - start, layers=layers)
    with worker.alone():
        for label, module in (("fp16", wide), ("milliseconds", compiled)):
            worker.record(**{label: timing.measure(module, calls[:2], 0.2).milliseconds})
    worker.record(error=accuracy.Reference(model, calls[:1]).error(compiled))


def markdown(results: dict[str, Any]) -> str:
    rows = []
    for name, found in results["cases"].items():
        for format, one in found.items():
            taken, wide = one.get("milliseconds"), one.get("fp16")
            figures = (taken, taken and wide and wide / taken, taken and 1e3 * CASES[name][1] / taken)
            figures += (one.get("layers"), one.get("compile_seconds"))
            cells = [command.number(figure, ".4g") for figure in figures]
            rows.append([name, format, *cells, one.get("failure") or command.number(one["error"], ".1e")])
    header = [
        "Case",
        "Format",
        "ms",
        "Against fp16",
        "Inputs a second",
        "8-bit layers",
        "Compile beyond fp16's, s",
        "Error",
    ]
    return f"{results['machine']}\n\n{command.table(header, rows)}"


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=540)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    args = parser.parse_args(argv)
    names, output = command.select(CASES, args.cases), command.Output(args.out, "quantization_gpu")
    results: dict[str, Any] = {"machine": command.machine("cuda"), "cases": {name: {} for name in names}}
    jobs = [pool.Job(f"{name} {one}", partial(run, name, one)) for name in names for one in FORMATS]
    for job in pool.run(jobs, args.jobs, args.limit):
        name, format = job.name.split()
        results["cases"][name][format] = job.result
        output.log(job)
        output.write(results, markdown(results))
    print(markdown(results))
    return int(any("failure" in job.result for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
