"""Guard each call, and send it to the program that was compiled for it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from porosx.calls.assumptions import intercepts_ops, repeats
from porosx.calls.binding import Binder
from porosx.calls.signature import Call, Signature, argument_paths
from porosx.calls.structure import Structure, builder, flatten
from porosx.cuda.copies import PlainTensors, is_plain
from porosx.runtime.overlap import overlapping
from porosx.runtime.program import Program
from porosx.runtime.slots import Slots
from porosx.runtime.stats import Stats
from porosx.runtime.views import as_function
from porosx.utils.compat import (
    in_function_mode,
    in_functorch_transform,
    is_jit_tracing,
    is_proxy_tracing,
    tensor_guards,
)

OnMiss = Callable[[Call, str], Any]
Retrace = Callable[[Signature, Structure, Sequence[int], Sequence[torch.Tensor]], Signature | None]
"""Given a signature, another structure, the place in it of each of the signature's tensors, and such tensors:
the part of the signature in which both structures give the same graph, if any."""

_MAX_CACHED = 4096
_MAX_RETRACED = 16
_describe = operator.attrgetter("shape", "dtype", "device", "layout", "__class__")


class Inherent(str):
    """The reason for a miss that compiling with other examples would not cure."""


class _Route(NamedTuple):
    found: int
    """The index of the signature."""
    places: list[int] | None
    """Where in the call each of the signature's tensors is, if they are out of order."""
    unsettled: bool
    """Whether the signature assumes more than the structure and the shapes of a call tell."""


class _Recurring(NamedTuple):
    """Calls of plain tensors that have come twice in a row. One test finds the next, with no key to hash."""

    structure: Structure | None
    tensors: int
    admits: Callable[..., bool]
    route: _Route


_NONE_YET = _Recurring(None, 0, bool, _Route(0, None, False))


def active_tracer() -> str | None:
    """What records or transforms this thread's ops. It would take an engine's result for a constant."""
    if is_jit_tracing():
        return "torch.jit.trace"
    if in_functorch_transform():
        return "a torch.func transform"
    return "make_fx or torch.export" if in_function_mode() and is_proxy_tracing() else None


