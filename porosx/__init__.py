"""porosx: a graph compiler for PyTorch inference."""

import os

# ONNX Runtime and OpenVINO report usage unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

from porosx.compare import Comparison, compare
from porosx.compiler import compile, explain
from porosx.engines.tensorrt.registry import register_converter, unregister_converter
from porosx.errors import PorosError, PorosWarning
from porosx.inputs import Input
from porosx.options import PorosOptions
from porosx.pipeline import register_pass, unregister_pass
from porosx.report.report import Report
from porosx.runtime.module import PorosModule
from porosx.storage import load, save
from porosx.wrapper import Model

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Input",
    "Model",
    "PorosError",
    "PorosModule",
    "PorosOptions",
    "PorosWarning",
    "Report",
    "compare",
    "compile",
    "explain",
    "load",
    "register_converter",
    "register_pass",
    "save",
    "unregister_converter",
    "unregister_pass",
]
