"""Escape analysis by reference counts: which of a model's objects the caller still holds."""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from porosx.capture.objects import reachable
from porosx.capture.records import storage_users
from porosx.ir.aliasing import storage

_TRANSPARENT: tuple[type, ...] = (
    dict,
    list,
    tuple,
    functools.partial,
    types.CellType,
    type({}.keys()),
    type({}.values()),
)


def out_of_reach(model: torch.nn.Module, own: Iterable[Any], handed_out: dict[int, Any]) -> set[int]:
    """The ids of what is under `model` and can be reached only through it or the containers in `own`.

    As in the garbage collector, a reference that is not accounted for counts as the caller's. So does one
    from an object in `handed_out` that has left the model.
    """
    objects = [one for _, one in reachable(model, shared=False)]
    known = {id(one) for one in objects}
    inside: collections.Counter[int] = collections.Counter()
    viewers: dict[int, set[int]] = collections.defaultdict(set)
    _count(objects, _containers([*own, handed_out], known), inside, viewers)
    objects.append([])  # It shows what counting itself adds.
    *counts, unheld = map(sys.getrefcount, objects)
    held = [
        one
        for one, count in zip(objects[1:-1], counts[1:], strict=True)
        if count - unheld > inside[id(one)] or _is_held_otherwise(one, viewers)
    ]
    held += [one for key, one in handed_out.items() if key not in known]
    reached = [one for _, one in reachable(held, shared=False)]
    memory = {storage(one) for one in reached if isinstance(one, torch.Tensor)}
    return known.difference(map(id, reached), *(viewers[key] for key in memory))


def _is_held_otherwise(one: Any, viewers: dict[int, set[int]]) -> bool:
    if isinstance(one, torch.Tensor):
        return storage_users(one) != len(viewers[storage(one)])
    # A hook's handle has a plain weak reference. Those with callbacks are registries', such as Dynamo's.
    plain = (ref for ref in weakref.getweakrefs(one) if getattr(ref, "__callback__", None) is None)
    return isinstance(one, torch.jit.ScriptModule) or any(True for _ in plain)


def _count(
    objects: list[Any], own: Iterable[Any], inside: collections.Counter[int], viewers: dict[int, set[int]]
) -> None:
    for holder in (*objects, *own):
        for held in () if isinstance(holder, torch.Tensor) else gc.get_referents(holder):
            inside[id(held)] += 1
            if isinstance(held, torch.Tensor):
                viewers[storage(held)].add(id(held))


def _containers(roots: Iterable[Any], known: set[int]) -> Iterator[Any]:
    seen, stack = set(known), list(roots)
    while stack:
        one = stack.pop()
        if isinstance(one, types.FunctionType):
            stack += one.__closure__ or ()
        elif isinstance(one, _TRANSPARENT) and id(one) not in seen:
            seen.add(id(one))
            yield one
            stack += gc.get_referents(one)
