"""The cases of the speed benchmark, and how each variant is measured on one."""

from __future__ import annotations

import gc
import importlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import porosx
from benchmarks import accuracy, peers, timing
from benchmarks.models import MODELS, Inputs
from benchmarks.peers import Arguments, Function
from benchmarks.pool import Worker
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    fp16: bool = True
    device: str = "cuda"


MAIN_CASES = {
    f"{model}-b{batch}": Case(model, batch)
    for model in (
        "resnet50",
        "squeezenet1_1",
        "mobilenet_v2",
        "efficientnet_b0",
        "vit_b_16",
        "swin_t",
        "bert",
    )
    for batch in (1, 32)
}
WORKLOAD_CASES = {f"{model}-b{batch}": Case(model, batch) for model, (_, batch) in WORKLOADS.items()}
SPECS = MODELS | {model: spec for model, (spec, _) in WORKLOADS.items()}
GPU_CASES = (
    MAIN_CASES
    | WORKLOAD_CASES
    | {
        "resnet50-fp32-b1": Case("resnet50", 1, fp16=False),
        "grasp_network-b1": Case("grasp_network", 1),
        "mobilenet_v2_3d-b1": Case("mobilenet_v2_3d", 1),
        "deformable_resnet-b1": Case("deformable_resnet", 1),
        "resnet50_dynamic-b8": Case("resnet50_dynamic", 8),
        "bert_dynamic-b1": Case("bert_dynamic", 1),
    }
)
CPU_CASES = {
    f"{model}-cpu": Case(model, 1, fp16=False, device="cpu")
    for model in ("resnet50", "squeezenet1_1", "mobilenet_v2")
}
CASES = GPU_CASES | CPU_CASES
_CPU_LABELS = ("eager fp32", "ONNX Runtime by hand", "porosx")
_SECONDS = 0.1


def _positional(inputs: Inputs) -> Arguments:
    return tuple(inputs.values()) if isinstance(inputs, dict) else inputs


