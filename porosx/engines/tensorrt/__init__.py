"""The TensorRT engine: converters turn a segment into a network, and the executor runs its plan."""
