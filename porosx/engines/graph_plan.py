"""The plan of an engine that compiles when it is loaded: the segment's graph."""

from __future__ import annotations

import io
import json

import torch
from torch import fx

from porosx.cuda.driver import empty_cache
from porosx.errors import EngineError, summary
from porosx.ir import serialization


def pack(segment: fx.GraphModule) -> bytes:
    table, file = serialization.TensorTable(), io.BytesIO()
    nodes = json.dumps(serialization.encode(segment, table))
    tensors = [tensor.to("cpu", copy=True) for tensor in table.tensors]
    torch.save([nodes, tensors], file)
    return file.getvalue()


def unpack(plan: bytes, device: torch.device) -> fx.GraphModule:
    def place(saved: torch.device) -> torch.device:
        return saved if saved.type == "cpu" else device

    if device.type == "cuda":  # Or each weight would pin a large block that earlier runs have left free.
        empty_cache()
    try:
        nodes, tensors = torch.load(io.BytesIO(plan), weights_only=True)
        return serialization.decode(json.loads(nodes), tensors, place)
    except (RuntimeError, ValueError, KeyError) as error:
        raise EngineError(f"the plan's graph cannot be read: {summary(error)}") from error
