"""The attributes of tensors, mappings and sequences, which a call's structure leaves out."""

from __future__ import annotations

import dataclasses
import operator
from collections import UserDict, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from porosx.calls.structure import Structure, classes_in, flatten, flatten_result, unflatten

ANY = "__dict__"
"""As a name, it stands for every attribute of a tensor, and every public one of a container."""
_BUILT_IN = (tuple, list, dict)


def has_attribute(value: Any, names: Collection[str]) -> bool:
    """Whether a mapping or a sequence in `value` has one of these attributes, other than for its items."""
    if isinstance(value, torch.Tensor):
        return False
    if type(value) not in _BUILT_IN:
        attributes = _attributes(value)
        if not isinstance(value, tuple | list | Mapping):
            return dataclasses.is_dataclass(value) and has_attribute(list(attributes.values()), names)
        fields = getattr(type(value), "__dataclass_fields__", ()) if isinstance(value, dict) else ()
        for name, held in attributes.items():
            if name in fields and held is value.get(name):  # type: ignore[union-attr]
                continue
            if is_among(name, names) and not (name == "data" and isinstance(value, UserDict)):
                return True
    for one in value.values() if isinstance(value, Mapping) else value:
        if not isinstance(one, torch.Tensor) and has_attribute(one, names):
            return True
    return False


def is_among(name: str, names: Collection[str]) -> bool:
    return (ANY in names and not _is_private(name)) or name in names


def has_attribute_holders(structure: Structure) -> bool:
    """Whether there is a mapping or a sequence whose class may take attributes."""
    holders = (kind for kind in classes_in(structure) if issubclass(kind, Mapping | tuple | list))
    return any(
        kind.__dictoffset__ or getattr(kind, "__slots__", None) or kind is defaultdict for kind in holders
    )


def lost_attributes(value: Any, rebuilt: Any, private: Collection[str] = ()) -> Iterator[str]:
    """The attributes in `value` that its `unflatten`ed twin lacks: public ones, and those in `private`."""
    for old, new in _counterparts(value, rebuilt):
        if type(old) is torch.Tensor:  # Those of a subclass or a weight are its owner's business.
            yield from (name for name in vars(old) if not _is_private(name))
        elif isinstance(old, Mapping | tuple | list):
            ours, theirs = _attributes(old), _attributes(new)
            for name in (name for name in ours if not _is_private(name) or name in private):
                (leaves, structure), (others, other) = map(flatten_result, (ours[name], theirs.get(name)))
                if name not in theirs or structure != other or not all(map(operator.is_, leaves, others)):
                    yield name


class Substitution:
    """Puts other tensors in the place of a value's, and keeps every class and attribute."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function
        self._made: dict[int, Any] = {}
        self._pairs: list[tuple[Any, Any, list[Any]]] = []
        """Each object that has a substitute, with that and with what it held at first."""

    def __call__(self, value: Any) -> Any:
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        tensors, structure = flatten(value, (torch.Tensor,))
        others = list(map(self, tensors))
        if all(map(operator.is_, tensors, others)):
            return value
        rebuilt = unflatten(others, structure)
        pairs = [one for one in _counterparts(value, rebuilt) if not isinstance(one[0], torch.Tensor)]
        self._made.update((id(old), new) for old, new in pairs)
        for old, new in pairs:
            self._complete(old, new)
        return rebuilt

    def undoing(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Substitution:
        """The way back, on which `function` is for new tensors.

        First each original gets the items and attributes that have been given to its substitute.
        """
        back = Substitution(function)
        back._made = {id(new): old for old, new, _ in self._pairs}
        for old, new, first in self._pairs:
            now = _held(new)
            if len(now) != len(first) or not all(map(operator.is_, now, first)):
                back._assign(old, new)
        return back

    def _tensor(self, old: torch.Tensor) -> torch.Tensor:
        new = self._made[id(old)] = self._function(old)
        if new is not old:
            if type(new) is not type(old):  # As for a `Parameter`, whose ops give plain tensors.
                new.__class__ = type(old)
            if old.is_leaf and new.is_leaf and old.grad is not None:
                new.grad = self(old.grad)
            self._complete(old, new)
        return new

    def _complete(self, old: Any, new: Any) -> None:
        if type(old) is type(new) and type(old) not in _BUILT_IN:
            for name, held in _attributes(old).items():
                # A mapping that is no dict keeps its items in an attribute, which its constructor has set.
                if isinstance(old, dict) or not _is_store(held, old):
                    object.__setattr__(new, name, self(held))
        self._pairs.append((old, new, _held(new)))

    def _assign(self, old: Any, new: Any) -> None:
        if isinstance(old, list):
            old[:] = map(self, new)
        elif isinstance(old, MutableMapping):
            for key in [key for key in old if key not in new]:
                del old[key]
            for key, held in new.items():
                old[key] = self(held)
        attributes = _attributes(new)
        for name in _attributes(old).keys() - attributes.keys():
            object.__delattr__(old, name)
        for name, held in attributes.items():
            if isinstance(new, dict) or not _is_store(held, new):
                object.__setattr__(old, name, self(held))


def _is_private(name: Any) -> bool:
    """A `defaultdict`'s factory counts as that, since it hardly ever matters once the dict is filled."""
    return str(name).startswith("_") or name == "default_factory"


def _is_store(held: Any, owner: Any) -> bool:
    if not (isinstance(held, dict) and isinstance(owner, Mapping)):
        return False
    return list(held) == list(owner) and all(map(operator.is_, held.values(), owner.values()))


def _attributes(value: Any) -> dict[str, Any]:
    found = getattr(value, "__dict__", {})
    if getattr(type(value), "__slots__", None) and isinstance(state := object.__getstate__(value), tuple):
        return {**found, **state[1]}
    return {**found, "default_factory": value.default_factory} if isinstance(value, defaultdict) else found


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    return _attributes(value) if dataclasses.is_dataclass(value) else {}


def _held(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return list(vars(value).values())
    items = _items(value)
    return [*items, *items.values(), *_attributes(value).values()]


def _counterparts(value: Any, rebuilt: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor and container in `value`, with what is in its place in its `unflatten`ed twin."""
    if isinstance(value, torch.Tensor):
        yield value, rebuilt
    elif value is not rebuilt and (
        isinstance(value, Mapping | tuple | list) or dataclasses.is_dataclass(value)
    ):
        yield value, rebuilt
        ours, theirs = _items(value), _items(rebuilt)
        for key in (key for key in ours if key in theirs):
            yield from _counterparts(ours[key], theirs[key])
