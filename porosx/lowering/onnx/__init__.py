"""An ONNX file as one segment for each signature, checked against ONNX Runtime."""

from porosx.capture.onnx.source import OnnxSource
from porosx.lowering.onnx.lowerer import OnnxLowerer

__all__ = ["OnnxLowerer", "OnnxSource"]
