"""The entry point of the TorchScript frontend: from a ScriptModule to regions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from porosx.calls.assumptions import AutogradReads
from porosx.calls.signature import Call, Examples
from porosx.capture.state import Snapshot
from porosx.capture.torchscript import building, nodes
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.objects import OBJECT_KINDS
from porosx.capture.torchscript.program import ScriptProgram
from porosx.capture.torchscript.regions import capture_regions
from porosx.capture.torchscript.symbolic_evaluator import SymbolicEvaluator
from porosx.capture.tracing import Tracer, trace
from porosx.ir.captured import Capture, Region, Trace
from porosx.options import PorosOptions
from porosx.process import preserved_generators, quiet


def capture_script(
    module: torch.jit.ScriptModule,
    groups: Sequence[Examples],
    options: PorosOptions,
    route: str = "torchscript",
) -> Capture:
    """Capture `module.forward`: as one region if it is straight-line code, else as a shell around several."""
    program = ScriptProgram(building.with_hooks(module))
    autograd = _autograd_reads(program)
    # Whatever stops a single graph, the graph break analysis meets it again and reports it.
    with contextlib.suppress(Exception):
        if nodes.kinds(next(program.graph.outputs()).type()).isdisjoint(OBJECT_KINDS):
            traced = [trace_program(program, examples) for examples in groups]
            region = Region("forward", [one for one, _ in traced], module)
            notes = [note for _, notes in traced for note in notes]
            return Capture(route, [region], module, notes=notes, autograd=autograd)
    snapshot = Snapshot([module])
    try:
        with (
            quiet(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.jit.optimized_execution(False),
            preserved_generators(),
        ):
            regions, shell = capture_regions(program, groups, options.unconst_ops_thres)
    finally:
        snapshot.restore()
    return Capture(route, regions, module, shell, autograd=autograd)


def trace_program(
    program: ScriptProgram, examples: Examples, variant: Callable[[Call], Call] | None = None
) -> tuple[Trace, list[str]]:
    """All of straight-line code as one graph."""

    def forward(tracer: Tracer, call: Call) -> Any:
        tracer.assumptions = _autograd_reads(program).assumptions(len(examples.signature.tensors))
        call = variant(call) if variant else call
        interpreter = Interpreter(SymbolicEvaluator(program, tracer), program.arguments(call))
        interpreter.run(program.graph.nodes())
        return interpreter.read(program.graph.outputs())[0]

    return trace(forward, examples, program.state)


def _autograd_reads(program: ScriptProgram) -> AutogradReads:
    """The evaluators answer no to these."""
    kinds = ("aten::is_grad_enabled", "prim::requires_grad")
    return AutogradReads(*(any(map(nodes.is_users, program.graph.findAllNodes(kind))) for kind in kinds))
