"""Captures a model with control flow: find the graph breaks, split there, and trace each subgraph."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from porosx import ir
from porosx.calls.inputs.domain_check import DomainCheck
from porosx.calls.signature import Call, Examples
from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.concrete_evaluator import ConcreteEvaluator
from porosx.capture.torchscript.graph_breaks import GraphBreakAnalysis, GraphBreakInfo
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Node
from porosx.capture.torchscript.program import ScriptProgram
from porosx.capture.torchscript.range_inference import Extremes, RangeInference
from porosx.capture.torchscript.region_formation import RegionSplitter, ScriptSubgraph
from porosx.capture.torchscript.region_inputs import ProfilingInterpreter, RegionInputs, SizeProfiler, resized
from porosx.capture.torchscript.shell import ScriptShell, build_shell
from porosx.capture.torchscript.symbolic_evaluator import SymbolicEvaluator
from porosx.capture.tracing import Tracer, general_first, trace
from porosx.ir.captured import Region, Trace

_PRECISE_ATTEMPTS = 4
"""A subgraph that cannot be traced loses the node at fault, and after so many attempts, all its nodes."""
_MOST_CORNERS = 4


def capture_regions(
    program: ScriptProgram, groups: Sequence[Examples], threshold: int
) -> tuple[list[Region], ScriptShell]:
    program.prepare_for_splitting()
    info = GraphBreakInfo()
    analyzed = [(group, _analyze(program, group, info)) for group in groups]
    splitter = RegionSplitter(program, info, threshold)
    traces: dict[Any, list[Trace]] = {}
    attempts = 0
    while pending := [subgraph for subgraph in splitter.split() if subgraph.key not in traces]:
        attempts += 1
        observed = {one.nodes[0]: RegionInputs(one.inputs, one.nodes[-1]) for one in pending}
        for group, ranges in analyzed:
            _profile(ProfilingInterpreter(ConcreteEvaluator(program), observed), group, ranges, info)
        shapes_vary = any(group.signature.symbols for group in groups)
        for subgraph in pending:
            tracer = _SubgraphTracer(program, subgraph)
            try:
                traces[subgraph.key] = tracer.traces(observed[subgraph.nodes[0]], shapes_vary)
            except Exception as error:  # Whatever it was, PyTorch can run these nodes.
                if tracer.culprit is not None and attempts <= _PRECISE_ATTEMPTS:
                    info.break_at(tracer.culprit, nodes.reason(error))
                else:
                    info.breaks.update(dict.fromkeys(nodes.walk(subgraph.nodes), nodes.reason(error)))
    subgraphs = splitter.split()
    found = [(_name(index, subgraph), traces[subgraph.key]) for index, subgraph in enumerate(subgraphs)]
    shell = build_shell(program, subgraphs, splitter.shell_ops(subgraphs))
    return [Region(*one, original) for one, original in zip(found, shell.regions, strict=True)], shell


class _SubgraphTracer:
    def __init__(self, program: ScriptProgram, subgraph: ScriptSubgraph) -> None:
        self._program, self._stretch = program, subgraph
        self._interpreter: Interpreter | None = None

    def traces(self, observed: RegionInputs, shapes_vary: bool) -> list[Trace]:
        groups = observed.examples(shapes_vary)
        if not groups:
            raise nodes.GraphBreak("no example reaches it")
        found = [trace(self._run, examples, self._program.state)[0] for examples in groups]
        for one in found:
            for call in itertools.filterfalse(observed.has_had, one.examples):
                tensors = call.clone().flatten()[0]
                with ir.preserving([one.graph], tensors[0].device):
                    if not DomainCheck().passes(functools.partial(ir.execute, one.graph, tensors)):
                        raise nodes.GraphBreak(
                            "the examples give it too few rows, and it refuses made-up ones"
                        )
        return found

    @property
    def culprit(self) -> Node | None:
        """The node of the subgraph at which tracing failed."""
        failed = self._interpreter.failed if self._interpreter else None
        return failed if failed in set(nodes.walk(self._stretch.nodes)) else None

    def _run(self, tracer: Tracer, call: Call) -> tuple[Any, ...]:
        program, subgraph = self._program, self._stretch
        values = dict(zip(subgraph.inputs, call.args, strict=True))
        values[next(program.graph.inputs())] = program.root
        self._interpreter = Interpreter(SymbolicEvaluator(program, tracer), values)
        self._interpreter.run([*subgraph.recomputed, *subgraph.nodes])
        return tuple(self._interpreter.read(subgraph.outputs))


def _analyze(program: ScriptProgram, group: Examples, info: GraphBreakInfo) -> list[RangeInference]:
    """Analyse one call, and any other that reaches code which speculation could not run."""
    profiler = ProfilingInterpreter(ConcreteEvaluator(program), {})
    extremes = functools.cache(lambda: _extremes(program, group))
    analyzed: list[RangeInference] = []
    for call in general_first(group):
        if analyzed:
            _run(profiler, call)
            if profiler.reached <= info.runs.keys():
                continue
        analyzed.append(RangeInference(group.signature, call, extremes))
        analysis = GraphBreakAnalysis(profiler, analyzed[-1], info)
        analysis.run()
        if analysis.complete:
            break
    return analyzed


def _extremes(program: ScriptProgram, group: Examples) -> Extremes:
    if not group.signature.symbols:
        return {}
    profiler = SizeProfiler(ConcreteEvaluator(program))
    _profile(profiler, group, [], GraphBreakInfo())
    return profiler.extremes


def _profile(
    profiler: ProfilingInterpreter, group: Examples, analyzed: list[RangeInference], info: GraphBreakInfo
) -> None:
    """Run all the examples, the optimum first, for the profiler to see what reaches each subgraph."""
    for call in reversed(group.calls):
        if ranges := next((one for one in analyzed if one.call is call), None):
            GraphBreakAnalysis(profiler, ranges, info).run()
        else:
            _run(profiler, call)
    profiler.evaluator.speculative = True
    for call in _corners(group):
        _run(profiler, call)


def _run(profiler: ProfilingInterpreter, call: Call) -> None:
    program = profiler.evaluator.program
    profiler.values = program.arguments(call.clone())
    with contextlib.suppress(Exception):  # The analysis has noted where the model cannot be followed.
        profiler.run(program.graph.nodes())


def _corners(group: Examples) -> Iterator[Call]:
    """Calls with one size at its largest and the others at their smallest, such as the widest image."""
    signature = group.signature
    for largest in list(signature.symbols)[:_MOST_CORNERS] if len(signature.symbols) > 1 else ():
        sizes = {name: span.max if name == largest else span.min for name, span in signature.symbols.items()}
        yield resized(
            group.calls[-1],
            [sizes[d] if isinstance(d, str) else d for spec in signature.tensors for d in spec.shape],
        )


def _name(index: int, subgraph: ScriptSubgraph) -> str:
    origins = [
        nodes.origin(node) for node in nodes.walk(subgraph.nodes) if any(map(nodes.is_tensor, node.outputs()))
    ]
    levels = zip(*(origin.module.split(".") for origin in origins), strict=False)
    module = ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    return f"region {index} ({module})" if module else f"region {index}"
