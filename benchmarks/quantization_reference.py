"""The Triton engine's 8-bit arithmetic on a CPU, for accuracy where trained weights cannot reach a GPU.

porosx calibrates, rounds and keeps to the budget as it does for that engine. The graphs then run op by op,
through the definitions in `porosx.ir.quantization` that its kernels are tested against.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any
from unittest import mock

import torch
from torch import fx

import porosx
from porosx import ir
from porosx.engines import Engine, Executable, Session, graph_plan
from porosx.engines.triton.engine import TritonEngine
from porosx.frontends import job
from porosx.ir.quantization import Kernels
from porosx.lowering.quantization import search, speed


class _Interpreted(Executable):
    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph = graph

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return functools.partial(ir.execute, self._graph)


class _Reference(Engine):
    name, suffix, devices = "reference", ".graph", ("cpu",)
    speed_passes, updates_in_place = TritonEngine.speed_passes, TritonEngine.updates_in_place

    def unavailable(self) -> None:
        return None

    def version(self) -> str:
        return "reference"

    def supports(self, node: fx.Node) -> None:
        return None

    def kernels(self, format: str) -> Kernels | str:
        return TritonEngine(self.options, self.device).kernels(format)

    def build(self, segment: fx.GraphModule) -> bytes:
        return graph_plan.pack(segment)

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return _Interpreted(graph_plan.unpack(plan, self.device))


def compile(model: Any, inputs: Any, options: porosx.PorosOptions) -> porosx.PorosModule:
    """Every layer counts as faster in 8 bits, so that only the budget keeps one in floats."""

    def faster(*given: Any) -> list[float]:
        return [2.0, 1.0]

    with (
        mock.patch.object(job, "choose_engine", lambda *given, building: _Reference(*given)),
        mock.patch.object(speed, "race", faster),
        mock.patch.object(search, "race", faster),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".* is slower than eager")
        return porosx.compile(model, inputs, options.replace(verify=False))  # The budget is still checked.
