"""Guard each call, and send it to the program that was compiled for it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from porosx.calls.binding import Binder
from porosx.calls.signature import Call, Signature
from porosx.calls.structure import Structure, builder, flatten
from porosx.runtime.program import Program
from porosx.runtime.slots import Slots
from porosx.runtime.stats import Stats

OnMiss = Callable[[Call, str], Any]
_MAX_CACHED = 4096
_describe = operator.attrgetter("shape", "dtype", "device", "layout")


class Guard:
    """Finds which of several signatures a call is inside."""

    def __init__(self, signatures: Sequence[Signature], binder: Binder | None) -> None:
        self._signatures = signatures
        self._binder = binder
        self._known: dict[Hashable, tuple[int, list[int] | None]] = {}
        """By argument structure and shapes: the signature, and the tensors' positions if out of order."""

    def match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int | str, Sequence[torch.Tensor]]:
        """The index of the signature, or how the call differs from them; and the call's tensors."""
        tensors: Sequence[torch.Tensor] = (*args, *kwargs.values()) if kwargs else args
        structure = tuple(kwargs)
        for value in tensors:
            if not isinstance(value, torch.Tensor):
                tensors, structure = flatten((args, kwargs))
                break
        key = (structure, *map(_describe, tensors))
        known = self._known.get(key)
        if known is None:
            return self._learn(key, tensors, Call(args, kwargs))
        index, places = known
        return index, tensors if places is None else [tensors[place] for place in places]

    def _learn(
        self, key: Hashable, given: Sequence[torch.Tensor], call: Call
    ) -> tuple[int | str, Sequence[torch.Tensor]]:
        """Binding arguments to parameters takes longer than a launch, so it is done once for a structure."""
        tensors, structure = self._bound(call)
        canonical = (structure, *map(_describe, tensors))
        known = self._known.get(canonical)  # In one step, since another thread may clear it.
        found = known[0] if known else self._search(tensors, structure)
        if isinstance(found, str):
            return found, tensors
        if len(self._known) >= _MAX_CACHED:
            self._known.clear()
        self._known[canonical] = found, None
        if sorted(map(id, tensors)) == sorted(map(id, given)):  # Otherwise binding has converted something.
            # One tensor may be given twice, so the order is learnt from aliases that all differ.
            marks = [tensor.detach() for tensor in given]
            place_of = {id(mark): place for place, mark in enumerate(marks)}
            bound, _ = self._bound(Call.unflatten(marks, call.flatten()[1]))
            places = [place_of.get(id(one), -1) for one in bound]
            if sorted(places) == list(range(len(given))):  # A container may copy what it is given.
                self._known[key] = found, None if places == sorted(places) else places
        return found, tensors

    def _bound(self, call: Call) -> tuple[list[torch.Tensor], Structure]:
        return (self._binder.canonical(*call) if self._binder else call).flatten()

    def _search(self, tensors: Sequence[torch.Tensor], structure: Structure) -> int | str:
        reasons = {}
        for index, signature in enumerate(self._signatures):
            reason = signature.mismatch(tensors, structure, self._binder.names if self._binder else ())
            if reason is None:
                return index
            reasons[reason] = signature.structure == structure
        nearest = [reason for reason, alike in reasons.items() if alike] or list(reasons)
        return "; ".join(nearest[:3]) or "nothing was compiled for it"


class Dispatcher:
    """One region as a function: a program for each signature, and `on_miss` for any other call."""

    def __init__(
        self,
        programs: Sequence[Program],
        slots: Slots,
        stats: Stats,
        on_miss: OnMiss,
        binder: Binder | None = None,
    ) -> None:
        self._programs = programs
        self._builders = [builder(program.outputs) for program in programs]
        self._guard = Guard([program.signature for program in programs], binder)
        self._slots = slots
        self._stats = stats
        self._on_miss = on_miss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found, tensors = self._guard.match(args, kwargs)
        if isinstance(found, str):
            return self._on_miss(Call(args, kwargs), found)
        program = self._programs[found]
        touches_memory = program.written or program.needs_dense or program.state
        if touches_memory and (reason := _memory_differs(program, tensors)):
            return self._on_miss(Call(args, kwargs), reason)
        for tensor in tensors:
            if tensor.requires_grad:
                tensors = [one.detach() if one.requires_grad else one for one in tensors]
                break
        flat = self._slots.run(program, tensors)
        self._stats.engine_calls += program.engines
        return self._builders[found](flat)


def _memory_differs(program: Program, tensors: Sequence[torch.Tensor]) -> str | None:
    """The graph was traced on dense inputs that share no memory."""
    specs = program.signature.tensors
    for index in program.needs_dense:
        if not tensors[index].is_contiguous() or tensors[index].storage_offset():
            return f"the model depends on the strides of {specs[index].name}, which is not contiguous"
    for index, tensor in enumerate(tensors):
        if any(_overlap(tensor, state) for state in program.state):
            return f"{specs[index].name} shares memory with the model's state"
        for other in program.written:
            if other != index and _overlap(tensor, tensors[other]):
                return f"{specs[other].name} is written, and shares memory with {specs[index].name}"
    return None


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(tensor: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr() + (last + 1) * tensor.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
