"""`porosx doctor`: what is installed, and which engines really run."""

from __future__ import annotations

import importlib.metadata
import platform
from argparse import Namespace

import torch

from porosx.engines import default_engine, engine_classes, make_engine
from porosx.engines.tensorrt import library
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
        found[f"GPU {index}"] = f"{gpu.name}, {details}"
    if len(found) == 1:
        found["GPU"] = "none that PyTorch can use" if torch.version.cuda else "none: this PyTorch has no CUDA"
    return found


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
