"""TorchScript's types for arguments and results, from a schema or else from the examples' structures."""

from __future__ import annotations

import functools
import hashlib
import typing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from porosx.calls.structure import Structure
from porosx.capture.torchscript.nodes import make_tuple


class InexpressibleError(Exception):
    """Something that TorchScript has no way to say."""


@dataclass(frozen=True)
class Type:
    """Such as `Type("List", (TENSOR,))`. A named tuple is a `Tuple` with a name and fields."""

    kind: str
    parts: tuple[Type, ...] = ()
    name: str = ""
    fields: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.fields:
            return _named_tuple(self).__qualname__.rpartition(".")[2] + _suffix(self)
        if self.kind == "Tuple" and not self.parts:
            return "Tuple[()]"
        return f"{self.kind}[{', '.join(map(str, self.parts))}]" if self.parts else self.kind

    @property
    def required(self) -> Type:
        return self.parts[0] if self.kind == "Optional" else self

    def item(self, index: int) -> Type:
        """The type of a container's `index`-th value."""
        return self.parts[index if self.kind == "Tuple" else -1]


TENSOR, NONE, ANY = Type("Tensor"), Type("None"), Type("Any")
_GENERIC = {"OptionalType": "Optional", "ListType": "List", "DictType": "Dict", "TupleType": "Tuple"}
_VALUES: dict[Any, str] = {"NoneType": "None", "dtype": "int", "device": "Device"}
_PYTHON: dict[str, Any] = {
    **{kind.__name__: kind for kind in (torch.Tensor, int, float, bool, str, complex)},
    **{"None": type(None), "Any": Any, "Device": torch.device},
    **{name: getattr(typing, name) for name in _GENERIC.values()},
}
NAMED_TUPLES: dict[str, type] = {}
"""The classes that the source of types may name."""


def from_schema(of: Any) -> Type:
    if of.kind() not in _GENERIC:
        return Type(of.annotation_str.replace("NoneType", "None"))
    parts = tuple(map(from_schema, of.containedTypes()))
    if of.kind() == "TupleType" and not of.annotation_str.startswith("Tuple["):
        named: Any = make_tuple(of, [None] * len(parts))
        return Type("Tuple", parts, of.annotation_str.rpartition(".")[2], named._fields)
    return Type(_GENERIC[of.kind()], parts)


def from_structure(structure: Structure, leaves: Iterator[Type]) -> Type:
    """Mappings and dataclasses become dicts, which is all that TorchScript has for them."""
    tag = structure[0]
    if tag == "leaf":
        return next(leaves)
    if tag == "value":
        return Type(_VALUES.get(structure[1], str(structure[1])))
    kind = structure[2] if tag == "object" else tag
    if kind in ("opaque", "enum"):
        raise InexpressibleError(f"an argument or result is of the class {structure[1]}")
    parts = tuple(from_structure(child, leaves) for child in structure[-1])
    if kind == "namedtuple":
        return Type("Tuple", parts, structure[1].replace(":", ".").rpartition(".")[2], structure[3])
    if kind == "tuple":
        return Type("Tuple", parts)
    if kind in ("list", "sequence"):
        return Type("List", (unify(parts),))
    return Type(
        "Dict", (unify([Type(type(key).__name__) for key in structure[-2]] or [Type("str")]), unify(parts))
    )


def unify(types: Iterable[Type]) -> Type:
    """The narrowest type that holds them all."""
    distinct = set(types)
    if distinct == {NONE}:
        return NONE
    kinds = list({one.required for one in distinct} - {NONE}) or [TENSOR]
    common = kinds[0] if len(kinds) == 1 else _merge(kinds)
    may_be_none = any(one == NONE or one.kind == "Optional" for one in distinct)
    return Type("Optional", (common,)) if may_be_none and common != ANY else common


def _merge(kinds: Sequence[Type]) -> Type:
    first = kinds[0]
    if any(
        (one.kind, len(one.parts), one.fields) != (first.kind, len(first.parts), first.fields)
        for one in kinds
    ):
        return ANY
    parts = tuple(map(unify, zip(*(one.parts for one in kinds), strict=True)))
    return Type(first.kind, parts, first.name, first.fields)


def _suffix(of: Type) -> str:
    """TorchScript refuses two classes of one name with different fields."""
    return "_" + hashlib.sha256(repr(of).encode()).hexdigest()[:8]


@functools.cache
def _named_tuple(of: Type) -> type:
    fields = [(field, _python_type(part)) for field, part in zip(of.fields, of.parts, strict=True)]
    made: Any = typing.NamedTuple(of.name, fields)  # type: ignore[misc]
    made.__module__ = f"porosx{_suffix(of)}"
    NAMED_TUPLES[of.name + _suffix(of)] = made
    return made


def _python_type(of: Type) -> Any:
    if of.fields:
        return _named_tuple(of)
    if of.kind not in _PYTHON:
        raise InexpressibleError(f"a named tuple holds a {of.kind}")
    parts = tuple(map(_python_type, of.parts))
    return _PYTHON[of.kind][parts[0] if of.kind == "Optional" else parts] if parts else _PYTHON[of.kind]
