"""`porosx doctor`: what is installed, and which engines really run."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
from argparse import Namespace

import torch

from porosx.cuda import hardware
from porosx.engines import default_engine, engine_classes, make_engine
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.hardware import card_reason, is_doubtful, op_reason
from porosx.errors import EngineError, summary
from porosx.frontends import compiler
from porosx.options import PorosOptions, default_cache_dir
from porosx.process import preserved_generators, quiet
from porosx.utils import VERSION

_PACKAGES = (
    "onnx",
    "onnxscript",
    "onnxruntime",
    "openvino",
    "tensorrt",
    "tensorrt_rtx",
    "torchvision",
    "triton",
)


def run(arguments: Namespace) -> int:
    """Fails only if no engine works."""
    cpu = torch.device("cpu")
    gpu = torch.device("cuda", 0) if torch.cuda.is_available() else None
    versions = {"porosx": VERSION, "Python": platform.python_version(), "torch": torch.__version__}
    _section("Versions", versions | {name: _installed(name) for name in _PACKAGES})
    _section("Devices", _devices())
    problems = {
        engine.name: _trial(engine.name, cpu)
        if "cpu" in engine.devices
        else _trial(engine.name, gpu)
        if gpu
        else _without_gpu()
        for engine in engine_classes()
        if not engine.compiles_at_load
    }
    engines = {
        name: f"does not work: {problem}" if problem else "works" for name, problem in problems.items()
    }
    engines |= {e.name: _availability(e.name, gpu or cpu) for e in engine_classes() if e.compiles_at_load}
    _section("Engines", engines)
    _section("Defaults", {"engine": default_engine(gpu or cpu), "cache": default_cache_dir()})
    return int(all(problems.values()))


def _section(title: str, entries: dict[str, str]) -> None:
    print(title)
    for name, text in entries.items():
        print(f"  {name:<14}{text}")


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    found = {"CPU": f"{platform.machine()}, threads: {torch.get_num_threads()}"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        details = f"{gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"
        found[f"GPU {index}"] = "; ".join([f"{gpu.name}, {details}", *card_notes((gpu.major, gpu.minor))])
    with contextlib.suppress(EngineError):
        found["driver"] = describe_driver(hardware.driver_version(), torch.version.cuda)
    if "GPU 0" not in found:
        found["GPU"] = "none that PyTorch can use" if torch.version.cuda else "none: this PyTorch has no CUDA"
    return found


def card_notes(card: hardware.Capability) -> list[str]:
    """What the installed TensorRT cannot do on a card."""
    if reason := card_reason(card):
        return [f"unsupported: {reason}"]
    rtx = library.is_rtx()
    notes = [
        op_reason(card, [torch.bfloat16], rtx=rtx),
        op_reason(card, [torch.float32], rtx=rtx, gemm=True),
        op_reason(card, [], rtx=rtx, conv3d=True),
    ]
    if rtx and is_doubtful(card, rtx=rtx, version=library.load().__version__):
        notes.append("NVIDIA does not list it for TensorRT-RTX")
    return [note for note in notes if note]


def describe_driver(version: hardware.CudaVersion, torch_cuda: str | None) -> str:
    needed = (int(torch_cuda.partition(".")[0]) if torch_cuda else 0, 0)
    problem = hardware.old_driver(version, needed, "this PyTorch") or hardware.graph_limit(version)
    return f"too old: {problem}" if problem else f"for CUDA {version[0]}.{version[1]}"


def _without_gpu() -> str:
    try:
        return f"it needs an NVIDIA GPU; {library.load().__name__} is installed"
    except EngineError as error:
        return f"it needs an NVIDIA GPU, and {error}"


def _trial(name: str, device: torch.device) -> str | None:
    """Compile and run a small model, since a library that imports may still refuse this machine."""
    options = PorosOptions(engine=name, require_full_compilation=True, cache_dir=None)
    if reason := make_engine(name, options, device).unavailable():
        return reason
    try:
        with quiet(), preserved_generators():
            model, example = torch.nn.Conv2d(3, 8, 3).eval().to(device), torch.randn(1, 3, 8, 8).to(device)
            compiler.compile(model, example, options)(example)
    except Exception as error:
        return summary(error)
    return None


def _availability(name: str, device: torch.device) -> str:
    """A trial would take a minute."""
    try:
        reason = make_engine(name, PorosOptions(), device).unavailable()
    except ImportError as error:
        reason = summary(error)
    return f"does not work: {reason}" if reason else "is available"
