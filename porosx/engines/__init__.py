"""The back ends that segments are lowered to."""

from __future__ import annotations

import importlib

import torch

from porosx.engines.base import Engine, Executable, Session
from porosx.options import PorosOptions

__all__ = [
    "Engine",
    "Executable",
    "Session",
    "default_engine",
    "engine_class",
    "engine_classes",
    "make_engine",
]

_CLASSES = {
    "tensorrt": ("tensorrt.engine", "TensorRTEngine"),
    "onnxruntime": ("onnx.onnxruntime", "OnnxRuntimeEngine"),
    "openvino": ("onnx.openvino", "OpenVinoEngine"),
    "triton": ("triton.engine", "TritonEngine"),
    "inductor": ("inductor", "InductorEngine"),
}


def default_engine(device: torch.device) -> str:
    return "tensorrt" if device.type == "cuda" else "onnxruntime"


def engine_class(name: str) -> type[Engine]:
    module, cls = _CLASSES[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)


def engine_classes() -> list[type[Engine]]:
    return list(map(engine_class, _CLASSES))


def make_engine(name: str, options: PorosOptions, device: torch.device) -> Engine:
    """The engine of that name, whether or not it can run here."""
    return engine_class(default_engine(device) if name == "auto" else name)(options, device)
