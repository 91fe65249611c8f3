"""Measure porosx beside its peers: latency, error, compile time, GPU memory and host time."""

from __future__ import annotations

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import command, pool, speed_report, trials
from benchmarks.trials import CASES, MAIN_CASES, VARIANTS, WORKLOAD_CASES


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = command.parser(__doc__, limit=420)
    parser.add_argument("cases", nargs="*", help="names or shell patterns; all by default")
    parser.add_argument("--variants", nargs="+", default=[], help=f"any of {', '.join(VARIANTS)}")
    parser.add_argument("--main", action="store_true", help="only the seven models at batch 1 and 32")
    parser.add_argument("--workloads", action="store_true", help="only the workloads of other families")
    parser.add_argument("--quick", action="store_true", help="only ResNet50, eager and Torch-TensorRT")
    parser.add_argument("--cpu", action="store_true", help="the CPU cases, even where there is a GPU")
    parser.add_argument("--render", type=Path, help="draw the tables and chart of this JSON file again")
    args = parser.parse_args(argv)
    if args.quick:
        args.cases, args.variants = ["resnet50-b1"], ["porosx", "eager", "torch-tensorrt"]
    return args


def schedule(cases: list[str], variants: list[str]) -> list[tuple[str, str]]:
    """The jobs in order: case by case, so that rivals compile under the same load.

    Max-autotune comes last. It keeps the GPU busy for minutes, which slows whatever times kernels beside it.
    """
    pairs = [(case, variant) for case in reversed(cases) for variant in variants]
    pairs = [(case, variant) for case, variant in pairs if VARIANTS[variant].suits(CASES[case])]
    return sorted(pairs, key=lambda pair: pair[1] == "max-autotune")


def measure(args: argparse.Namespace, output: command.Output) -> dict[str, Any]:
    device = "cpu" if args.cpu else command.default_device()
    chosen = (MAIN_CASES if args.main else {}) | (WORKLOAD_CASES if args.workloads else {})
    known = [name for name in chosen or CASES if CASES[name].device == device]
    cases = command.select(known, args.cases)
    variants = command.select([name for name in VARIANTS if VARIANTS[name].device == device], args.variants)
    if any("bert" in case for case in cases):
        command.preload(["transformers.models.bert.modeling_bert"])

    results: dict[str, Any] = {"machine": command.machine(device), "cases": {case: {} for case in cases}}
    work = {" ".join(pair): pair for pair in schedule(cases, variants)}
    jobs = [pool.Job(name, partial(trials.run, *pair)) for name, pair in work.items()]
    threads = torch.get_num_threads() if device == "cpu" else 1
    for done, job in enumerate(pool.run(jobs, args.jobs, args.limit, threads), 1):
        case, variant = work[job.name]
        for label in VARIANTS[variant].labels:
            figures = results["cases"][case][label] = job.result.get(label) or {
                "failure": job.result["failure"]
            }
            outcome = figures.get("failure") or f"{figures['milliseconds']:.3f} ms"
            print(f"[{done}/{len(jobs)}] {case}, {label}: {outcome}", file=sys.stderr, flush=True)
        output.log(job)
        output.write(results, speed_report.markdown(results))
    return results


def main(argv: list[str] | None = None) -> int:
    args = _arguments(argv)
    output = command.Output(args.out, "speed")
    results = json.loads(args.render.read_text()) if args.render else measure(args, output)
    text = speed_report.markdown(results)
    output.write(results, text)
    print(text)
    charted = {name: case for name, case in results["cases"].items() if name in MAIN_CASES | WORKLOAD_CASES}
    if speed_report.ratios(charted, "porosx", ["eager fp32", "Inductor, graph"]):
        speed_report.chart(results, output.path.with_suffix(".svg"))
    return int(any("failure" in case.get("porosx", {}) for case in results["cases"].values()))


if __name__ == "__main__":
    sys.exit(main())
