"""Where a model is compiled, and by which engine."""

from __future__ import annotations

from typing import Any

import torch

from porosx.calls.structure import flatten
from porosx.engines import Engine, engine_class, make_engine
from porosx.errors import EngineError, OptionError
from porosx.options import PorosOptions


def choose_device(
    options: PorosOptions, model_device: torch.device | None, inputs: Any, *, building: bool = True
) -> torch.device:
    """The options decide; else the model; else the example tensors; else the GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    found = model_device or examples_device(inputs)
    if found is None:
        on_gpu = has_gpu and allows_gpu(options)
        found = torch.device("cuda" if on_gpu else "cpu")
    if options.device == "CPU" or (options.device is None and found.type == "cpu"):
        return torch.device("cpu")
    if options.device is None and found.type != "cuda":
        raise OptionError(
            f'the model is on {found}, and porosx runs on NVIDIA GPUs and CPUs; set device="CPU"'
        )
    if not has_gpu:
        if not building:
            return torch.device("cpu")
        raise OptionError(
            'device is "GPU", but PyTorch sees no CUDA GPU here; set device="CPU" or leave it out'
        )
    if options.device_id >= torch.cuda.device_count():
        last = torch.cuda.device_count() - 1
        raise OptionError(f"device_id is {options.device_id}, but the GPUs here are numbered 0 to {last}")
    if options.device_id >= 0:
        return torch.device("cuda", options.device_id)
    return (
        found
        if found.type == "cuda" and found.index is not None
        else torch.device("cuda", torch.cuda.current_device())
    )


def allows_gpu(options: PorosOptions) -> bool:
    return options.engine == "auto" or "cuda" in engine_class(options.engine).devices


def examples_device(inputs: Any) -> torch.device | None:
    """The GPU if any example tensor is on one."""
    devices = [tensor.device for tensor in flatten(inputs, (torch.Tensor,))[0] if not tensor.is_meta]
    return next((device for device in devices if device.type != "cpu"), devices[0] if devices else None)


def choose_engine(options: PorosOptions, device: torch.device, *, building: bool = True) -> Engine | str:
    """The engine, or why `auto` has none. A named engine that cannot build is an error."""
    engine = make_engine(options.engine, options, device)
    if options.engine != "auto" and not building:
        return engine
    reason = engine.unavailable()
    if reason is not None and options.engine != "auto":
        raise EngineError(f"engine {engine.name!r} cannot be used: {reason}")
    if not reason and options.quantize and isinstance(engine.kernels(options.quantize), str):
        return backup_engine(engine) or engine
    return (backup_engine(engine) or reason) if reason else engine


def backup_engine(first: Engine) -> Engine | None:
    """What `auto` turns to before PyTorch, where its first choice is missing, fails or is far slower."""
    if first.options.engine != "auto" or first.backup is None:
        return None
    engine = make_engine(first.backup, first.options, first.device)
    return None if engine.unavailable() else engine
