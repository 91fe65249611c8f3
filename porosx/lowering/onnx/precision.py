"""Changing the precision of an ONNX model in place, by explicit casts.

Convolutions and matrix products go to 16 bits, and so do the simple ops between them. Norms, softmax,
reductions, powers and masks, which is where 16-bit models overflow, stay in float32.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir
import torch
from onnx_ir import DataType, Node, Value
from onnx_ir.convenience import get_const_tensor
from onnx_ir.passes import common

from porosx.engines.onnx.dtypes import ONNX_TYPES
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.engines.onnx.plans import serialise
from porosx.lowering.onnx.quantization import QUANTISERS

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_FOLLOWERS = {
    *(
        "Add",
        "Sub",
        "Mul",
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Clip",
        "Sigmoid",
        "HardSigmoid",
        "HardSwish",
        "Tanh",
    ),
    *("MaxPool", "AveragePool", "Resize", "Pad", "Concat", "Split", "Slice", "Gather", "Identity"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Expand", "DepthToSpace", "SpaceToDepth"),
}
_FP16 = torch.finfo(torch.float16)
_HEADROOM = 8  # Real inputs may give larger values than the examples do.


def widen(model: onnx_ir.Model) -> None:
    """Compute in float32 whatever is in 16 bits. Inputs and outputs keep their types."""
    common.InlinePass()(model)
    graph = model.graph
    ports = [(value, value.dtype) for value in [*graph.inputs, *graph.outputs]]
    values = [value for one in model.graphs() for value in [*one.inputs, *one.initializers.values()]]
    for node in graph.all_nodes():
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == onnx_ir.AttributeType.TENSOR and attribute.value.dtype in _HALVES:
                node.attributes[name] = onnx_ir.AttrTensor(name, _converted(attribute.value, DataType.FLOAT))
            elif name in ("to", "dtype", "output_dtype") and attribute.value in _HALVES:
                node.attributes[name] = onnx_ir.AttrInt64(name, DataType.FLOAT)
    for value in values:
        if value.dtype in _HALVES:
            value.type = onnx_ir.TensorType(DataType.FLOAT)
            if value.const_value is not None:
                value.const_value = _converted(value.const_value, DataType.FLOAT)
    for value, dtype in ports:
        if dtype in _HALVES:
            _retype_port(graph, value, dtype)


def use_half_ports(model: onnx_ir.Model) -> None:
    """Take and return float16 in place of float32."""
    for value in [*model.graph.inputs, *model.graph.outputs]:
        if value.dtype == DataType.FLOAT:
            _retype_port(model.graph, value, DataType.FLOAT16)


def narrow(model: onnx_ir.Model, dtype: torch.dtype, samples: Sequence[Sequence[torch.Tensor]]) -> None:
    """Compute in `dtype` where that is safe. An op whose values outgrow fp16 on the samples is left alone."""
    graph, half = model.graph, ONNX_TYPES[dtype]
    candidates = _float_nodes(model, PRODUCTS | _FOLLOWERS)
    unsafe = _out_of_range(model, candidates, samples) if dtype == torch.float16 else set()
    names = _fresh_names(graph)
    halves: dict[Value, Value] = {}

    def as_half(value: Value, before: Node) -> Value:
        if value not in halves:
            halves[value] = Value(name=next(names), type=onnx_ir.TensorType(half), shape=value.shape)
            if (tensor := get_const_tensor(value)) is not None:
                halves[value].const_value = _converted(tensor, half)
                graph.register_initializer(halves[value])
            else:
                graph.insert_before(before, _cast(value, halves[value]))
        return halves[value]

    computed: set[Value] = set()
    for node in candidates:
        operands = _operands(node)
        variable = [value for value in operands if get_const_tensor(value) is None]
        follows = bool(variable) and computed.issuperset(variable)
        if not (node.op_type in PRODUCTS or follows) or not unsafe.isdisjoint([*operands, *node.outputs]):
            continue
        for index, value in enumerate(node.inputs):
            if value is not None and value in operands:
                node.replace_input_with(index, as_half(value, node))
        for result in [value for value in node.outputs if value.dtype == DataType.FLOAT]:
            wide = _cast_after(graph, result, half, next(names))
            halves[wide] = result
            computed.add(wide)
    common.RemoveUnusedNodesPass()(model)


def round_products(
    model: onnx_ir.Model, dtype: torch.dtype, samples: Sequence[Sequence[torch.Tensor]]
) -> None:
    """Round what each product reads and makes to `dtype`, to learn the error that this precision costs."""
    graph, products = model.graph, _float_nodes(model, PRODUCTS)
    unsafe = _out_of_range(model, products, samples) if dtype == torch.float16 else set()
    names, half = _fresh_names(graph), ONNX_TYPES[dtype]
    for node in products:
        for index, value in enumerate(node.inputs):
            if value is not None and value not in unsafe:
                graph.insert_before(node, casts := _rounding(value, half, names))
                node.replace_input_with(index, casts[-1].outputs[0])
        if (result := node.outputs[0]) not in unsafe:
            readers = list(result.uses())
            graph.insert_after(node, casts := _rounding(result, half, names))
            for reader, index in readers:
                reader.replace_input_with(index, casts[-1].outputs[0])


def round_before_quantisers(model: onnx_ir.Model) -> None:
    """Round to fp16 what is about to be quantised, to learn the cost of values that cross a step."""
    names = _fresh_names(model.graph)
    for node in list(model.graph.all_nodes()):
        value = node.inputs[0] if node.op_type.startswith(QUANTISERS) else None
        if value is not None and node.graph is not None and value.dtype in (None, DataType.FLOAT):
            node.graph.insert_before(node, casts := _rounding(value, DataType.FLOAT16, names))
            node.replace_input_with(0, casts[-1].outputs[0])


def _rounding(value: Value, half: DataType, names: Iterator[str]) -> list[Node]:
    low, back = (Value(name=next(names), type=onnx_ir.TensorType(one)) for one in (half, DataType.FLOAT))
    return [_cast(value, low), _cast(low, back)]


def _operands(node: Node) -> list[Value]:
    """The inputs that have the result's type. A resize's scales are float32 whatever it resizes."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [value for value in inputs if value is not None and value.dtype == DataType.FLOAT]


