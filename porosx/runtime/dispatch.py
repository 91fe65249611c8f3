"""Guard each call, and send it to the program that was compiled for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from porosx.binding import Binder
from porosx.runtime.program import Program
from porosx.runtime.slots import Slots
from porosx.runtime.stats import Stats
from porosx.signature import Call, Signature
from porosx.structure import LEAF, Structure, unflatten

OnMiss = Callable[[Call, str], Any]
_MAX_REMEMBERED = 4096


class Guard:
    """Finds which of several signatures a call is inside."""

    def __init__(self, signatures: Sequence[Signature], binder: Binder | None) -> None:
        self._signatures = signatures
        self._binder = binder
        self._known: dict[Hashable, int] = {}

    def match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int | str, Sequence[torch.Tensor]]:
        """The index of the signature, or how the call differs from them; and the call's tensors."""
        tensors: Sequence[torch.Tensor] = args
        structure: Structure | None = None
        if kwargs or not all([isinstance(arg, torch.Tensor) for arg in args]):  # noqa: C419, a list is quicker
            call = self._binder.canonical(args, kwargs) if self._binder else Call(args, kwargs)
            tensors, structure = call.flatten()
        key = (structure, *[(tensor.shape, tensor.dtype, tensor.device, tensor.layout) for tensor in tensors])
        index = self._known.get(key)
        if index is None:
            found = self._search(tensors, structure or Call(args, kwargs).flatten()[1])
            if isinstance(found, str):
                return found, tensors
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            index = self._known[key] = found
        return index, tensors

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
        flat = self._slots.run(
            program, [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
        )
        self._stats.engine_calls += program.engines
        return flat[0] if program.outputs == LEAF else unflatten(flat, program.outputs)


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
