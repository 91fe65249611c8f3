"""The engines that run ONNX on the CPU, and the export that they share."""
