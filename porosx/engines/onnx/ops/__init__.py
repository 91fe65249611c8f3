"""ATen to ONNX translation: torch.onnx's functions, and ours where those are missing or inexact."""
