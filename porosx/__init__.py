"""porosx: a graph compiler for PyTorch inference."""

import os

# ONNX Runtime and OpenVINO report usage unless these are set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

from porosx.errors import PorosError, PorosWarning
from porosx.options import PorosOptions

__version__ = "0.1.0"
__all__ = ["PorosError", "PorosOptions", "PorosWarning"]
