"""Small ONNX files, written in ONNX's own text format."""

import numpy as np
import onnx
import onnx.numpy_helper
import onnx.parser
import onnxruntime
import torch


def write(path, graph, weights=None, opset=18, rename=None, **saving):
    """Save `graph`. `weights` maps names to arrays or to the shapes of random ones."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {graph}')
    random = np.random.default_rng(0)
    for name, weight in (weights or {}).items():
        if isinstance(weight, tuple):
            weight = (random.standard_normal(weight) / np.sqrt(np.prod(weight[1:]))).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    for old, new in (rename or {}).items():
        for value in [*model.graph.input, *model.graph.output]:
            value.name = new if value.name == old else value.name
        for names in (names for node in model.graph.node for names in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]
    onnx.save(model, path, format="protobuf", **saving)
    return path


def denoiser(path, **settings):
    """Two inputs of different types, two outputs, and dynamic batch and size."""
    graph = """denoiser (float[n, 9, h, w] sample, int64[1] timestep)
                     => (float[n, 4, h, w] out_sample, float[n, 4, 1, 1] pooled) {
        embedded = Gather(table, timestep)
        hidden = Conv<pads = [1, 1, 1, 1]>(sample, first)
        shifted = Add(hidden, embedded)
        active = Relu(shifted)
        out_sample = Conv(active, second)
        pooled = GlobalAveragePool(out_sample)
    }"""
    return write(
        path, graph, {"table": (1000, 8, 1, 1), "first": (8, 9, 3, 3), "second": (4, 8, 1, 1)}, **settings
    )


def run(path, *inputs):
    """ONNX Runtime's own answer."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {
        port.name: tensor.cpu().numpy() for port, tensor in zip(session.get_inputs(), inputs, strict=True)
    }
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def error(got, expected):
    return float((got.cpu().double() - expected.double()).norm() / expected.double().norm())
