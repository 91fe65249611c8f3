"""A scatter from an input straight to an output, which ONNX Runtime does in place if both are one buffer."""

from __future__ import annotations

from typing import Any


def expose_scatters(model: Any) -> None:
    """Move the casts of a half type, and an output's `Identity`, out from between. `model` is onnx_ir's."""
    import onnx_ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    graph = model.graph
    for position, output in enumerate(graph.outputs):
        scatter = _before_casts(output).producer()
        if scatter is None or scatter.op_type != "ScatterElements" or scatter is output.producer():
            continue
        (data, indices, updates), (result,) = scatter.inputs, scatter.outputs
        given = _before_casts(data)
        overwrites = scatter.attributes.get_string("reduction", "none") == "none"
        is_plain = overwrites and not result.is_graph_output() and result.dtype is not None
        if not (is_plain and given.is_graph_input() and given.dtype == output.dtype):
            continue
        narrow = onnx_ir.node("Cast", [updates], {"to": output.dtype})
        direct = onnx_ir.node(
            "ScatterElements", [given, indices, narrow.outputs[0]], dict(scatter.attributes)
        )
        wide = onnx_ir.node("Cast", direct.outputs, {"to": result.dtype})
        graph.insert_after(scatter, [narrow, direct, wide])
        (new,), name = direct.outputs, output.name
        result.replace_all_uses_with(new if result.dtype == output.dtype else wide.outputs[0])
        graph.outputs[position] = new
        output.name = f"{name}_unused"
        new.name, new.type, new.shape = name, output.type, output.shape
    RemoveUnusedNodesPass()(model)


def _before_casts(value: Any) -> Any:
    """At most one cast is passed: two might round."""
    for kind in ("Identity", "Cast", "Identity"):
        if (node := value.producer()) is not None and node.op_type == kind:
            value = node.inputs[0]
    return value
