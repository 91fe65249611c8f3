"""PyTorch's own compiler as an engine. Its plan is the segment's graph, compiled at the first call."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from porosx import aliasing, ir
from porosx.capture.quiet import quiet
from porosx.engines import graph_plan
from porosx.engines.base import Engine, Executable, Session, gpu_setup


class InductorEngine(Engine):
    name = "inductor"
    suffix = ".graph"

    def unavailable(self) -> str | None:
        if self.device.type == "cuda":
            return None if importlib.util.find_spec("triton") else "it needs Triton: pip install triton"
        compilers = (os.environ.get("CXX", "g++"), "clang++", "cl")
        return None if any(map(shutil.which, compilers)) else "on a CPU it needs a C++ compiler, such as g++"

    def version(self) -> str:
        return "graph 1"  # Nothing in a plan depends on the library or the hardware.

    def supports(self, node: fx.Node) -> str | None:
        if not aliasing.is_aten(node):
            return "Inductor takes only ATen ops"
        if any(tensor.device != self.device for tensor in ir.tensors(node)):
            return f"its result is not on {self.device}"
        return "its size depends on data" if has_free_unbacked_symbols(ir.tensors(node)) else None

    def build(self, segment: fx.GraphModule) -> bytes:
        return graph_plan.pack(segment)

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return _Compiled(graph_plan.unpack(plan, self.device))


class _Compiled(Executable):
    capturable = True

    def __init__(self, graph: fx.GraphModule) -> None:
        self._varying = [
            [axis for axis, size in enumerate(node.meta["val"].shape) if not isinstance(size, int)]
            for node in ir.placeholders(graph)
        ]
        output = graph.graph.output_node()
        with graph.graph.inserting_before(output):
            dense: Any = {"memory_format": torch.contiguous_format}
            copies = [graph.graph.call_function(torch.clone, (one,), dense) for one in ir.outputs(graph)]
        output.args = (tuple(copies),)
        graph.recompile()
        self._function = torch.compile(graph, fullgraph=True)
        self._compiled = False

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return self._run

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # Dynamo compiles again for each new mode or stride, so every call is made to look alike.
        with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as first:
            dense = [(t.clone() if t.is_inference() else t).contiguous().detach() for t in inputs]
            if not self._compiled:
                for context in (gpu_setup, quiet(), torch._inductor.config.patch(freezing=True)):
                    first.enter_context(context)  # type: ignore[arg-type]
                for tensor, axes in zip(dense, self._varying, strict=True):
                    torch._dynamo.maybe_mark_dynamic(tensor, axes)
            results = self._function(*dense)
            self._compiled = True
        given = {aliasing.storage(tensor) for tensor in dense}
        return [r.clone() if aliasing.storage(r) in given else r for r in results]
