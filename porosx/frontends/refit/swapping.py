"""Put another compiled model behind a `PorosModule`, in one step, while other threads call it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import time
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from porosx.cuda.driver import empty_cache
from porosx.errors import PorosError, RefitError, summary
from porosx.frontends.module import PorosModule
from porosx.frontends.quantizing import judge_steps
from porosx.frontends.refit.compiling import with_state
from porosx.frontends.refit.examples import examples_of
from porosx.frontends.serving import Serving, serving_of, warm_up
from porosx.lowering.refit import NOTE
from porosx.process import compile_lock, keeping_young, quiet, release_memory
from porosx.runtime.compiled import Compiled
from porosx.storage import Bundle

if TYPE_CHECKING:
    from porosx.frontends.generation.generator import Generator

_retired: list[weakref.ref[Any]] = []
"""What the last swap has replaced. It should go as soon as the calls that are under way end."""


def load_state(module: PorosModule, state: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    """Returns the keys that are missing, and those that are unexpected."""
    with replacing(module) as old:
        new, loaded = with_state(old, state, strict, module._change())
        if new is not None:
            adopt(module, new)
        del old, new
    return loaded.missing, loaded.unexpected


@contextlib.contextmanager
def replacing(module: PorosModule) -> Iterator[Bundle]:
    with compile_lock:
        if module._adapters.blocks:
            raise RefitError("the weights cannot change inside a disable_adapter() block; leave it first")
        if module.stats.in_callers_graph:
            raise RefitError(
                "your own CUDA graph has captured this module, and would go on reading the old weights; "
                "refit a copy.deepcopy of it, and capture that"
            )
        if any(one() for one in _retired):  # A full collection stops every thread, so it is the last resort.
            gc.collect()
        _retired.clear()
        with keeping_young() as collect, module._staying_offloaded():
            yield Bundle(module._compiled, module.report, module.options)
            collect()
    release_memory()
    if module._compiled.device.type == "cuda":
        empty_cache()


def prepared(module: PorosModule, new: Bundle) -> Serving:
    """With all done that its first calls would otherwise wait for."""
    compiled = dataclasses.replace(new.compiled, generation={})
    serving = serving_of(new._replace(compiled=compiled), module.stats)
    if module._compiled.generation and (generator := serving["_generator"]):
        _rebuild_steps(generator, new._replace(compiled=compiled))
    if compiled.device.type == "cuda" and compiled.examples:
        calls = (group.calls[-1] for group in examples_of(compiled, lambda call: None))
        with quiet():
            warm_up(compiled, serving["_served"], list(filter(compiled.accepts, calls)))
    compiled.offload()
    if compiled.device.type == "cuda":  # Calls on other streams will not wait for this one.
        torch.cuda.current_stream(compiled.device).synchronize()
    return serving


def _rebuild_steps(generator: Generator, new: Bundle) -> None:
    """Where they are all that a module has, they are reported on and judged as in `compile`."""
    from porosx.frontends.generation.compiling import build_steps  # It imports transformers.

    report, start, before = new.report, time.perf_counter(), new.report.compile_seconds
    if new.compiled.signatures:
        report.notes = [note for note in report.notes if not note.startswith("generate: ")]
        reason = decoder if isinstance(decoder := generator.prepare(), str) else None
    else:
        report.notes = []
        try:
            reason = build_steps(generator, report)
        except PorosError as error:
            reason = summary(error)
    if reason:
        raise RefitError(f"with the new weights generate() would run in PyTorch: {reason}")
    if not new.compiled.signatures and (reason := judge_steps(PorosModule(*new))):
        raise RefitError(f"with the new weights {reason}; compile the model with them")
    report.notes.append(f"{NOTE}the engines of generate() were rebuilt")
    report.compile_seconds = (before or 0.0) + time.perf_counter() - start


def adopt(module: PorosModule, new: Bundle) -> None:
    _retire(module._exchange(prepared(module, new))["_compiled"])
    module._adapters.other = module._adapters.held = None


def _retire(compiled: Compiled) -> None:
    """FX graphs are full of cycles, in which their weights would wait for a full collection."""
    programs = [*compiled.programs, *(one for some in compiled.generation.values() for one in some)]
    for program in programs:
        weakref.finalize(program, _drop_tensors, program.graph, program._code).atexit = False
        for part in program.parts:
            weakref.finalize(part, _drop_tensors, part.graph).atexit = False
    _retired.extend(map(weakref.ref, [*programs, *([compiled.source.module] if compiled.source else [])]))


def _drop_tensors(*graphs: fx.GraphModule | None) -> None:
    for graph in filter(None, graphs):
        graph._buffers.clear()
