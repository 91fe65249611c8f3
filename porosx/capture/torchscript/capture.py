"""From a ScriptModule to regions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from porosx.capture.result import Capture, Region
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.program import Program
from porosx.capture.torchscript.symbolic import SymbolicWorld
from porosx.capture.tracing import Tracer, trace
from porosx.options import PorosOptions
from porosx.signature import Call, Examples


def capture_script(
    module: torch.jit.ScriptModule,
    groups: Sequence[Examples],
    options: PorosOptions,
    route: str = "torchscript",
) -> Capture:
    """Capture `module.forward`, with one trace for each group of examples where it is straight-line code."""
    program = Program(module)

    def forward(tracer: Tracer, call: Call) -> Any:
        interpreter = Interpreter(SymbolicWorld(program, tracer), program.arguments(call))
        interpreter.run(program.graph.nodes())
        return interpreter.read(program.graph.outputs())[0]

    traced = [trace(forward, examples, program.state) for examples in groups]
    region = Region("forward", [one for one, _ in traced], module)
    return Capture(route, [region], module, notes=[note for _, notes in traced for note in notes])
