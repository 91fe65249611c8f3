"""A partition as the segments of a report."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import ShapeRange, Signature, dtype_name
from porosx.partition import Group, Partitioner
from porosx.partition.extract import boundary
from porosx.report.flops import flops
from porosx.report.records import TORCH, Op, Segment, TensorInfo


def describe(
    partitioner: Partitioner, groups: Sequence[Group], engine: str, region: str, first_index: int
) -> list[Segment]:
    """The segments, numbered from `first_index`. Each node learns its number, as `meta["segment"]`.

    A group that holds none of the model's ops, only casts or checks that the compiler added, is left out.
    """
    segments: list[Segment] = []
    for node in partitioner.graph.graph.nodes:
        node.meta.pop("segment", None)
    for group in groups:
        details = _ops(group, engine)
        if not details:
            continue
        index = first_index + len(segments)
        for node in group.nodes:
            node.meta["segment"] = index
        earlier = {other.meta.get("segment") for node in group.nodes for other in partitioner.dag.pred[node]}
        inputs, outputs = (
            [_value(n) for n in side if _is_tensor(n)] for side in boundary(partitioner, group.nodes)
        )
        after = sorted(number for number in earlier if number is not None and number != index)
        segments.append(Segment(engine if group.lowered else TORCH, details, inputs, outputs, after, region))
    return segments


def _ops(group: Group, engine: str) -> list[Op]:
    ops: dict[ir.Origin, Op] = {}
    for node in group.nodes:
        origin = ir.origin(node)
        if origin is None or ir.is_getitem(node):
            continue
        op = ops.setdefault(origin, Op(origin.op, origin.module, origin.source))
        op.flops += flops(node)
        if op.reason is None and node in group.fallbacks:
            op.reason, op.advice = group.fallbacks[node].reason, group.fallbacks[node].advice_for(engine)
    return list(ops.values())


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _value(node: fx.Node) -> TensorInfo:
    tensor, shapes = node.meta["val"], ir.shape_range(node)
    unbounded = [str(size) if isinstance(size, int) else "?" for size in tensor.shape]
    return TensorInfo(
        node.meta.get("label", node.name), dtype_name(tensor.dtype), _sizes(shapes) if shapes else unbounded
    )


def _sizes(shapes: ShapeRange) -> list[str]:
    return [
        str(low) if low == high else f"{low}..{high}"
        for low, high in zip(shapes.min, shapes.max, strict=True)
    ]


def describe_inputs(signatures: Sequence[Signature]) -> list[TensorInfo]:
    return [
        TensorInfo(spec.name, dtype_name(spec.dtype), _sizes(signature.shape_range(spec)))
        for signature in signatures
        for spec in signature.tensors
    ]
