"""Writes through `.data`, NumPy or an address, which no version counter shows."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from porosx.capture.location import is_users
from porosx.capture.objects import attribute_names, cell_value, reachable, references, variables
from porosx.capture.observing import name_of
from porosx.capture.records import checksum
from porosx.capture.state import is_dense
from porosx.ir.aliasing import storage

_EXPORTS = frozenset({"data", "numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"})
_NAMES = _EXPORTS | {"asarray", "from_dlpack", "to_dlpack"}


class RawWrites(TorchFunctionMode):
    """Takes a checksum of a tensor when its memory is first given out in one of those ways."""

    def __init__(self, watched: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._watched: dict[int, list[tuple[str, torch.Tensor]]] = collections.defaultdict(list)
        for path, tensor in watched.items():
            self._watched[storage(tensor)].append((path, tensor))
        self._exported: list[tuple[str, torch.Tensor, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in _EXPORTS and is_dense(args[0]) and torch._C._has_storage(args[0]):
            found = self._watched.pop(storage(args[0]), ())
            self._exported += [(path, tensor, checksum(tensor)) for path, tensor in found]
        return func(*args, **kwargs or {})

    def written(self) -> str | None:
        return next((path for path, tensor, before in self._exported if checksum(tensor) != before), None)


def may_write_raw(module: torch.nn.Module) -> bool:
    """Whether any code that a call can reach by name, on any branch, names one of those ways.

    A torch function mode slows every op, which other models are spared.
    """
    pending = [one for _, one in reachable(module, shared=False)]
    names = {"forward", "__call__", "__getattr__", "__getitem__", "__setattr__", "__enter__", "__exit__"}
    waiting = collections.defaultdict[str, list[Any]](list)
    seen: dict[int, Any] = {}
    while pending:
        if id(one := pending.pop()) in seen or isinstance(one, torch.Tensor | types.ModuleType):
            continue
        seen[id(one)] = one
        if isinstance(one, types.FunctionType):
            pending += (held for held in map(cell_value, one.__closure__ or ()) if callable(held))
            if is_users(one.__code__.co_filename):
                if not _NAMES.isdisjoint(spelt := attribute_names(one.__code__)):
                    return True
                names |= spelt
                pending += (member for name in spelt for member in waiting.pop(name, ()))
                pending += (space[name] for _, space, name in variables(one))
        elif isinstance(one, type):
            for name, function in _methods(one):
                (pending if name in names else waiting[name]).append(function)
        else:
            pending += (type(one), *(ref.value for ref in references(one, shared=False)))
    return False


def _methods(kind: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    for base in kind.__mro__:
        for name, member in list(vars(base).items()):
            if isinstance(member, staticmethod | classmethod | property):
                member = member.fget if isinstance(member, property) else member.__func__
            # A subclass's `__init__` calls its base's by name, but the model's own have long since run.
            if isinstance(member, types.FunctionType) and name != "__init__":
                yield name, member