def _process_megabytes() -> float | None:
    """This process's GPU memory as the driver counts it, so TensorRT's own allocations included."""
    if not torch.cuda.is_initialized():
        return None
    import pynvml

    gc.collect()
    torch.cuda.empty_cache()
    try:
        pynvml.nvmlInit()
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        processes = [each for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    except pynvml.NVMLError:  # Some containers hide the processes.
        return None
    return sum(each.usedGpuMemory or 0 for each in processes if each.pid == os.getpid()) / 2**20 or None


class Trial:
    """One case, in the process of one job."""

    def __init__(self, case: Case, worker: Worker) -> None:
        self.case, self.worker, self.spec = case, worker, SPECS[case.model]
        self.model = self.spec.build(case.device)
        self.examples = [_positional(each) for each in self.spec.examples(case.device, batch=case.batch)]
        calls = [_positional(self.spec.inputs(case.device, seed, batch=case.batch)) for seed in (1, 2)]
        self.reference = accuracy.Reference(self.model, calls)
        self.reference.answers = [[x.cpu() for x in accuracy.tensors(a)] for a in self.reference.answers]
        # What loading CUDA's libraries costs is the same for every variant, and is left out.
        used = _process_megabytes()
        self.libraries_megabytes = used and used - torch.cuda.memory_reserved() / 2**20
        self.start = worker.clock()

    def adapt_for_peer(self, channels_last: bool = False) -> None:
        """Convert the model and all inputs beforehand, so that a peer never pays for it."""

        def convert(value: torch.Tensor) -> torch.Tensor:
            value = value.half() if self.case.fp16 and value.is_floating_point() else value
            return peers.channels_last(value) if channels_last else value

        for value in [*self.model.parameters(), *self.model.buffers()]:
            value.data = convert(value.data)
        inputs = tree_map_only(torch.Tensor, convert, (self.examples, self.reference.calls))
        self.examples, self.reference.calls = inputs
        torch.backends.cuda.matmul.allow_tf32 = True
        self.start = self.worker.clock()

    def release_model(self) -> None:
        """Let go of the original, so that only what the variant keeps counts as its memory."""
        self.model, self.examples = nn.Identity(), []

    def measure(self, variant: str, function: Function, compile_seconds: float | None = None) -> float:
        """Record a variant's figures. Unless given, compile time runs up to the end of its first call."""
        function(*self.reference.calls[0])
        if compile_seconds is None:
            compile_seconds = self.worker.clock() - self.start
        for arguments in self.reference.calls * 2:
            function(*arguments)
        error, used = self.reference.error(function), _process_megabytes()
        with self.worker.alone():
            timed = timing.measure(function, self.reference.calls, _SECONDS)
        # The inputs are the caller's, and a peer's are half the size.
        inputs = sum(value.nbytes for call in self.reference.calls for value in call) / 2**20
        megabytes = used - self.libraries_megabytes - inputs if used and self.libraries_megabytes else None
        figures = {"error": error, "compile_seconds": compile_seconds, "megabytes": megabytes}
        self.worker.record(**{variant: asdict(timed) | figures})
        return compile_seconds


def _porosx(trial: Trial, *flags: str, engine: str = "auto") -> None:
    settings = {"use_fp16": trial.case.fp16, "is_dynamic": bool(trial.spec.span), "engine": engine}
    options = porosx.PorosOptions(**settings | dict.fromkeys(flags, True))
    compiled = porosx.compile(trial.spec.source(trial.model, trial.examples[-1]), trial.examples, options)
    trial.release_model()
    trial.measure(" ".join(["porosx", *flags, *{engine} - {"auto"}]), compiled)
    print(compiled.report, compiled.stats, sep="\n")


def _eager(trial: Trial) -> None:
    trial.measure("eager fp32", trial.model, compile_seconds=0.0)


def _eager_graph(trial: Trial) -> None:
    trial.adapt_for_peer(channels_last=True)
    trial.measure("eager, graph", peers.Graphed(trial.model, trial.examples[-1]))


def _torch_tensorrt(trial: Trial) -> None:
    importlib.import_module("torch_tensorrt")
    trial.adapt_for_peer()
    compiled = peers.torch_tensorrt(trial.model, trial.examples)
    trial.release_model()
    seconds = trial.measure("Torch-TensorRT", compiled)
    with peers.torch_tensorrt_graphs(compiled) as graphed:
        trial.measure("Torch-TensorRT, graph", graphed, seconds)


def _onnx_parser(trial: Trial) -> None:
    trial.adapt_for_peer()
    graphed = peers.Graphed(peers.ParsedEngine(trial.model, trial.examples), trial.examples[-1])
    trial.release_model()
    trial.measure("ONNX parser, graph", graphed)


def _inductor(trial: Trial) -> None:
    trial.adapt_for_peer(channels_last=True)
    trial.measure("Inductor, graph", peers.inductor(trial.model, trial.examples))


def _max_autotune(trial: Trial) -> None:
    trial.adapt_for_peer(channels_last=True)
    trial.measure(
        "max-autotune, graph", peers.inductor(trial.model, trial.examples, "max-autotune-no-cudagraphs")
    )


def _on_the_cpu(trial: Trial) -> None:
    """All variants in one job: a shared CPU's speed drifts by more than they differ."""
    model, example = trial.model, trial.examples[-1]
    compiled = porosx.compile(trial.spec.source(model, example), trial.examples)
    functions = [model, peers.onnx_runtime(model, example), compiled]
    with trial.worker.alone():
        times = timing.in_turns(functions, trial.reference.calls, _SECONDS)
    for label, function, milliseconds in zip(_CPU_LABELS, functions, times, strict=True):
        trial.worker.record(
            **{label: {"milliseconds": milliseconds, "error": trial.reference.error(function)}}
        )


@dataclass(frozen=True)
class Variant:
    run: Callable[[Trial], None]
    labels: tuple[str, ...]
    """What it records; one compilation may be measured in several modes."""
    device: str = "cuda"
    only_dynamic: bool = False

    def suits(self, case: Case) -> bool:
        return not self.only_dynamic or bool(SPECS[case.model].span)


VARIANTS = {
    "autotune": Variant(lambda trial: _porosx(trial, "autotune"), ("porosx autotune",)),
    "max-autotune": Variant(_max_autotune, ("max-autotune, graph",)),
    "triton": Variant(lambda trial: _porosx(trial, engine="triton"), ("porosx triton",)),
    "inductor": Variant(_inductor, ("Inductor, graph",)),
    "onnx-parser": Variant(_onnx_parser, ("ONNX parser, graph",)),
    "torch-tensorrt": Variant(_torch_tensorrt, ("Torch-TensorRT", "Torch-TensorRT, graph")),
    "porosx": Variant(_porosx, ("porosx",)),
    "static-optimum": Variant(
        lambda trial: _porosx(trial, "static_optimum"), ("porosx static_optimum",), only_dynamic=True
    ),
    "eager-graph": Variant(_eager_graph, ("eager, graph",)),
    "eager": Variant(_eager, ("eager fp32",)),
    "cpu": Variant(_on_the_cpu, _CPU_LABELS, "cpu"),
}


def run(case: str, variant: str, worker: Worker) -> None:
    with torch.no_grad():
        VARIANTS[variant].run(Trial(CASES[case], worker))