class Guard:
    """Finds which of several signatures a call is inside."""

    def __init__(
        self, signatures: Sequence[Signature], binder: Binder | None, retrace: Retrace | None = None
    ) -> None:
        self._signatures = signatures
        self._binder = binder
        self._names = binder.names if binder else ()
        self._retrace = retrace
        self._twins = [_twins(signature, signatures) for signature in signatures]
        self._known: dict[Hashable, _Route] = {}
        """By argument structure and shapes."""
        self._previous: _Route | None = None
        self._recurring = _NONE_YET
        self._retraced: dict[tuple[int, Structure], Signature | None] = {}

    def match(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[int | str, Sequence[torch.Tensor]]:
        """The index of the signature, or how the call differs from them; and the call's tensors."""
        if (is_jit_tracing() or in_function_mode() or in_functorch_transform()) and (name := active_tracer()):
            return Inherent(f"it is made under {name}, which cannot see into an engine"), ()
        tensors: Sequence[torch.Tensor] = (*args, *kwargs.values()) if kwargs else args
        structure = tuple(kwargs)
        for value in tensors:
            if not isinstance(value, torch.Tensor):
                tensors, structure = flatten((args, kwargs))
                break
        expected, count, admits, route = self._recurring
        for value in tensors:
            if value.is_nested:
                expected = None
        if structure == expected and len(tensors) == count and admits(*tensors):
            kind: Any = PlainTensors
        else:
            found, tensors = self._look_up(structure, tensors, args, kwargs)
            if isinstance(found, str):
                return found, tensors
            kind, route = tuple, found
        index, places, unsettled = route
        tensors = kind(tensors if places is None else [tensors[place] for place in places])
        return self._settle(index, tensors, (args, kwargs)) if unsettled else index, tensors

    def _look_up(
        self, structure: Structure, tensors: Sequence[torch.Tensor], *call: Any
    ) -> tuple[_Route | str, Sequence[torch.Tensor]]:
        try:
            key = (structure, *map(_describe, tensors))
        except RuntimeError:
            return Inherent("an argument is a nested tensor, which has no one shape"), tensors
        route = self._known.get(key)
        if route is None:
            return self._learn(key, tensors, Call(*call))
        if route is self._previous and all(map(_is_plain_data, tensors)) and not repeats(tensors):
            self._recurring = _Recurring(structure, len(tensors), tensor_guards(tensors), route)
        self._previous = route
        return route, tensors

    def _settle(self, index: int, tensors: Sequence[torch.Tensor], given: Any) -> int | str:
        if reason := self._signatures[index].assumptions.broken_by_containers(given):
            return Inherent(reason)
        reason = self._signatures[index].broken(tensors)
        if reason is None:
            return index
        for twin in self._twins[index]:
            if self._signatures[twin].broken(tensors) is None:
                return twin
        return Inherent(reason)

    def _learn(
        self, key: Hashable, given: Sequence[torch.Tensor], call: Call
    ) -> tuple[_Route | str, Sequence[torch.Tensor]]:
        """Binding arguments to parameters takes longer than a launch, so it is done once for a structure."""
        tensors, structure = self._bound(call)
        if kind := next(filter(intercepts_ops, map(type, tensors)), None):
            return Inherent(f"an argument is a {kind.__name__}, whose class runs code for each op"), tensors
        canonical = (structure, *map(_describe, tensors))
        # In one step, since another thread may clear it.
        route = self._known.get(canonical) or self._search(tensors, structure)
        if isinstance(route, str):
            return route, tensors
        if self._signatures[route.found].assumptions.plain and set(map(type, tensors)) != {torch.Tensor}:
            route = route._replace(unsettled=True)
        if len(self._known) >= _MAX_CACHED:
            self._known.clear()
        self._known[canonical] = route
        if sorted(map(id, tensors)) == sorted(map(id, given)):  # Otherwise binding has converted something.
            # One tensor may be given twice, so the order is learnt from aliases that all differ.
            marks = [tensor.detach() for tensor in given]
            place_of = {id(mark): place for place, mark in enumerate(marks)}
            bound, _ = self._bound(Call.unflatten(marks, call.flatten()[1]))
            places = [place_of.get(id(one), -1) for one in bound]
            if sorted(places) == list(range(len(given))):  # A container may copy what it is given.
                self._known[key] = self._route(
                    route.found, [places[at] for at in route.places or ()] or places
                )._replace(unsettled=route.unsettled)
        return route, tensors

    def _route(self, index: int, places: list[int]) -> _Route:
        return _Route(
            index, None if places == sorted(places) else places, self._signatures[index].assumptions.vary
        )

    def _bound(self, call: Call) -> tuple[list[torch.Tensor], Structure]:
        return (self._binder.canonical(*call) if self._binder else call).flatten()

    def _search(self, tensors: Sequence[torch.Tensor], structure: Structure) -> _Route | str:
        reasons = {}
        for index, signature in enumerate(self._signatures):
            reason = signature.mismatch(tensors, structure, self._names)
            if reason is None:
                return self._route(index, [])
            if (places := _places(signature.structure, structure, self._names)) is not None:
                # Flags and order may change nothing, so a tensor that does not fit is the one to name.
                ordered = [tensors[place] for place in places]
                reason = signature.mismatch(ordered, signature.structure, self._names) or reason
            reasons[reason] = signature.structure == structure
        for index, signature in enumerate(self._signatures):
            if signature.structure != structure and (route := self._equivalent(index, tensors, structure)):
                return route
        nearest = [reason for reason, alike in reasons.items() if alike] or list(reasons)
        return "; ".join(nearest[:3]) or "nothing was compiled for it"

    def _equivalent(self, index: int, tensors: Sequence[torch.Tensor], structure: Structure) -> _Route | None:
        """The route for a call that has the signature's tensors, in another order or with other keywords."""
        signature = self._signatures[index]
        places = _places(signature.structure, structure, self._names)
        if places is None:
            return None
        ordered = [tensors[place] for place in places]
        if signature.mismatch(ordered, signature.structure):
            return None
        if not signature.assumptions.keyword_order and _unordered(structure) == _unordered(
            signature.structure
        ):
            return self._route(index, places)
        if self._retrace and (index, structure) not in self._retraced and len(self._retraced) < _MAX_RETRACED:
            self._retraced[index, structure] = self._retrace(signature, structure, places, ordered)
        same = self._retraced.get((index, structure))
        return self._route(index, places) if same and not same.mismatch(ordered, same.structure) else None


def _is_plain_data(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not tensor.requires_grad


def _twins(signature: Signature, signatures: Sequence[Signature]) -> list[int]:
    """The others that differ only in what they assume."""
    return [at for at, one in enumerate(signatures) if one is not signature and one.same_calls(signature)]


def _unordered(structure: Structure) -> Any:
    args, (_, keywords, values) = structure[1]
    return args, dict(zip(keywords, values, strict=True))


def _places(compiled: Structure, given: Structure, names: Sequence[str]) -> list[int] | None:
    """Where each compiled tensor is in the given call, unless that differs in more than order and flags.

    A number or a string that has changed is sure to be used, and may take ever new values.
    """
    old, new = dict(argument_paths(compiled, names)), dict(argument_paths(given, names))
    for path in old.keys() | new.keys():
        parts = {one[path] for one in (old, new) if path in one}
        if any(part[0] == "opaque" for part in parts):
            return None
        if len(parts) > 1 and not all(part[1:2] in (("NoneType",), ("bool",)) for part in parts):
            return None
    wanted, found = ([path for path, part in one.items() if part[0] == "leaf"] for one in (old, new))
    place_of = {path: place for place, path in enumerate(found)}
    return [place_of[path] for path in wanted] if set(wanted) == set(found) else None


class Dispatcher:
    """One region as a function: a program for each signature, and `on_miss` for any other call."""

    def __init__(
        self,
        programs: Sequence[Program],
        slots: Slots,
        stats: Stats,
        on_miss: OnMiss,
        binder: Binder | None = None,
        retrace: Retrace | None = None,
    ) -> None:
        self._programs = [
            (one, bool(one.written or one.state), one.views and as_function(one.views), builder(one.outputs))
            for one in programs
        ]
        self._guard = Guard([one.signature.assuming(one.dense) for one in programs], binder, retrace)
        self._slots = slots
        self._stats = stats
        self._on_miss = on_miss

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        found, tensors = self._guard.match(args, kwargs)
        if isinstance(found, str):
            return self._on_miss(Call(args, kwargs), found)
        program, writes, views, build = self._programs[found]
        if writes and (reason := _shares_memory(program, tensors)):
            return self._on_miss(Call(args, kwargs), reason)
        if type(tensors) is not PlainTensors:
            tensors = [one.detach() if one.requires_grad else one for one in tensors]
        flat = self._slots.run(program, tensors)
        self._stats.engine_calls += program.engines
        return build(views(*tensors, *flat) if views else flat)


def _shares_memory(program: Program, tensors: Sequence[torch.Tensor]) -> str | None:
    """The graph was traced on inputs that share no memory."""
    pair = overlapping(tensors, program.written, program.state)
    if pair is None:
        return None
    read, written = pair
    specs = program.signature.tensors
    if written >= len(specs):
        return f"{specs[read].name} shares memory with the model's state"
    return f"{specs[written].name} is written, and shares memory with {specs[read].name}"
