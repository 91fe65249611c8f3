"""Measure `torch.compile(backend="porosx")` beside Inductor's backend, on a stream of 50 lengths."""

from __future__ import annotations

import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks import accuracy, command, memory, pool, timing
from benchmarks.streams import STREAMS
from porosx.frontends.backend import backend, variants

_BATCH, _LENGTHS, _PASSES = {"cuda": 8, "cpu": 1}, range(8, 258, 5), 5
MODELS = ("minilm", "bert")
VARIANTS: dict[str, Callable[..., Any]] = {
    "porosx": partial(torch.compile, backend=backend),
    "inductor": torch.compile,
    "reduce-overhead": partial(torch.compile, mode="reduce-overhead"),
    "eager": lambda model: model,
}


def _memory(device: str) -> int:
    """Bytes in tensors on a GPU, and resident bytes on a CPU."""
    resident = memory.settle()
    return torch.cuda.memory_allocated() if device == "cuda" else resident


def _milliseconds(function: Callable[..., Any], calls: list[Any]) -> float:
    timing.wait()
    start = time.perf_counter()
    for call in calls:
        function(*call)
    timing.wait()
    return 1e3 * (time.perf_counter() - start) / len(calls)


@torch.no_grad()
def run(name: str, variant: str, worker: pool.Worker) -> None:
    spec, device = STREAMS[name].spec, command.default_device()
    model, lengths = spec.build(device), random.Random(0).sample(_LENGTHS, len(_LENGTHS))
    calls = [spec.inputs(device, length, batch=_BATCH[device], lengths=length) for length in lengths]
    reference = accuracy.Reference(model, calls[::7])
    model = model.half() if device == "cuda" else model
    engines, compile_model = [], variants.compile_model

    def counted(*arguments: Any) -> Any:
        compiled = compile_model(*arguments)
        engines.append(compiled.report.engine)
        return compiled

    variants.compile_model = counted
    before, start, function = _memory(device), worker.clock(), VARIANTS[variant](model)
    _milliseconds(function, calls)
    worker.record(first_pass=worker.clock() - start, engines=engines)
    for _ in range(2):  # CUDA graphs are recorded once a shape recurs.
        _milliseconds(function, calls)
    with worker.alone():
        passes = [_milliseconds(function, calls) for _ in range(_PASSES)]
    worker.record(
        milliseconds=statistics.median(passes),
        compiles=len(engines) or counters["stats"]["unique_graphs"],
        mebibytes=(_memory(device) - before) / 2**20,
        error=reference.error(lambda *call: function(*call).clone()),
    )


def markdown(results: dict[str, Any]) -> str:
    forms = {"compiles": "d", "first_pass": ".0f", "milliseconds": ".3g", "mebibytes": ".0f", "error": ".1e"}
    rows = [
        [
            *job.split(),
            *(command.number(one.get(key), form) for key, form in forms.items()),
            one.get("failure", ""),
        ]
        for job, one in results["jobs"].items()
    ]
    header = ["Model", "Backend", "Compiles", "First pass, s", "ms a call", "Added MiB", "Error", "Failure"]
    return f"{results['machine']}\n\n{command.table(header, rows)}"


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=420)
    parser.add_argument("models", nargs="*", default=["minilm"], help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--variants", nargs="+", default=[], help=f"any of {', '.join(VARIANTS)}")
    args, device = parser.parse_args(argv), command.default_device()
    offered = [one for one in VARIANTS if device == "cuda" or one != "reduce-overhead"]
    names, chosen = command.select(MODELS, args.models), command.select(offered, args.variants)
    command.preload(["transformers.models.bert.modeling_bert"])
    jobs = [pool.Job(f"{name} {one}", partial(run, name, one)) for name in names for one in chosen]
    results = {"machine": command.machine(device), "jobs": {job.name: job.result for job in jobs}}
    output = command.Output(args.out, "backend")
    for job in pool.run(jobs, args.jobs, args.limit):
        output.log(job)
        output.write(results, markdown(results))
    print(markdown(results))
    return int(any("failure" in job.result for job in jobs if job.name.endswith("porosx")))


if __name__ == "__main__":
    sys.exit(main())
