"""`Compiled`: everything that compiling or loading produces, and the function that serves it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from porosx import ir
from porosx.calls.binding import Binder
from porosx.calls.inputs.statistics import Statistics
from porosx.calls.signature import Call, Examples, Signature
from porosx.errors import ShapeMissError, warn
from porosx.ir.captured import ModelCopy, Shell
from porosx.ir.weights import Weight
from porosx.process import lock
from porosx.runtime.dispatch import Dispatcher, Guard, Inherent, OnMiss, Retrace
from porosx.runtime.misses import RegionMisses, run_detached, run_original, untraced
from porosx.runtime.program import Program, plain_inference
from porosx.runtime.slots import CpuSlots, GpuSlots, Slots
from porosx.runtime.stats import Stats
from porosx.runtime.transfer import transferring


@dataclass
class CompiledRegion:
    name: str
    programs: list[Program]
    original: Callable[..., Any] | None
    """What runs inside a shell when no program fits."""


@dataclass
class Compiled:
    device: torch.device
    binder: Binder
    signatures: list[Signature]
    """The calls that were compiled for. Without a shell, those of the one region's programs."""
    regions: list[CompiledRegion]
    original: Callable[..., Any] | None
    """What a miss runs. Where there is none, a miss is an error."""
    shell: Shell | None = None
    source: ModelCopy | None = None
    """The private copy of the model, for its weights, attributes and other methods."""
    home: torch.device | None = None
    """Where the user's model is, if not on `device`. Arguments are moved from there, and results back."""
    attributes: Sequence[str] = ()
    """After loading, the names of the model's attributes, which the file may not hold."""
    generation: dict[str, list[Program]] = field(default_factory=dict)
    """The programs that `generate` calls, by the name of the part. It is replaced, and never changed."""
    examples: Sequence[Examples] = ()
    """On the host, to check new weights with. A file has none."""
    statistics: Statistics = field(default_factory=dict)
    """Under `use_fp16`, what is known of the examples once they are gone."""
    loading_rule: str | None = None
    """After loading, code that the model's `load_state_dict` would run, and that the file does not hold."""
    weights: dict[str, Weight] = field(default_factory=dict)
    """After loading, if there is no `source`."""
    info: Any = None
    """After loading, what stands for a Hugging Face model's attributes (`storage/huggingface.py`)."""

    def __post_init__(self) -> None:
        self.offloaded = False
        self.moves = 0
        """How often the original's weights have moved, which replaces their tensors."""
        self._lock = lock()

    @property
    def programs(self) -> list[Program]:
        return [program for region in self.regions for program in region.programs]

    def accepts(self, call: Call) -> bool:
        """Whether a call with canonical arguments is inside one of the signatures."""
        return any(signature.mismatch(*call.flatten()) is None for signature in self.signatures)

    def offload(self) -> None:
        """Let the original's weights wait on the host until something needs them."""
        if self.source is not None and self.shell is None and self.device.type != "cpu":
            self.source.offload(state for program in self.programs for state in program.state)
            self.offloaded, self.moves = True, self.moves + 1

    def reload(self) -> None:
        with self._lock, torch.inference_mode(False):
            if self.offloaded and self.source is not None:
                self.source.reload()
                self.offloaded, self.moves = False, self.moves + 1

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards the model's state and the random generators are as they were."""
        with self.graphs_preserved(), preserved(self.source, self.shell):
            yield

    def graphs_preserved(self) -> contextlib.AbstractContextManager[None]:
        """Quicker than `preserved`, and enough where only programs run: no shell, and no miss."""
        return ir.preserving([program.graph for program in self.programs], self.device)


@contextlib.contextmanager
def preserved(source: ModelCopy | None, shell: Any) -> Iterator[None]:
    """Restore the state of a model and of its shell, and the random generators."""
    snapshot = shell.snapshot() if hasattr(shell, "snapshot") else None
    try:
        with source.preserved() if source else contextlib.nullcontext():
            yield
    finally:
        if hasattr(shell, "restore"):
            shell.restore(snapshot)


def make_slots(programs: Sequence[Program], device: torch.device, stats: Stats) -> Slots:
    if device.type == "cpu":
        return CpuSlots()
    return GpuSlots(device, max((program.scratch_bytes for program in programs), default=0), stats)


