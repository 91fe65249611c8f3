"""A `Program` as JSON, with its tensors and plans in a table beside it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from porosx.calls.signature import Signature
from porosx.calls.structure import from_json
from porosx.ir import serialization
from porosx.runtime.analysis import GraphProperties
from porosx.runtime.program import Part, Program
from porosx.runtime.stored_trace import StoredTrace
from porosx.storage.script_module import StoredPart


def encode(
    program: Program, table: serialization.TensorTable, store: Callable[[Part], StoredPart]
) -> dict[str, Any]:
    def encode_part(part: Part) -> dict[str, Any]:
        stored = store(part)
        kernels = part.executable.kernel_cache() if part.executable else None
        return {
            "engine": part.engine,
            "version": part.version,
            "device": str(part.device),
            "plan": table.add(stored.plan),
            "kernels": table.add_bytes(kernels) if kernels else None,
            "graph": stored.graph and serialization.encode(stored.graph, table),
            "standby": part.standby and encode_part(part.standby),
        }

    return {
        "signature": program.signature.to_json(),
        "outputs": program.outputs,
        "graph": serialization.encode(program.graph, table),
        "parts": list(map(encode_part, program.parts)),
        "needs_dense": program.needs_dense,
        "views": program.views and serialization.encode(program.views, table),
        "written": program.props.written,
        "obstacle": program.props.capture_blocker,
        "partition": program.partition,
        "trace": program.trace and _encode_trace(program.trace, table),
    }


def _encode_trace(trace: StoredTrace, table: serialization.TensorTable) -> dict[str, Any]:
    return vars(trace) | {
        "tensors": [one if isinstance(one, str) else table.add(one) for one in trace.tensors]
    }


def _decode_trace(data: dict[str, Any], tensors: Sequence[torch.Tensor]) -> StoredTrace:
    held = tuple(one if isinstance(one, str) else tensors[one].cpu() for one in data["tensors"])
    return StoredTrace(data["text"], held, tuple(data["pinned"]), data["device"])


def decode_signature(data: dict[str, Any], place: serialization.Place) -> Signature:
    signature = Signature.from_json(data)
    specs = (dataclasses.replace(spec, device=place(spec.device)) for spec in signature.tensors)
    return signature.replace(tensors=tuple(specs))


def decode(
    data: dict[str, Any],
    tensors: Sequence[torch.Tensor],
    place: serialization.Place,
    load_part: Callable[[dict[str, Any], Signature], Part],
    device: torch.device,
    use_cuda_graph: bool,
) -> Program:
    signature = decode_signature(data["signature"], place)
    program = Program(
        serialization.decode(data["graph"], tensors, place),
        [load_part(part, signature) for part in data["parts"]],
        signature,
        from_json(data["outputs"]),
        device,
        use_cuda_graph=use_cuda_graph,
        needs_dense=data["needs_dense"],
        props=GraphProperties(tuple(data["written"]), data["obstacle"]),
        views=serialization.decode(data["views"], tensors, place) if data.get("views") else None,
    )
    program.partition = data.get("partition", {})
    program.trace = _decode_trace(data["trace"], tensors) if data.get("trace") else None
    return program
