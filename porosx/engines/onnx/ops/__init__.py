"""ATen ops as ONNX nodes: torch.onnx's functions, and forms of ours where those are missing or inexact."""
