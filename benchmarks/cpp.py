"""Measure `porosx-run` beside Python, on the same saved file of Triton launch plans."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE
from typing import Any

import torch

import porosx
from benchmarks import command, pool, timing
from benchmarks.models import MODELS
from benchmarks.streams import STREAMS

_CALLS = 2000
CASES: dict[str, tuple[Any, list[dict[str, Any]]]] = {
    "resnet50": (MODELS["resnet50"], [{}]),
    "bert_dynamic": (STREAMS["bert"].spec, STREAMS["bert"].examples),
}


@torch.no_grad()
def run(name: str, program: Path, worker: pool.Worker) -> None:
    spec, sizes = CASES[name]
    examples = [spec.inputs("cuda", **one) for one in sizes]
    options = porosx.PorosOptions(engine="triton", use_fp16=True, is_dynamic=len(sizes) > 1)
    compiled = porosx.compile(spec.build("cuda"), examples, options)
    worker.record(**compare(compiled, spec.inputs("cuda", 1, batch=1), program, worker))


def compare(compiled: Any, call: Any, program: Path, worker: pool.Worker) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        file, given, got = (Path(folder, one) for one in ("model.porosx", "inputs.pt", "outputs.pt"))
        compiled.save(file)
        torch.save(call, given)
        compiled.warmup(call)
        flags = ["--inputs", given, "--outputs", got, "--calls", str(_CALLS), "--wait"]
        with subprocess.Popen([program, file, *flags], stdin=PIPE, stdout=PIPE, text=True) as process:
            assert process.stdout is not None
            printed = next((line for line in process.stdout if line.startswith("segments")), "it failed")
            with worker.alone():
                returned, finished = zip(*(_one_call(compiled, call) for _ in range(_CALLS)), strict=True)
                queued = timing.measure(compiled, [call], 0.02).host_microseconds / 1e3
                printed += process.communicate("\n")[0]
        print(printed)
        assert " 0 fell back" in printed and " 0 ran in" not in printed, printed
        return {
            "python": [statistics.median(finished), statistics.median(returned), queued],
            "cpp": list(map(float, re.findall(r"median (\S+)", printed))),
            "difference": float((torch.load(got, weights_only=False) - compiled(*call)).abs().max()),
        }


def _one_call(compiled: Any, call: Any) -> tuple[float, float]:
    """Milliseconds until it returns, and until its result is ready, as `porosx-run` times them."""
    start = time.perf_counter()
    compiled(*call)
    returned = time.perf_counter()
    timing.wait()
    return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=420)
    parser.add_argument("program", type=Path, help="the path of porosx-run")
    args, rows = parser.parse_args(argv), []
    output = command.Output(args.out, "cpp")
    jobs = [pool.Job(name, partial(run, name, args.program)) for name in CASES]
    for job in pool.run(jobs, args.jobs, args.limit):
        output.log(job)
        if failure := job.result.get("failure"):
            rows.append([job.name, failure])
            continue
        (ours, theirs), *hosts = zip(job.result["cpp"], job.result["python"], strict=True)
        cells = [f"{1e3 * own:.1f} ({1e3 * python:.1f})" for own, python in hosts]
        rows.append(
            [job.name, f"{ours:.3f}", f"{theirs / ours:.2f}×", *cells, f"{job.result['difference']:g}"]
        )
    titles = [f"Host µs {when} (Python's)" for when in ("on an idle GPU", "back to back")]
    header = ["Case", "C++, ms", "Against Python", *titles, "Largest difference"]
    text = f"{command.machine('cuda')}\n\n{command.table(header, rows)}"
    output.write({job.name: job.result for job in jobs}, text)
    print(text)
    return int(any("failure" in job.result for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
