"""porosx: a graph compiler for PyTorch inference."""

import os

# ONNX Runtime and OpenVINO report usage unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

from porosx.calls.inputs import Input
from porosx.compare import Comparison, compare
from porosx.engines.tensorrt.registry import register_converter, unregister_converter
from porosx.errors import PorosError, PorosWarning
from porosx.frontends import old_paths
from porosx.frontends.api import compile, explain
from porosx.frontends.api import dynamo as dynamo
from porosx.frontends.api import ts as ts
from porosx.frontends.model import Model
from porosx.frontends.module import PorosModule
from porosx.frontends.peers import Device as Device
from porosx.frontends.peers import dtype as dtype
from porosx.frontends.peers import logging as logging
from porosx.frontends.saving import load, save
from porosx.options import PorosOptions
from porosx.passes import register_pass, unregister_pass
from porosx.report.report import Report
from porosx.utils import VERSION

__version__ = VERSION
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

old_paths.install()