def serve(
    compiled: Compiled, stats: Stats, on_shape_miss: str, retrace: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """The model's `forward`, guarded. It owns the slots, which go when it does.

    `retrace` is a `Retrace` that first takes a model and its state.
    """
    slots = make_slots(compiled.programs, compiled.device, stats)
    on_miss = miss_handler(compiled, stats, on_shape_miss)
    if compiled.shell is None:
        again = _retrace_of(compiled, compiled.original, compiled.programs, retrace)
        forward: Callable[..., Any] = Dispatcher(
            compiled.programs, slots, stats, on_miss, compiled.binder, again
        )
    else:
        forward = _serve_shell(compiled, compiled.shell, slots, stats, on_miss, retrace)
    return _from_home(compiled, forward)


def serve_eagerly(compiled: Compiled, model: Callable[..., Any]) -> Callable[..., Any]:
    """`model`, called as a miss calls the original."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        untraced(compiled.reload)
        return run_original(model, Call(args, kwargs), compiled.signatures, compiled.device)

    return _from_home(compiled, forward)


def _from_home(compiled: Compiled, forward: Callable[..., Any]) -> Callable[..., Any]:
    if compiled.home is None:
        return forward
    assumed = [program.signature.assumptions for program in compiled.programs]
    keeps_layout = (
        compiled.shell is not None
        or any(program.written for program in compiled.programs)
        or any(one.contiguous or one.strides or one.offset for one in assumed)
    )
    return transferring(forward, compiled.home, compiled.device, keeps_layout)


def _retrace_of(
    compiled: Compiled, original: Any, programs: Sequence[Program], retrace: Callable[..., Any] | None
) -> Retrace | None:
    if retrace is None or original is None:
        return compiled.info and functools.partial(compiled.info.retrace, compiled.binder.names)

    def again(*arguments: Any) -> Signature | None:
        compiled.reload()
        return retrace(original, [tensor for one in programs for tensor in one.state], *arguments)

    return again


def miss_handler(compiled: Compiled, stats: Stats, policy: str) -> OnMiss:
    first = threading.Lock()

    def on_miss(call: Call, reason: str) -> Any:
        compiled.binder.canonical(
            *call
        )  # Arguments that the model itself would refuse get Python's TypeError.
        stats.misses += 1
        message = f"this call differs from what was compiled: {reason}"
        advice = "Compile with such an example, or with an Input whose range covers it"
        if isinstance(reason, Inherent):
            advice = "Call it directly, under torch.no_grad(), with plain tensors that are dense and distinct"
        if policy == "error":
            raise ShapeMissError(f'{message}. {advice}, or set on_shape_miss="fallback"')
        if compiled.original is None:
            raise ShapeMissError(
                f"{message}, and the file holds no original model to fall back on. "
                f"{advice}. Or give such calls a model, with porosx.load(path, model=model)"
            )
        if first.acquire(blocking=False):
            warn(f"{message}. Such calls run the original model, and are counted in stats.misses. {advice}")
        untraced(compiled.reload)
        return run_original(compiled.original, call, compiled.signatures, compiled.device)

    return on_miss


def _serve_shell(
    compiled: Compiled,
    shell: Shell,
    slots: Slots,
    stats: Stats,
    on_miss: OnMiss,
    retrace: Callable[..., Any] | None,
) -> Callable[..., Any]:
    misses = RegionMisses(stats)

    def dispatcher(region: CompiledRegion) -> Dispatcher:
        def in_torch(call: Call, reason: str) -> Any:
            assert region.original is not None
            misses.count(region.name, call, reason)
            return call.run(region.original)

        again = _retrace_of(compiled, region.original, region.programs, retrace)
        return Dispatcher(region.programs, slots, stats, in_torch, retrace=again)

    bound = shell.bind([dispatcher(region) for region in compiled.regions])
    # A shell is the model's own code, so it is right for any keywords, and its regions have their own guards.
    guard = Guard(compiled.signatures, compiled.binder, lambda signature, *_: signature)

    def forward(*args: Any, **kwargs: Any) -> Any:
        found, _ = guard.match(args, kwargs)
        if isinstance(found, str):
            return on_miss(Call(args, kwargs), found)
        with plain_inference(compiled.device):
            return run_detached(bound, compiled.binder.canonical(args, kwargs))

    return forward
