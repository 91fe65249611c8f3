"""The script route for an `nn.Module`: `torch.jit.script`, held to what the module does in eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from porosx import ir
from porosx.calls.assumptions import overrides_functions
from porosx.calls.inputs.domain_check import room_for
from porosx.calls.signature import Call, Examples
from porosx.calls.structure import flatten, unflatten
from porosx.capture.effects import Effects, agree
from porosx.capture.location import is_users
from porosx.capture.objects import codes_of, reachable
from porosx.capture.reshaping import Reshaping
from porosx.capture.source import Source
from porosx.capture.torchscript.capture import capture_script
from porosx.errors import CaptureError, summary
from porosx.ir.captured import Capture, Region, Shell, ShellOp, Trace
from porosx.options import PorosOptions
from porosx.utils.compat import jit_recursive

_SUCCESSIVE_CALLS = 3
_UNLIKE_EAGER = {"grad": "that is never None", "Parameter": "every tensor is one"}


@dataclass(frozen=True)
class Reshaped:
    """A function whose result is put in the containers that eager returns."""

    function: Callable[..., Any]
    reshaping: Reshaping

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.reshaping.apply(self.function(*args, **kwargs))


class ReshapedShell:
    """A TorchScript shell whose result is put in the containers that eager returns."""

    def __init__(self, shell: Shell, reshaping: Reshaping) -> None:
        self.shell, self.reshaping = shell, reshaping
        self.ops: list[ShellOp] = shell.ops

    def bind(self, regions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        return Reshaped(self.shell.bind(regions), self.reshaping)


def script(module: nn.Module) -> torch.jit.ScriptModule:
    """A scripted module that shares the module's tensors."""
    if module._forward_hooks or module._forward_pre_hooks:
        raise CaptureError("it has forward hooks of its own")
    if any(
        "forward" in vars(part) for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)
    ):
        raise CaptureError("a forward method has been replaced on an instance")
    for _, held in reachable(module, shared=False):
        if isinstance(held, torch.Tensor) and overrides_functions(type(held)):
            raise CaptureError(
                f"it holds a {type(held).__name__}, whose __torch_function__ TorchScript skips"
            )
    # A failure leaves half-compiled types in torch's cache, which would spoil the user's own scripting.
    cache, jit_recursive.concrete_type_store = (
        jit_recursive.concrete_type_store,
        jit_recursive.ConcreteTypeStore(),
    )
    try:
        scripted = torch.jit.script(module)
    except Exception as error:
        raise CaptureError(summary(error).rstrip(": ")) from error
    finally:
        jit_recursive.concrete_type_store = cache
    if not scripted._c._has_method("forward"):
        raise CaptureError("TorchScript leaves its forward in Python, or has several of them")
    return scripted


def capture_scripted(
    source: Source,
    module: nn.Module,
    scripted: torch.jit.ScriptModule,
    groups: Sequence[Examples],
    effects: Effects,
    options: PorosOptions,
) -> Capture:
    if not effects.scriptable:
        raise CaptureError(f"{effects.python}, which TorchScript would lose")
    ran = (code for code in codes_of(module) if is_users(code.co_filename) and source.reads.has_run(code))
    for name in sorted(_UNLIKE_EAGER.keys() & {name for code in ran for name in code.co_names}):
        raise CaptureError(f"it names {name}, and in TorchScript {_UNLIKE_EAGER[name]}")
    if module is source.module:
        source.track(scripted)
    with torch.no_grad():
        reshaping = _compare(source, module, scripted, groups[-1].calls[-1], effects)
        with source.preserved():
            capture = capture_script(scripted, groups, options, "script")
    if reshaping is None:
        return capture
    original = Reshaped(capture.original, reshaping)
    if capture.shell is not None:
        return dataclasses.replace(capture, original=original, shell=ReshapedShell(capture.shell, reshaping))
    (region,) = capture.regions
    traces = [_reshape_trace(trace, reshaping) for trace in region.traces]
    region = Region(region.name, traces, Reshaped(region.original, reshaping))
    return dataclasses.replace(capture, original=original, regions=[region])


def _compare(
    source: Source, module: nn.Module, scripted: nn.Module, call: Call, effects: Effects
) -> Reshaping | None:
    """Code under `is_scripting()` may return other containers, which is put right, or do something else."""

    calls = [call]
    if effects.python:
        with source.preserved():
            calls *= room_for(module, calls * _SUCCESSIVE_CALLS)

    def results(function: nn.Module) -> list[Any]:
        with source.preserved(), torch.jit.optimized_execution(False):
            return [one.clone().run(function) for one in calls]

    expected = results(module)
    try:
        given = results(scripted)
    except Exception as error:
        raise CaptureError(f"once scripted it fails: {summary(error)}") from error
    reshaping = Reshaping.find(given[0], expected[0])
    if reshaping is not None:
        given = list(map(reshaping.apply, given))
    (tensors, structure), (wanted, wanted_structure) = flatten(given), flatten(expected)
    if structure != wanted_structure:
        raise CaptureError("once scripted it returns something else than in eager")
    if effects.python and not agree(wanted, tensors):
        raise CaptureError(f"{effects.python}, and once scripted it does not")
    return reshaping


def _reshape_trace(trace: Trace, reshaping: Reshaping) -> Trace:
    @dataclass
    class Output:
        value: Any

    result = reshaping.apply(unflatten(map(Output, ir.outputs(trace.graph)), trace.outputs))
    outputs, structure = flatten(result, (Output,))
    trace.graph.graph.output_node().args = (tuple(output.value for output in outputs),)
    trace.graph.recompile()
    return dataclasses.replace(trace, outputs=structure)
