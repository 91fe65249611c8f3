"""All that touches process-wide state. Other threads must not notice it, nor a forked child inherit it."""

from porosx.process.collector import keeping_young, no_garbage_collection, release_memory, releasing_memory
from porosx.process.forking import PerProcess, lock, reentrant_lock
from porosx.process.generators import may_draw, no_rewinding, own_generators, preserved_generators, timing
from porosx.process.overrides import bypassing_overrides, overrides_on_demand, redirected, usual, with_tensors
from porosx.process.precision import exact_float32
from porosx.process.silence import muted, quiet
from porosx.process.tracing import compile_lock, export_switches, force_eager, isolated_trace
from porosx.process.waiting import awaited, meanwhile, own_clock

__all__ = [
    "PerProcess",
    "awaited",
    "bypassing_overrides",
    "compile_lock",
    "exact_float32",
    "export_switches",
    "force_eager",
    "isolated_trace",
    "keeping_young",
    "lock",
    "may_draw",
    "meanwhile",
    "muted",
    "no_garbage_collection",
    "no_rewinding",
    "overrides_on_demand",
    "own_clock",
    "own_generators",
    "preserved_generators",
    "quiet",
    "redirected",
    "reentrant_lock",
    "release_memory",
    "releasing_memory",
    "timing",
    "usual",
    "with_tensors",
]
