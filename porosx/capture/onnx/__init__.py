"""An ONNX file as a model: its inputs and outputs, its arguments and its examples."""
