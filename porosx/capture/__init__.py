"""Graph capture: from a model to straight-line FX graphs of ATen ops."""

from porosx.capture.files import file_kind
from porosx.capture.routes import captures
from porosx.capture.source import Source, model_device
from porosx.ir.captured import Capture, Region, Shell, ShellOp, Trace

__all__ = [
    "Capture",
    "Region",
    "Shell",
    "ShellOp",
    "Source",
    "Trace",
    "captures",
    "file_kind",
    "model_device",
]
