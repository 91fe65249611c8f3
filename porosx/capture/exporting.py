"""The export route: a module's Python runs once on fake tensors, as in `torch.export`'s non-strict mode.

It runs under torch.export's own switches, so `torch.compiler.is_exporting()` is true, but on porosx's tracer.
That keeps recurrent layers whole, state in the model's own tensors, and only the guards that matter.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from porosx import ir
from porosx.calls.assumptions import repeats
from porosx.calls.binding import Binder
from porosx.calls.signature import Call, Examples, Signature, argument_paths
from porosx.calls.structure import flatten_result, walk
from porosx.capture.adapters import parameters_of
from porosx.capture.attention import traceable_transformers
from porosx.capture.effects import Effects, find_effects
from porosx.capture.equivalence import Prober, Variant
from porosx.capture.location import is_users, raised_at
from porosx.capture.objects import codes_of, reachable, references
from porosx.capture.plain_types import answering_type, as_plain_numbers
from porosx.capture.recording import RecordingMode
from porosx.capture.source import Source
from porosx.capture.tracing import Tracer, trace
from porosx.errors import CaptureError, summary
from porosx.ir.aliasing import storage
from porosx.ir.captured import Capture, Region, Trace
from porosx.process import export_switches
from porosx.utils.compat import DataDependentOutputException, FakeTensor, size_oblivious

_TRACES_FOR_ONE_RANGE = 4
_plain_len = len


def capture_export(
    source: Source,
    module: nn.Module,
    groups: Sequence[Examples],
    effects: Effects,
    route: str,
    path: str = "",
    state: Sequence[torch.Tensor] = (),
) -> Capture:
    """`module` as one region. `path` is where it sits in the model, and `state` what others write in it."""
    _check_exportable(module, effects)
    _check_arguments(module, groups)
    reads = source.reads.about_call()
    if reads.exact_class and not reads.exact_class.isdisjoint(codes_of(module)):
        raise CaptureError("it compares a type with torch.Tensor, which a traced tensor's is not")
    state = [*effects.written, *state]

    def trace_once(examples: Examples, variant: Variant | None = None) -> tuple[Trace, list[str]]:
        with source.preserved(module), answering_type(module, reads.asking_types):
            return trace_module(module, examples, state, path, variant)

    def guarded(one: Trace, group: Examples) -> list[Trace]:
        prober = Prober(lambda examples, variant: trace_once(examples, variant)[0], module, one)
        keywords = Binder(parameters_of(module)).free_keywords(one.examples[-1])
        given = {*group.repeats, *(repeats(call.flatten()[0]) for call in one.examples)} - {()}
        return prober.guarded(reads, keywords, sorted(given))

    traces, notes = [], []
    for group in groups:
        first, narrowed = trace_once(group)
        found = [first]
        # The model may branch on a size. Examples on the other side of the branch get a graph of their own.
        while len(found) < _TRACES_FOR_ONE_RANGE and (left := _not_covered(group.calls, found)):
            _check_exportable(module, find_effects(source, module, left[-1:]))
            fixed = Signature.of(left[-1:], list(parameters_of(module).parameters))
            for examples in (Examples(group.signature, left), Examples(fixed, left[-1:])):
                with contextlib.suppress(CaptureError):
                    found.append(trace_once(examples)[0])
                    break
            else:
                break
        traces += [twin for one in found for twin in guarded(one, group)]
        notes += narrowed if len(found) == 1 else [_describe_split(found)]
    _check_writes(traces, effects)
    for one in traces:
        source.reads.note_trace(one.graph)
    return Capture(route, [Region(path or "forward", traces, module)], module, notes=notes)


def trace_module(
    module: nn.Module, examples: Examples, state: Sequence[torch.Tensor], path: str, variant: Variant | None
) -> tuple[Trace, list[str]]:
    """As `tracing.trace`. The module's Python state is left as the traced call leaves it."""
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

    def forward(tracer: Tracer, call: Call) -> Any:
        call = variant(call) if variant else call
        with (
            export_switches(_symbolic_len if tracer.sizes.ranges else None),
            torch.jit.optimized_execution(False),
            traceable_transformers(module),
            _NonStrictTorchFunctionHandler(),
            RecordingMode(tracer, module, state, path).active(),
            as_plain_numbers() if tracer.sizes.ranges else contextlib.nullcontext(),
        ):
            return call.run(module)

    try:
        with size_oblivious():
            return trace(forward, examples, state, flatten_result)
    except Exception as error:
        raise CaptureError(_explain(error)) from error


def _symbolic_len(value: Any, /) -> Any:
    """Python makes an `int` of what `__len__` returns, so `x.view(len(x), -1)` would fix the batch size."""
    return value.size(0) if type(value) is FakeTensor and value.ndim else _plain_len(value)


def _check_exportable(module: nn.Module, effects: Effects) -> None:
    if effects.python:
        raise CaptureError(f"{effects.python}, which a graph would freeze")
    for structure in effects.outputs:
        for path, part in walk(structure, "result"):
            if part[0] == "opaque":
                raise CaptureError(
                    f"its {path} is a {type(part[1].value).__name__}, which a graph cannot return"
                )
    for path, child in module.named_modules():
        if isinstance(child, torch.jit.ScriptModule):
            raise CaptureError(f"its child {path} is TorchScript")


def _check_arguments(module: nn.Module, groups: Sequence[Examples]) -> None:
    """A callable argument is guarded by its identity alone, so it must hold nothing that can change.

    A module with no children has no later route, so there only tensors count.
    """
    has_state = _has_state if any(True for _ in module.children()) else _holds_tensors
    for group in groups:
        for path, part in argument_paths(group.signature.structure, list(parameters_of(module).parameters)):
            if part[0] == "opaque" and has_state(part[1].value):
                raise CaptureError(f"its argument {path} has state of its own, which a graph would freeze")


def _holds_tensors(function: Any) -> bool:
    return any(isinstance(one, torch.Tensor) for _, one in reachable(function, shared=True))


def _has_state(function: Any) -> bool:
    if isinstance(function, types.FunctionType):
        return bool(function.__closure__) and is_users(function.__code__.co_filename)
    return isinstance(function, nn.Module | types.MethodType | functools.partial) or (
        not isinstance(function, type) and any(references(function, shared=False))
    )


def _explain(error: Exception) -> str:
    if isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException):
        cause = "it has a data-dependent branch or loop"
    else:
        cause = summary(error)
    place = raised_at(error)
    return f"{cause} (at {place})" if place else cause


def _not_covered(calls: Sequence[Call], traces: Sequence[Trace]) -> list[Call]:
    return [call for call in calls if all(one.signature.mismatch(*call.flatten()) for one in traces)]


def _describe_split(traces: Sequence[Trace]) -> str:
    def describe(one: Trace) -> str:
        shapes = ", ".join(map(one.signature.describe, one.signature.tensors))
        condition = one.signature.describe_condition(" and ".join(one.signature.conditions))
        return " where ".join(filter(None, [shapes, condition]))

    return f"the model has one graph for each of: {'; '.join(map(describe, traces))}"


def _check_writes(traces: Sequence[Trace], effects: Effects) -> None:
    """A write through NumPy or a raw pointer changes the state in eager, and leaves no trace."""
    nodes = (node for one in traces for node in one.graph.graph.find_nodes(op="get_attr"))
    state = {storage(ir.attribute(node)) for node in nodes if node.meta.get("state")}
    if any(storage(tensor) not in state for tensor in effects.written):
        raise CaptureError("it writes to one of its tensors by other means than an operator")
