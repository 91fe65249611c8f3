"""The back ends that segments are lowered to."""

from __future__ import annotations

import importlib

import torch

from porosx.engines.base import Engine, Executable, Session
from porosx.options import PorosOptions

__all__ = ["COMPILED_AT_LOAD", "Engine", "Executable", "Session", "default_engine", "make_engine"]

_CLASSES = {
    "tensorrt": ("tensorrt.engine", "TensorRTEngine"),
    "onnxruntime": ("onnxruntime", "OnnxRuntimeEngine"),
    "openvino": ("openvino", "OpenVinoEngine"),
    "inductor": ("inductor", "InductorEngine"),
    "triton": ("triton.engine", "TritonEngine"),
}
COMPILED_AT_LOAD = ("inductor", "triton")
"""The engines whose plan is only a graph, and so of no use to another program."""


def default_engine(device: torch.device) -> str:
    return "tensorrt" if device.type == "cuda" else "onnxruntime"


def make_engine(name: str, options: PorosOptions, device: torch.device) -> Engine:
    """The engine of that name, whether or not it can run here."""
    module, cls = _CLASSES[default_engine(device) if name == "auto" else name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), cls)(options, device)