def _float_nodes(model: onnx_ir.Model, op_types: set[str]) -> list[Node]:
    """The nodes of these types that are known to make float32, and whose every input has a known type."""
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    return [
        node
        for node in model.graph
        if not node.domain and node.op_type in op_types and node.outputs[0].dtype == DataType.FLOAT
        if all(value is None or value.dtype is not None for value in node.inputs)
    ]


def _out_of_range(
    model: onnx_ir.Model, nodes: list[Node], samples: Sequence[Sequence[torch.Tensor]]
) -> set[Value]:
    """The values around these nodes that fp16 cannot hold: too large, or so small that they would vanish."""
    graph = model.graph
    values = dict.fromkeys(value for node in nodes for value in [*_operands(node), node.outputs[0]])
    constants = {value: tensor for value in values if (tensor := get_const_tensor(value)) is not None}
    peaks = {value: float(np.abs(tensor.numpy()).max(initial=0)) for value, tensor in constants.items()}
    measured = [value for value in values if value not in constants]
    if measured and samples:
        names, outputs, probes = _fresh_names(graph), list(graph.outputs), []
        for value in measured:
            size = onnx_ir.node("Abs", [value], outputs=[Value(name=next(names))])
            peak = Value(name=next(names), type=onnx_ir.TensorType(DataType.FLOAT))
            probes += [size, onnx_ir.node("ReduceMax", size.outputs, {"keepdims": 0}, outputs=[peak])]
        graph.extend(probes)
        graph.outputs[:] = [probe.outputs[0] for probe in probes[1::2]]
        plan = serialise(model)
        graph.outputs[:] = outputs
        graph.remove(probes, safe=True)
        executable = OnnxRuntimeExecutable(plan, optimise=False)
        found = torch.stack([torch.stack(executable.run(sample)) for sample in samples])
        peaks |= zip(measured, (found.amax(0) * _HEADROOM).tolist(), strict=True)
    biases = {value for value, tensor in constants.items() if len(tensor.shape) == 1 and tensor.size > 1}
    vanishing = {value for value, peak in peaks.items() if 0 < peak < _FP16.tiny * _HEADROOM} - biases
    return vanishing | {value for value, peak in peaks.items() if not peak <= _FP16.max}


def _retype_port(graph: onnx_ir.Graph, value: Value, dtype: DataType) -> None:
    """Give an input or an output another type, with a cast between it and the graph."""
    port = Value(type=onnx_ir.TensorType(dtype), shape=value.shape)
    name, value.name = value.name, next(_fresh_names(graph))
    port.name = name
    if value.is_graph_input():
        graph.inputs[graph.inputs.index(value)] = port
        cast = _cast(port, value)
        graph.insert_before(graph[0], cast) if len(graph) else graph.append(cast)
    elif value.is_graph_output():
        graph.outputs[graph.outputs.index(value)] = port
        graph.append(_cast(value, port))


def _cast_after(graph: onnx_ir.Graph, result: Value, half: DataType, name: str) -> Value:
    """Make a node's float32 result 16-bit. Its readers get a cast, which takes over its name."""
    wide = Value(type=result.type, shape=result.shape)
    result.replace_all_uses_with(wide, replace_graph_outputs=True)
    result.name, wide.name = name, result.name
    result.type = onnx_ir.TensorType(half)
    producer = result.producer()
    assert producer is not None
    graph.insert_after(producer, _cast(result, wide))
    return wide


def _cast(source: Value, target: Value) -> Node:
    assert target.dtype is not None
    return onnx_ir.node("Cast", [source], {"to": int(target.dtype)}, outputs=[target])


def _converted(tensor: onnx_ir.TensorProtocol, dtype: DataType) -> onnx_ir.Tensor:
    return onnx_ir.Tensor(tensor.numpy().astype(dtype.numpy()), dtype)


def _fresh_names(graph: onnx_ir.Graph) -> Iterator[str]:
    taken = onnx_ir.convenience.create_value_mapping(graph)
    return (name for number in itertools.count() if (name := f"porosx_{number}") not in taken)
