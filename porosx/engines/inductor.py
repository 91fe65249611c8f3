"""PyTorch's own compiler as an engine. Its plan is the segment's graph, compiled at the first call."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import shutil
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from porosx import ir
from porosx.cuda.driver import gpu_setup
from porosx.engines import graph_plan
from porosx.engines.base import Engine, Executable, Session
from porosx.ir import aliasing
from porosx.process import no_rewinding, quiet
from porosx.utils.compat import FloorDiv, disable_current_modes, dispatch_mode_count

_MAX_SHAPES_REMEMBERED = 4096


class InductorEngine(Engine):
    name = "inductor"
    suffix = ".graph"
    devices = ("cuda", "cpu")
    compiles_at_load = True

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

    def recompiles(self, nodes: Sequence[fx.Node]) -> bool:
        """Where a dynamic size is divided, as by a stride, it compiles for each remainder."""
        sizes = (size for node in nodes for tensor in ir.tensors(node) for size in tensor.shape)
        return any(isinstance(size, torch.SymInt) and size.node.expr.has(FloorDiv) for size in sizes)

    def cannot_beat(self, rival: Executable, nodes: Sequence[fx.Node]) -> str | None:
        """It gains by fusing pointwise ops. Its products are the libraries', which the rival times too."""
        in_halves = all(
            t.dtype != torch.float32 for node in nodes if ir.is_product(node) for t in ir.tensors(node)
        )
        return "another engine has fused nearly every op" if in_halves and rival.fused_share >= 0.85 else None

    def build(self, segment: fx.GraphModule) -> bytes:
        return graph_plan.pack(segment)

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return InductorExecutable(graph_plan.unpack(plan, self.device))


class InductorExecutable(Executable):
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
        self._forward = graph.forward
        self._function = torch.compile(graph, fullgraph=True)
        self._seen: set[tuple[torch.Size, ...]] = set()
        # Dynamo keeps what it compiled, and so the weights, for as long as anything holds the code.
        reset_code = torch._C._dynamo.eval_frame.reset_code
        weakref.finalize(self, reset_code, graph.forward.__code__).atexit = False

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return self._run

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # Dynamo compiles again for each new mode or stride, so every call is made to look alike.
        if dispatch_mode_count():
            with disable_current_modes():
                return self._run(inputs)
        with torch.inference_mode(False), torch.no_grad():
            dense = [(t.clone() if t.is_inference() else t).contiguous().detach() for t in inputs]
            shapes = tuple(tensor.shape for tensor in dense)
            results = self._function(*dense) if shapes in self._seen else self._first_run(dense, shapes)
        given = {aliasing.storage(tensor) for tensor in dense}
        return [r.clone() if aliasing.storage(r) in given else r for r in results]

    def _first_run(self, dense: list[torch.Tensor], shapes: tuple[torch.Size, ...]) -> Any:
        """A run that may compile."""
        for tensor, axes in zip(dense, self._varying, strict=True):
            torch._dynamo.maybe_mark_dynamic(tensor, axes)
        freezing = torch._inductor.config.patch(freezing=True)
        with gpu_setup, quiet(), no_rewinding(), freezing, _weights_not_cached():
            try:
                results = self._function(*dense)
            except torch._dynamo.exc.FailOnRecompileLimitHit:
                # From now on, a shape that fits none of the compiled variants runs as PyTorch's own ops.
                self._function = torch._dynamo.run(self._forward)
                results = self._function(*dense)
            if len(self._seen) >= _MAX_SHAPES_REMEMBERED:
                self._seen.clear()
            self._seen.add(shapes)
        return results


@contextlib.contextmanager
def _weights_not_cached() -> Iterator[None]:
    """Inductor puts frozen weights in the module that it generates, and would keep that module for good."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.codegen.simd import SIMDScheduling

    before = len(PyCodeCache.modules)
    try:
        yield
    finally:
        # On a GPU this remembers the last few ops, and through them their whole graph.
        getattr(SIMDScheduling.candidate_tilings, "cache_clear", lambda: None)()
        for module in PyCodeCache.modules[before:]:
            if any(isinstance(value, torch.Tensor) for value in vars(module).values()):
                PyCodeCache.modules.remove(module)
                sys.modules.pop(module.__name__, None)
