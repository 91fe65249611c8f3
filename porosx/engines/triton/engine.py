"""The Triton engine. Its plan is the segment's graph, and its kernel cache holds the tuned tile sizes."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.cuda import branches
from porosx.engines import graph_plan
from porosx.engines.base import Engine, Executable, Session
from porosx.ir import aliasing, serialization

_READ_MEMORY = ("aten::as_strided", "aten::view_as", "aten::_reshape_alias")


class TritonEngine(Engine):
    name = "triton"
    suffix = ".graph"
    devices = ("cuda",)
    speed_passes = compiles_at_load = True

    def unavailable(self) -> str | None:
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) < (8, 0):
            return "its kernels need an NVIDIA GPU from Ampere on"
        return None if importlib.util.find_spec("triton") else "it needs Triton: pip install triton"

    def version(self) -> str:
        return f"kernels 1 on {torch.cuda.get_device_name(self.device)}"

    def supports(self, node: fx.Node) -> str | None:
        if not aliasing.is_aten(node) or ir.op_name(node).startswith(_READ_MEMORY):
            return "it takes only ATen ops that do not depend on strides"
        values = [tensor for one in (node, *node.all_input_nodes) for tensor in ir.tensors(one)]
        if any(tensor.device != self.device for tensor in values):
            return f"it is not all on {self.device}"
        halves = self.options.compute_dtype or any(t.dtype in (torch.float16, torch.bfloat16) for t in values)
        if ir.is_product(node) and not halves:
            return "its kernels multiply in 16 bits; set use_fp16 or use_bf16"
        return None if all(map(ir.is_static, values)) else "its kernels are tuned for fixed shapes"

    def build(self, segment: fx.GraphModule) -> bytes:
        return graph_plan.pack(segment)

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        graph = graph_plan.unpack(plan, self.device)
        return TritonExecutable(graph, self.device, json.loads(kernel_cache or "{}"))


class TritonExecutable(Executable):
    capturable = True

    def __init__(self, graph: fx.GraphModule, device: torch.device, choices: dict[str, Any]) -> None:
        from porosx.engines.triton.fusion import fuse
        from porosx.engines.triton.kernels.common import FusedOp
        from porosx.engines.triton.kernels.layout import LayoutTransform
        from porosx.engines.triton.tuning import TileTuner

        self.graph, self.tuner = graph, TileTuner(device, choices)
        serialization.infer_values(graph)
        fuse(graph, self.tuner)

        def has_kernel(node: fx.Node) -> bool:
            op: Any = node.target
            return branches.is_kernel(node) or (
                isinstance(op, FusedOp) and not isinstance(op, LayoutTransform)
            )

        self._forks = branches.forks(graph, has_kernel)
        self._constants = {aliasing.storage(tensor) for tensor in graph.buffers()}

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return self.run

    def kernel_cache(self) -> bytes:
        return json.dumps(self.tuner.choices, sort_keys=True).encode()

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self.tuner.device
        with torch.no_grad(), torch.cuda.device(device.index if device.type == "cuda" else -1):
            # Every call must give the kernels the strides and the alignment that they were tuned for.
            dense = [tensor.resolve_neg().contiguous() for tensor in inputs]
            aligned = [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in dense]
            results = branches.execute(self.graph, self._forks, aligned)
            taken, owned = self._constants | set(map(aliasing.storage, dense)), []
            for result in results:
                shared = aliasing.storage(result) in taken
                owned.append(
                    result.clone(memory_format=torch.contiguous_format) if shared else result.contiguous()
                )
                taken.add(aliasing.storage(owned[-1]))
        return owned
