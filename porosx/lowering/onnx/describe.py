"""The report on an ONNX model: one segment for each signature."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from porosx.calls.signature import Examples, Signature, TensorSpec, dtype_name
from porosx.capture.onnx.source import OnnxSource, Port
from porosx.lowering.build import Built
from porosx.report.records import Op, Segment, TensorInfo
from porosx.report.report import Report

_VERDICTS = ("verified", "unchecked", "inconclusive", "mismatch")


def report(
    source: OnnxSource,
    groups: Sequence[Examples],
    engines: Sequence[str],
    device: torch.device,
    notes: list[str],
) -> Report:
    segments = []
    for group, engine in zip(groups, engines, strict=True):
        signature = group.signature
        nodes = (node for node in source.proto.graph.node if node.op_type != "Constant")
        ops = [Op(f"{node.domain or 'onnx'}::{node.op_type}", node.name) for node in nodes]
        inputs = [_input(signature, spec) for spec in signature.tensors]
        region = ", ".join(map(signature.describe, signature.tensors)) if len(groups) > 1 else ""
        named = {
            name: size
            for port, given in zip(source.inputs, inputs, strict=True)
            for name, size in zip(port.shape or (), given.shape, strict=False)
            if name != "?"
        }
        outputs = [_output(port, named) for port in source.outputs]
        segments.append(Segment(engine, ops, inputs, outputs, region=region))
    return Report(
        source.name, str(device), engines[0], "fp32", "onnx", segments[0].inputs, segments, notes=notes
    )


def add_outcomes(report: Report, built: Sequence[Built]) -> None:
    for segment, one in zip(report.segments, built, strict=True):
        segment.check, segment.build_seconds, segment.cached = one.check, one.seconds, one.cached
    checks = [one.check for one in built]
    report.check = max(checks, key=lambda check: (_VERDICTS.index(check.verdict), check.error or 0.0))


def _input(signature: Signature, spec: TensorSpec) -> TensorInfo:
    low, _, high = signature.shape_range(spec)
    shape = [
        str(least) if least == most else f"{least}..{most}" for least, most in zip(low, high, strict=True)
    ]
    return TensorInfo(spec.name, dtype_name(spec.dtype), shape)


def _output(port: Port, named: dict[int | str, str]) -> TensorInfo:
    """A size has the range of the input's that shares its name. Other names are an exporter's formulas."""
    sizes = (str(size) if isinstance(size, int) else named.get(size, "?") for size in port.shape or ())
    return TensorInfo(port.name, dtype_name(port.dtype), ["..."] if port.shape is None else list(sizes))
