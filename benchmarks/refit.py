"""New weights by `load_state_dict`, against a cold compile; then many refits while threads call the model."""

from __future__ import annotations

import argparse
import contextlib
import io
import threading
import time
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

import porosx
from benchmarks import timing
from benchmarks.accuracy import relative_error
from benchmarks.command import default_device, machine, table
from benchmarks.memory import build, resident
from benchmarks.models import call


def nudged(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict after some more training."""
    state = model.state_dict()
    return {
        key: one * (1 + 0.05 * torch.rand_like(one)) if one.is_floating_point() else one
        for key, one in state.items()
    }


@contextlib.contextmanager
def stopwatch(times: list[float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    times.append(time.perf_counter() - start)


def against_compiling(name: str, options: porosx.PorosOptions, device: str, seconds: float) -> list[str]:
    model, inputs = build(name, device)
    state, times = nudged(model), []
    with stopwatch(times):
        compiled = porosx.compile(model, inputs, options)
    loaded = porosx.load(io.BytesIO(compiled.save_to_buffer()))
    for one in (compiled, loaded):
        with stopwatch(times):
            one.load_state_dict(state)
    del loaded
    model.load_state_dict(state)
    with stopwatch(times):
        fresh = porosx.compile(model, inputs, options)
    cold = min(times[0], times[3])
    ours, theirs = timing.in_turns([compiled, fresh], [inputs], seconds) if seconds else (1, float("nan"))
    error = relative_error(call(compiled, inputs), call(model, inputs))
    refits = [f"{one:.2f} s ({one / cold:.2f})" for one in times[1:3]]
    return [name, compiled.report.engine, f"{cold:.1f} s", *refits, f"{ours / theirs:.3f}", f"{error:.0e}"]


def under_load(name: str, options: porosx.PorosOptions, device: str, refits: int, threads: int) -> str:
    model, inputs = build(name, device)
    states, answers = [nudged(model), nudged(model)], []
    for state in states:
        model.load_state_dict(state)
        answers.append(call(model, inputs))
    compiled, apart = porosx.compile(model, inputs, options), relative_error(*answers)
    counts, done, sizes = [Counter[bool]() for _ in range(threads)], threading.Event(), []

    def serve(count: Counter[bool]) -> None:
        while not done.wait(0.001):
            result = call(compiled, inputs)
            count[min(relative_error(result, answer) for answer in answers) < apart / 20] += 1

    workers = [threading.Thread(target=serve, args=[count]) for count in counts]
    for worker in workers:
        worker.start()
    try:
        for turn in range(refits):
            compiled.load_state_dict(states[turn % 2])
            sizes.append(resident() + (torch.cuda.memory_allocated() if device == "cuda" else 0))
    finally:
        done.set()
    for worker in workers:
        worker.join()
    total, fifth = sum(counts, Counter()), max(refits // 5, 1)
    early, late = (min(part) >> 20 for part in (sizes[fifth : 2 * fifth] or sizes, sizes[-fifth:]))
    return (
        f"{name}, {refits} refits, {threads} threads: {total[False]} of {total.total():,} answers mixed. "
        f"Memory was {early:,} MiB at its least in the second fifth, and {late:,} MiB in the last."
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"], help="names, or sizes in MiB")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--device", default=default_device())
    parser.add_argument(
        "--turn", type=float, default=0.1, help="seconds of each turn of timing; 0 times no call"
    )
    parser.add_argument("--refits", type=int, default=0, help="instead, refit so often under 8 threads")
    args = parser.parse_args()
    options = porosx.PorosOptions(engine=args.engine, cache_dir=None, use_fp16=args.device == "cuda")
    if args.refits:
        print(*(under_load(name, options, args.device, args.refits, 8) for name in args.models), sep="\n")
    else:
        porosx.compile(*build("1", args.device), options)  # The first run pays for imports.
        rows = [against_compiling(name, options, args.device, args.turn) for name in args.models]
        print(
            table(
                [
                    "Model",
                    "Engine",
                    "Cold compile",
                    "Refit",
                    "Of a loaded file",
                    "Call against fresh",
                    "Error",
                ],
                rows,
            )
        )
    print(machine(args.device))


if __name__ == "__main__":
    main()
