"""The entry point of the TorchScript frontend: from a ScriptModule to regions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from porosx.calls.signature import Call, Examples
from porosx.capture.state import Snapshot
from porosx.capture.torchscript import building, nodes
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.objects import OBJECT_KINDS
from porosx.capture.torchscript.program import ScriptProgram
from porosx.capture.torchscript.regions import capture_regions
from porosx.capture.torchscript.symbolic_evaluator import SymbolicEvaluator
from porosx.capture.tracing import Tracer, trace
from porosx.ir.captured import Capture, Region
from porosx.options import PorosOptions
from porosx.process import quiet


def capture_script(
    module: torch.jit.ScriptModule,
    groups: Sequence[Examples],
    options: PorosOptions,
    route: str = "torchscript",
) -> Capture:
    """Capture `module.forward`: as one region if it is straight-line code, else as a shell around several."""
    program = ScriptProgram(building.with_hooks(module))
    # Whatever stops a single graph, the graph break analysis meets it again and reports it.
    with contextlib.suppress(Exception):
        if nodes.kinds(next(program.graph.outputs()).type()).isdisjoint(OBJECT_KINDS):
            return _whole(program, groups, route, module)
    devices = (spec.device for group in groups for spec in group.signature.tensors)
    weights = (tensor.device for tensor in (*module.parameters(), *module.buffers()))
    snapshot = Snapshot([module], next((d for d in (*devices, *weights) if d.type == "cuda"), None))
    try:
        with quiet(), torch.inference_mode(False), torch.no_grad(), torch.jit.optimized_execution(False):
            regions, shell = capture_regions(program, groups, options.unconst_ops_thres)
    finally:
        snapshot.restore()
    return Capture(route, regions, module, shell)


def _whole(
    program: ScriptProgram, groups: Sequence[Examples], route: str, module: torch.jit.ScriptModule
) -> Capture:
    def forward(tracer: Tracer, call: Call) -> Any:
        interpreter = Interpreter(SymbolicEvaluator(program, tracer), program.arguments(call))
        interpreter.run(program.graph.nodes())
        return interpreter.read(program.graph.outputs())[0]

    traced = [trace(forward, examples, program.state) for examples in groups]
    region = Region("forward", [one for one, _ in traced], module)
    return Capture(route, [region], module, notes=[note for _, notes in traced for note in notes])
