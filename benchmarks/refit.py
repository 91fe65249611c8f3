"""New weights by `load_state_dict`, against a cold compile; or many refits while threads call the model."""

from __future__ import annotations

import contextlib
import io
import statistics
import sys
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

import porosx
from benchmarks import command, pool, timing
from benchmarks.accuracy import relative_error
from benchmarks.memory import build, resident
from benchmarks.models import MODELS, call

_THREADS, _GPU_TURNS = 8, 5


def nudged(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict after some more training."""
    state = model.state_dict()
    return {
        key: one * (1 + 0.05 * torch.rand_like(one)) if one.is_floating_point() else one
        for key, one in state.items()
    }


def _options(engine: str, device: str) -> porosx.PorosOptions:
    return porosx.PorosOptions(engine=engine, cache_dir=None, use_fp16=device == "cuda")


@torch.no_grad()
def run(name: str, engine: str, device: str, worker: pool.Worker, batch: int = 1, turn: float = 0.03) -> None:
    """`turn` is the seconds of each turn of timing a call."""

    def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
        start, result = worker.clock(), function(*args)
        timing.wait()
        return result, worker.clock() - start

    options = _options(engine, device)
    porosx.compile(*build("1", device), options)  # It pays for imports.
    model, inputs = build(name, device)
    inputs = MODELS[name].inputs(device, batch=batch) if name in MODELS else inputs
    call(model, inputs)
    compiled, cold = timed(porosx.compile, model, inputs, options)
    worker.record(engine=compiled.report.engine, cold=cold)
    times = []
    for _ in range(4):
        times.append(timed(compiled.load_state_dict, state := nudged(model))[1])
        print(f"{times[-1]:.2f} s", *(note for note in compiled.report.notes if note.startswith("refit")))
    worker.record(first=times[0], later=statistics.median(times[1:]))
    loaded = porosx.load(io.BytesIO(compiled.save_to_buffer()))
    worker.record(loaded=timed(loaded.load_state_dict, nudged(model))[1])
    del loaded
    model.load_state_dict(state)
    worker.record(error=relative_error(call(compiled, inputs), call(model, inputs)))
    pair = [compiled, porosx.compile(model, inputs, options)]
    with worker.alone():
        if device == "cuda":
            turns = [
                [timing.measure(one, [inputs], turn).milliseconds for one in pair] for _ in range(_GPU_TURNS)
            ]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
        else:
            ours, theirs = timing.in_turns(pair, [inputs], turn)
    worker.record(milliseconds=ours, fresh=theirs)


@torch.no_grad()
def under_load(name: str, engine: str, device: str, worker: pool.Worker, refits: int = 100) -> None:
    """On a GPU every other thread has a stream of its own."""
    model, inputs = build(name, device)
    states, answers = [nudged(model), nudged(model)], []
    for state in states:
        model.load_state_dict(state)
        answers.append(call(model, inputs))
    compiled, apart = porosx.compile(model, inputs, _options(engine, device)), relative_error(*answers)
    counts, done, sizes = [Counter[bool]() for _ in range(_THREADS)], threading.Event(), []

    def serve(index: int) -> None:
        own = device == "cuda" and index % 2
        with torch.cuda.stream(torch.cuda.Stream()) if own else contextlib.nullcontext():
            while not done.wait(0.01):
                counts[index][False] += 1  # A call that raises stays counted as wrong.
                result = call(compiled, inputs)
                if min(relative_error(result, answer) for answer in answers) < apart / 5:
                    counts[index].update({False: -1, True: 1})

    threads = [threading.Thread(target=serve, args=[index]) for index in range(_THREADS)]
    for thread in threads:
        thread.start()
    try:
        for number in range(refits):
            compiled.load_state_dict(states[number % 2])
            sizes.append((resident() >> 20, torch.cuda.memory_allocated() >> 20 if device == "cuda" else 0))
            worker.record(refits=number + 1)
    finally:
        done.set()
    for thread in threads:
        thread.join()
    total, fifth = sum(counts, Counter()), max(refits // 5, 1)
    parts = (sizes[fifth : 2 * fifth] or sizes, sizes[-fifth:])
    host, gpu = ([min(size[kind] for size in part) for part in parts] for kind in range(2))
    worker.record(
        engine=compiled.report.engine, wrong=total[False], answers=total.total(), host=host, gpu=gpu
    )


def _row(found: dict[str, Any]) -> dict[str, str]:
    if "failure" in found:
        return {"Failure": found["failure"]}
    if "refits" in found:
        row = {"Refits": str(found["refits"]), "Mixed answers": f"{found['wrong']} of {found['answers']:,}"}
        kinds = {"Host MiB, early to late": "host", "torch's GPU MiB": "gpu"}
        return row | {title: "{:,} to {:,}".format(*found[key]) for title, key in kinds.items()}
    kinds = {"First refit": "first", "Later refits": "later", "Of a loaded file": "loaded"}
    return {
        "Cold compile": f"{found['cold']:.1f} s",
        **{title: f"{found[key]:.2f} s ({found[key] / found['cold']:.2f})" for title, key in kinds.items()},
        "Call against fresh": f"{found['milliseconds'] / found['fresh']:.3f}",
        "Error": f"{found['error']:.0e}",
    }


def markdown(results: dict[str, Any]) -> str:
    rows = {name: _row(found) for name, found in results["cases"].items()}
    header = list(dict.fromkeys(title for row in rows.values() for title in row))
    cells = ([name, *(row.get(title, "") for title in header)] for name, row in rows.items())
    return f"{results['machine']}\n\n{command.table(['Case', *header], cells)}"


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=540)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"], help="names, or sizes in MiB")
    parser.add_argument("--engine", nargs="+", default=["auto"])
    parser.add_argument("--device", default=command.default_device())
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--turn", type=float, default=0.1, help="seconds of each turn of timing")
    parser.add_argument("--refits", type=int, default=0, help="instead, refit so often under 8 threads")
    args = parser.parse_args(argv)
    work = (
        partial(under_load, refits=args.refits)
        if args.refits
        else partial(run, batch=args.batch, turn=args.turn)
    )
    jobs = [
        pool.Job(f"{name} {engine}", partial(work, name, engine, args.device))
        for name in args.models
        for engine in args.engine
    ]
    results: dict[str, Any] = {"machine": command.machine(args.device), "cases": {}}
    output, threads = command.Output(args.out, "refit"), max(1, torch.get_num_threads() // args.jobs)
    for job in pool.run(jobs, args.jobs, args.limit, threads):
        results["cases"][job.name] = job.result
        output.log(job)
        output.write(results, markdown(results))
    print(markdown(results))
    return int(any("failure" in job.result for job in jobs))


if __name__ == "__main__":
    sys.exit(main())
