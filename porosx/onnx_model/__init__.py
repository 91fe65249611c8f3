"""ONNX files as models: one engine for the whole file, checked against ONNX Runtime."""

from porosx.onnx_model.compiler import compile_onnx, explain_onnx

__all__ = ["compile_onnx", "explain_onnx"]
