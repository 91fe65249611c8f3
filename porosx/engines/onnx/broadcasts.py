"""Give a scalar the rank of the tensor that it meets, where ONNX Runtime would go element by element.

It runs arithmetic with a scalar over one row of the last axis at a time, which is slow where that axis is 1.
Between tensors of one rank it merges the axes first.
"""

from __future__ import annotations

from typing import Any

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def raise_scalar_ranks(model: Any) -> None:
    """`model` is onnx_ir's."""
    import onnx_ir

    for node in [node for node in model.graph if node.op_type in _ARITHMETIC]:
        for place, (scalar, other) in enumerate((node.inputs, node.inputs[::-1])):
            value = onnx_ir.convenience.get_const_tensor(scalar)
            if value is not None and not len(value.shape) and _is_column(other):
                ranked = onnx_ir.tensor(value.numpy().reshape([1] * len(other.shape)))
                constant = onnx_ir.node("Constant", [], {"value": ranked})
                model.graph.insert_before(node, constant)
                node.replace_input_with(place, constant.outputs[0])


def _is_column(value: Any) -> bool:
    """A reduction's result is left out: a norm is fused only if its epsilon is a scalar."""
    is_reduced = (node := value.producer()) is not None and node.op_type.startswith("Reduce")
    return value.shape is not None and len(value.shape) > 1 and value.shape[-1] == 1 and not is_reduced
