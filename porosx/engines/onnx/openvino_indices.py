"""Bounds checks for an OpenVINO model, whose gathers read zeros, or other memory, at a bad index."""

from __future__ import annotations

import functools
from typing import Any

_AXIS_INPUT = {"Gather": 2, "ScatterUpdate": 3, "ScatterElementsUpdate": 3}
_INDEXED = {*_AXIS_INPUT, "GatherElements", "GatherND", "ScatterNDUpdate"}


def check_indices(model: Any) -> bool:
    """Replace each bad index by 0, and add a last output that says if there was one. False if none can be."""
    from openvino import opset13 as ops

    flags = []
    for node in model.get_ordered_ops():
        if node.get_type_name() not in _INDEXED:
            continue
        data, index = node.input_value(0), node.input_value(1)
        if index.get_node().get_type_name() == "Constant" or index.get_partial_shape().rank.is_dynamic:
            continue
        kind = index.get_element_type()
        size = ops.convert(ops.gather(ops.shape_of(data), _axes(node), 0), kind)
        bad = ops.logical_or(ops.greater_equal(index, size), ops.less(index, ops.negative(size)))
        node.input(1).replace_source_output(ops.select(bad, ops.constant(0, kind), index).output(0))
        flags.append(ops.reduce_logical_or(ops.reshape(bad, [-1], False), [0], True))
    if flags:
        model.add_results([ops.result(functools.reduce(ops.logical_or, flags))])
        model.validate_nodes_and_infer_types()
    return bool(flags)


def _axes(node: Any) -> Any:
    """The axis that an op indexes, or those that the last axis of its index lists."""
    name, attributes = node.get_type_name(), node.get_attributes()
    if name in _AXIS_INPUT:
        return node.input_value(_AXIS_INPUT[name])
    if name == "GatherElements":
        return attributes["axis"]
    first, shape = attributes.get("batch_dims", 0), node.get_input_partial_shape(1)
    return list(range(first, first + shape[len(shape) - 1].get_length()))
