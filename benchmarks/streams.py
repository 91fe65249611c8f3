"""Measure streams of calls whose shapes vary: the mean of a call, and the slowest first sight of a shape."""

from __future__ import annotations

import copy
import gc
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import porosx
from benchmarks import accuracy, command, peers, pool, timing
from benchmarks.models import MODELS, Sizes, Spec, images
from benchmarks.peers import Arguments, Function
from benchmarks.workloads import Detector

_PASSES = 3
_COMPARED = 20
"""The first call that is also given a static engine. Earlier ones may get CUDA graphs of their own."""


class SentenceEncoder(nn.Module):
    """A BERT with masked mean pooling, as sentence-transformers has it."""

    def __init__(self, **config: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(**config), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask[..., None].to(states.dtype)
        return F.normalize((states * weights).sum(1) / weights.sum(1))


def _padded(batch: int = 12, lengths: list[int] | int = 96) -> Arguments:
    ends = torch.tensor(lengths).expand(batch)
    mask = (torch.arange(int(ends.max())) < ends[:, None]).long()
    return torch.randint(1, 10_000, mask.shape) * mask, mask


def _texts(draw: random.Random) -> dict[str, Any]:
    """Sentence lengths are close to log-normal. The median here is 28 tokens."""
    batch = draw.randint(1, 32)
    lengths = [min(max(round(draw.lognormvariate(3.33, 0.7)), 4), 256) for _ in range(batch)]
    return {"batch": batch, "lengths": lengths}


def _pictures(low: int, high: int, step: int, draw: random.Random) -> Sizes:
    size, width = (draw.randrange(low, high + 1, step) for _ in range(2))
    return {"batch": draw.randint(1, 8), "size": size, "width": width}


@dataclass(frozen=True)
class Stream:
    spec: Spec
    draw: Callable[[random.Random], dict[str, Any]]
    examples: list[dict[str, Any]]
    """The smallest, the largest and a usual call."""


def _text(**config: int) -> Stream:
    ends = [{"batch": 1, "lengths": 4}, {"batch": 32, "lengths": 256}, {"batch": 16}]
    return Stream(Spec("text", partial(SentenceEncoder, **config), _padded), _texts, ends)


def _images(spec: Spec, low: int, high: int, step: int) -> Stream:
    usual = {"batch": 4, "size": (low + high) // 64 * 32, "width": (low + high) // 64 * 32 + 32}
    ends = [{"batch": 1, "size": low}, {"batch": 8, "size": high}, usual]
    return Stream(spec, partial(_pictures, low, high, step), ends)


STREAMS = {
    "minilm": _text(hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "bert": _text(),
    "resnet18": _images(MODELS["resnet18"], 160, 448, 1),
    "detector": _images(Spec("detection", Detector, images), 320, 640, 32),
}


def _porosx(model: nn.Module, examples: list[Arguments], **options: Any) -> Function:
    on_gpu = examples[0][0].is_cuda
    settings = {"use_fp16": on_gpu, "is_dynamic": len(examples) > 1, "on_shape_miss": "error"}
    compiled = porosx.compile(model, examples, porosx.PorosOptions(**settings, **options))
    compiled.warmup()
    return compiled


def _inductor(model: nn.Module, examples: list[Arguments], dynamic: bool = True) -> Function:
    torch._inductor.config.freezing = True
    compiled = torch.compile(peers.Flat(model), dynamic=dynamic)
    for example in examples[::-1]:
        compiled(*example)
    return compiled


def _buckets(model: nn.Module, examples: list[Arguments]) -> Function:
    """Inductor under a CUDA graph for each power of two of the batch and of the length."""
    compiled, graphs = _inductor(model, examples), {}
    for shape in ((2**rows, 2**columns) for rows in range(6) for columns in range(4, 9)):
        graphs[shape] = peers.Graphed(compiled, tuple(one.cuda() for one in _padded(*shape)))

    def run(ids: Tensor, mask: Tensor) -> Tensor:
        batch, length = ids.shape
        graphed = graphs[1 << (batch - 1).bit_length(), max(16, 1 << (length - 1).bit_length())]
        graphed.inputs[1][:, length:].zero_()
        for static, given in zip(graphed.inputs, (ids, mask), strict=True):
            static[:batch, :length].copy_(given)
        graphed.graph.replay()
        return graphed.outputs[0][:batch].clone()

    return run


OURS: dict[str, Callable[..., Function]] = {
    "autotune": partial(_porosx, autotune=True),
    "triton": partial(_porosx, engine="triton"),
    "porosx": _porosx,
}
PEERS: dict[str, Callable[..., Function]] = {
    "buckets": _buckets,
    "inductor": _inductor,
    "torch-tensorrt": peers.torch_tensorrt,
    "eager": lambda model, examples: model,
}


def _seconds(function: Function, calls: list[Arguments]) -> float:
    timing.wait()
    start = time.perf_counter()
    for call in calls:
        function(*call)
    timing.wait()
    return time.perf_counter() - start


def _within_the_stream(function: Function, calls: list[Arguments]) -> list[float]:
    """The milliseconds from the end of each call's predecessor to its own, on the GPU."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(calls) + 1)]
    events[0].record()
    for call, event in zip(calls, events[1:], strict=True):
        function(*call)
        event.record()
    timing.wait()
    return list(map(torch.cuda.Event.elapsed_time, events[:-1], events[1:]))


@torch.no_grad()
def run(name: str, variant: str, count: int, worker: pool.Worker) -> None:
    stream, device, draw = STREAMS[name], command.default_device(), random.Random(0)
    model = stream.spec.build(device)
    calls: list[Any] = [stream.spec.inputs(device, seed, **stream.draw(draw)) for seed in range(count)]
    examples: list[Any] = [stream.spec.inputs(device, **sizes) for sizes in stream.examples]
    if variant.startswith("static"):
        call = calls[_COMPARED + int(variant.removeprefix("static"))]
        compiled = _porosx(model, [call], engine="triton", autotune=True)
        with worker.alone():
            return worker.record(milliseconds=timing.measure(compiled, [call], 0.05).milliseconds)
    reference, start = accuracy.Reference(model, calls[:: count // 8]), worker.clock()
    if variant in PEERS and device == "cuda":
        layout = peers.channels_last if variant != "torch-tensorrt" else lambda value: value
        model = copy.deepcopy(model).half()._apply(layout)
        calls, examples, reference.calls = (
            [tuple(map(layout, accuracy.to_half(call))) for call in some]
            for some in (calls, examples, reference.calls)
        )
    function = (OURS | PEERS)[variant](model, examples)
    worker.record(compile_seconds=worker.clock() - start)
    if variant in PEERS:  # Its first sights can take minutes, for which no other job should be stopped.
        _seconds(function, calls)
    with worker.alone():
        timing.await_idle_gpu()
        if variant in OURS:
            collections, sights = gc.get_stats()[-1]["collections"], []
            for call in calls:
                sights.append(1e3 * _seconds(function, [call]))
            collections = gc.get_stats()[-1]["collections"] - collections
            worker.record(first_sight=max(sights), first_sights=sights, full_collections=collections)
        passes = [_seconds(function, calls)]
        passes += [_seconds(function, calls) for _ in range(_PASSES - 1) if passes[0] < 0.5]
        worker.record(milliseconds=1e3 * statistics.median(passes) / count)
        if device == "cuda" and variant in OURS:
            each = zip(*(_within_the_stream(function, calls) for _ in range(_PASSES)), strict=True)
            worker.record(each=list(map(statistics.median, each)))
    worker.record(error=reference.error(function))


def markdown(results: dict[str, Any]) -> str:
    rows = []
    for name, found in results["streams"].items():
        timed = {variant: one for variant, one in found.items() if "milliseconds" in one}
        best = min((timed[peer]["milliseconds"] for peer in PEERS if peer in timed), default=None)
        static = {int(v.removeprefix("static")): one for v, one in timed.items() if v.startswith("static")}
        for variant, one in ((v, one) for v, one in found.items() if not v.startswith("static")):
            mean = one.get("milliseconds")
            own = sum(one["each"][_COMPARED + index] for index in static) if "each" in one else None
            ratios = (
                best and mean and best / mean,
                own and own / sum(s["milliseconds"] for s in static.values()),
            )
            figures = (
                mean,
                *(ratio or None for ratio in ratios),
                one.get("first_sight"),
                one.get("compile_seconds"),
            )
            cells = [command.number(figure, ".3g") for figure in figures]
            rows.append([name, variant, *cells, one.get("failure") or command.number(one["error"], ".1e")])
    header = ["Stream", "Variant", "ms a call", "Against the fastest peer", "Time over static engines'"]
    return f"{results['machine']}\n\n" + command.table(
        [*header, "Slowest first sight, ms", "Compile and warm-up, s", "Error"], rows
    )


def main(argv: list[str] | None = None) -> int:
    parser = command.parser(__doc__, limit=420)
    parser.add_argument("streams", nargs="*", help=f"any of {', '.join(STREAMS)}; all by default")
    parser.add_argument("--variants", nargs="+", default=[], help=f"any of {', '.join(OURS | PEERS)}")
    parser.add_argument("--calls", type=int, default=200, help="random shapes in a stream")
    parser.add_argument("--static", type=int, default=4, help="calls that also get static Triton engines")
    args, device = parser.parse_args(argv), command.default_device()
    names = command.select(STREAMS, args.streams)
    variants = command.select(OURS | PEERS if device == "cuda" else ["porosx", "eager"], args.variants)
    variants += [f"static{index}" for index in range(args.static if device == "cuda" else 0)]
    command.preload(["transformers.models.bert.modeling_bert"])
    pairs = [(n, v) for v in variants for n in names if v != "buckets" or STREAMS[n].spec.group == "text"]
    jobs = [pool.Job(" ".join(pair), partial(run, *pair, args.calls)) for pair in pairs]
    results: dict[str, Any] = {"machine": command.machine(device), "streams": {name: {} for name in names}}
    output = command.Output(args.out, "streams")
    for job in pool.run(jobs, args.jobs, args.limit):
        name, variant = job.name.split()
        results["streams"][name][variant] = job.result
        output.log(job)
        output.write(results, markdown(results))
    print(markdown(results))
    return int(any("failure" in job.result for job in jobs if job.name.split()[1] in OURS))


if __name__ == "__main__":
    sys.exit(main())
