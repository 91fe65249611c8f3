"""Turn a compiled model into what serves a `PorosModule`'s calls, and warm that up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from porosx import storage
from porosx.calls.signature import Call
from porosx.capture import Source
from porosx.capture.premises import Premises
from porosx.capture.python_shell import PythonShell
from porosx.capture.retracing import retrace
from porosx.frontends.generation import generator_of
from porosx.runtime.compiled import Compiled, serve
from porosx.runtime.standby import waiting
from porosx.runtime.stats import Stats

WARM_UP_CALLS = 3
"""A shape is recorded as a CUDA graph once it recurs, and TorchScript optimises after two runs."""
Serving = dict[str, Any]
"""The attributes of a `PorosModule` that new weights replace."""


def serving_of(bundle: storage.Bundle, stats: Stats) -> Serving:
    compiled, report, options = bundle
    generator = generator_of(compiled, report, options, stats)
    served = serve(compiled, stats, options.on_shape_miss, retrace)
    served = generator.serving(served) if generator else served
    made = {"_generator": generator, "_served": served, "_forward": served, "_access": None}
    return made | {"report": report, "_compiled": compiled, "_premises": _premises_of(compiled)}


def _premises_of(compiled: Compiled) -> Premises | None:
    """A parent in Python reads everything anew, and each of its children has premises of its own."""
    source = cast(Source | None, compiled.source)
    if source is None or isinstance(compiled.shell, PythonShell):
        return None
    traced = compiled.original is source.module and not isinstance(source.module, torch.jit.ScriptModule)
    programs = compiled.programs

    def state() -> list[torch.Tensor]:
        return [tensor for program in programs for tensor in program.state]

    return Premises(source.module, source.reads, compiled.signatures, state, traced=traced and bool(programs))


def warm_up(
    compiled: Compiled, served: Callable[..., Any], calls: Sequence[Call], times: int = WARM_UP_CALLS
) -> None:
    graphs_only = compiled.shell is None and all(map(compiled.accepts, calls))
    for call in calls:
        for _ in range(times):  # Each from the same state, which may have room for only one.
            with (
                torch.no_grad(),
                compiled.graphs_preserved() if graphs_only else compiled.preserved(),
                waiting(),
            ):
                call.clone().run(served)
