"""ATen ops as ONNX nodes: torch.onnx's own functions, and forms of ours where those are missing or inexact."""
