"""`softmax(q @ k) @ v` as ONNX Runtime's `MultiHeadAttention`, which never holds all of the scores.

The operator is not standard ONNX, and OpenVINO runs the same plans, so this is done as a plan is loaded.
With a mask ONNX Runtime has no such kernel, and attention stays as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from porosx.engines.onnx import plans

_DOMAIN = "com.microsoft"
_SHORTEST = 128
"""With few queries or keys, as in decoding, changing the layout costs more than the kernel saves."""
Shape = list[int | str]


def fuse_attention(plan: bytes) -> bytes:
    """The plan itself if it has nothing to fuse."""
    if plans.is_archive(plan) or b"Softmax" not in plan:
        return plan
    import onnx  # Slow to import.
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(plan)
    except DecodeError:  # ONNX Runtime will say so.
        return plan
    found = list(_matches(model.graph))
    if not found:
        return plan
    gone = {node.output[0] for scores, softmax, _, _ in found for node in (scores, softmax)}
    fused = {last.output[0]: _fused(scores, last, shape) for scores, _, last, shape in found}
    nodes = [new for n in model.graph.node if n.output[0] not in gone for new in fused.get(n.output[0], [n])]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    if all(opset.domain != _DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)
    return model.SerializeToString()


def _matches(graph: Any) -> Iterator[tuple[Any, Any, Any, Shape]]:
    """The two products and the softmax between them, with the shape of the queries."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A subgraph may read the scores too.
    makers = {name: node for node in graph.node if not node.domain for name in node.output}
    uses = Counter([*(name for node in graph.node for name in node.input), *(v.name for v in graph.output)])
    shapes = _float_shapes(graph)

    def sole_source(node: Any, op_type: str) -> Any:
        maker = makers.get(node.input[0])
        return maker if maker is not None and maker.op_type == op_type and uses[node.input[0]] == 1 else None

    for last in graph.node:
        softmax = sole_source(last, "Softmax") if last.op_type == "MatMul" and not last.domain else None
        if softmax is None or [attribute.i for attribute in softmax.attribute] not in ([-1], [3]):
            continue
        if (scores := sole_source(softmax, "MatMul")) is not None:
            query, key, value = (shapes.get(name, []) for name in (*scores.input, last.input[1]))
            if _fits(query, key, value):
                yield scores, softmax, last, query


def _float_shapes(graph: Any) -> dict[str, Shape]:
    """A size that has no name is one of its own, equal to no other."""
    return {
        value.name: [
            size.dim_value if size.HasField("dim_value") else size.dim_param or f"{value.name}:{axis}"
            for axis, size in enumerate(value.type.tensor_type.shape.dim)
        ]
        for value in (*graph.input, *graph.value_info, *graph.output)
        if value.type.tensor_type.elem_type == 1  # float32
    }


def _fits(query: Shape, key: Shape, value: Shape) -> bool:
    """The kernel does not broadcast. `key` is transposed, as the product takes it."""
    if not len(query) == len(key) == len(value) == 4 or 0 in query:
        return False
    (batch, heads, queries, width), keys = query, key[3]
    fixed = isinstance(heads, int) and isinstance(width, int)
    long = all(n >= _SHORTEST if isinstance(n, int) else queries == keys for n in (queries, keys))
    return fixed and long and key == [batch, heads, width, keys] and value == [batch, heads, keys, width]


def _fused(scores: Any, last: Any, shape: Shape) -> list[Any]:
    """The operator takes and gives `[batch, length, heads * width]`."""
    from onnx import TensorProto, helper

    nodes: list[Any] = []
    heads, width = int(shape[1]), int(shape[3])

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{last.output[0]}:fused:{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def reshaped(name: str, *last_sizes: int) -> str:
        sizes = helper.make_tensor("", TensorProto.INT64, [2 + len(last_sizes)], [0, 0, *last_sizes])
        return add("Reshape", name, add("Constant", value=sizes))

    def joined(name: str, order: list[int]) -> str:
        return reshaped(add("Transpose", name, perm=order), heads * width)

    query, key = joined(scores.input[0], [0, 2, 1, 3]), joined(scores.input[1], [0, 3, 1, 2])
    value = joined(last.input[1], [0, 2, 1, 3])
    result = add("MultiHeadAttention", query, key, value, domain=_DOMAIN, num_heads=heads, scale=1.0)
    add("Transpose", reshaped(result, heads, width), perm=[0, 2, 1, 3])
    nodes[-1].output[0] = last.output[0]
    return nodes
