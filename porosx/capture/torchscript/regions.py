"""Captures a model with control flow: survey it, split it, and trace each stretch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from porosx.calls.signature import Call, Examples
from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Node
from porosx.capture.torchscript.program import Program
from porosx.capture.torchscript.shadows import Shadows
from porosx.capture.torchscript.shell import ScriptShell, build_shell
from porosx.capture.torchscript.sightings import Sightings, Watcher, resized
from porosx.capture.torchscript.split import Splitter, Stretch
from porosx.capture.torchscript.survey import Findings, Survey
from porosx.capture.torchscript.symbolic import SymbolicWorld
from porosx.capture.torchscript.worlds import World
from porosx.capture.tracing import Tracer, general_first, trace
from porosx.ir.captured import Region, Trace

_PRECISE_ATTEMPTS = 4
"""A stretch that cannot be traced loses the guilty node, and after so many attempts, all its nodes."""
_MOST_CORNERS = 4


def capture_regions(
    program: Program, groups: Sequence[Examples], threshold: int
) -> tuple[list[Region], ScriptShell]:
    program.prepare_for_splitting()
    findings = Findings()
    surveyed = [(group, _survey(program, group, findings)) for group in groups]
    splitter = Splitter(program, findings, threshold)
    traces: dict[Any, list[Trace]] = {}
    attempts = 0
    while pending := [stretch for stretch in splitter.split() if stretch.key not in traces]:
        attempts += 1
        sightings = {stretch.nodes[0]: Sightings(stretch.inputs, stretch.nodes[-1]) for stretch in pending}
        for group, shadows in surveyed:
            _watch(Watcher(World(program), sightings), group, shadows, findings)
        shapes_vary = any(group.signature.symbols for group in groups)
        for stretch in pending:
            tracer = _StretchTracer(program, stretch)
            try:
                traces[stretch.key] = tracer.traces(sightings[stretch.nodes[0]].examples(shapes_vary))
            except Exception as error:  # Whatever it was, PyTorch can run these nodes.
                if tracer.guilty is not None and attempts <= _PRECISE_ATTEMPTS:
                    findings.stop_at(tracer.guilty, nodes.reason(error))
                else:
                    findings.stuck.update(dict.fromkeys(nodes.walk(stretch.nodes), nodes.reason(error)))
    stretches = splitter.split()
    found = [(_name(index, stretch), traces[stretch.key]) for index, stretch in enumerate(stretches)]
    shell = build_shell(program, stretches, splitter.shell_ops(stretches))
    return [Region(*one, original) for one, original in zip(found, shell.regions, strict=True)], shell


class _StretchTracer:
    def __init__(self, program: Program, stretch: Stretch) -> None:
        self._program, self._stretch = program, stretch
        self._interpreter: Interpreter | None = None

    def traces(self, groups: list[Examples]) -> list[Trace]:
        if not groups:
            raise nodes.Stuck("no example reaches it")
        return [trace(self._run, examples, self._program.state)[0] for examples in groups]

    @property
    def guilty(self) -> Node | None:
        """The node of the stretch at which tracing failed."""
        failed = self._interpreter.failed if self._interpreter else None
        return failed if failed in set(nodes.walk(self._stretch.nodes)) else None

    def _run(self, tracer: Tracer, call: Call) -> tuple[Any, ...]:
        program, stretch = self._program, self._stretch
        values = {
            next(program.graph.inputs()): program.root,
            **dict(zip(stretch.inputs, call.args, strict=True)),
        }
        self._interpreter = Interpreter(SymbolicWorld(program, tracer), values)
        self._interpreter.run([*stretch.borrowed, *stretch.nodes])
        return tuple(self._interpreter.read(stretch.outputs))


def _survey(program: Program, group: Examples, findings: Findings) -> list[Shadows]:
    """Survey one call, and any other that reaches code which could not be forced to run."""
    watcher = Watcher(World(program), {})
    surveyed: list[Shadows] = []
    for call in general_first(group):
        if surveyed:
            _run(watcher, call)
            if watcher.reached <= findings.runs.keys():
                continue
        surveyed.append(Shadows(group.signature, call))
        survey = Survey(watcher, surveyed[-1], findings)
        survey.run()
        if survey.complete:
            break
    return surveyed


def _watch(watcher: Watcher, group: Examples, surveyed: list[Shadows], findings: Findings) -> None:
    """Run all the examples, the optimum first, for the watcher to see what reaches each stretch."""
    for call in reversed(group.calls):
        if shadows := next((one for one in surveyed if one.call is call), None):
            Survey(watcher, shadows, findings).run()
        else:
            _run(watcher, call)
    watcher.world.on_trial = True
    for call in _corners(group):
        _run(watcher, call)


def _run(watcher: Watcher, call: Call) -> None:
    program = watcher.world.program
    watcher.values = program.arguments(call.clone())
    with contextlib.suppress(Exception):  # The survey has noted where the model cannot be followed.
        watcher.run(program.graph.nodes())


def _corners(group: Examples) -> Iterator[Call]:
    """Calls with one size at its largest and the others at their smallest, such as the widest image."""
    signature = group.signature
    for largest in list(signature.symbols)[:_MOST_CORNERS] if len(signature.symbols) > 1 else ():
        sizes = {name: span.max if name == largest else span.min for name, span in signature.symbols.items()}
        yield resized(
            group.calls[-1],
            [sizes[d] if isinstance(d, str) else d for spec in signature.tensors for d in spec.shape],
        )


def _name(index: int, stretch: Stretch) -> str:
    origins = [
        nodes.origin(node) for node in nodes.walk(stretch.nodes) if any(map(nodes.is_tensor, node.outputs()))
    ]
    levels = zip(*(origin.module.split(".") for origin in origins), strict=False)
    module = ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    return f"region {index} ({module})" if module else f"region {index}"
