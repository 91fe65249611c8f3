"""Nested arguments and results as a flat list of leaves, and a structure that JSON can hold.

A structure is a nested tuple, so it can be compared and hashed:

    ("leaf",)                       the next flat value
    ("value", type name, value)     a constant: None, a number, a string, a dtype, a device;
                                    a NumPy scalar also has the name of its dtype
    ("tuple" | "list", children)
    ("dict", keys, children)
    ("object", "module:Class", kind, keys, children)    a named tuple, dataclass, mapping or sequence class;
                                                        in a result, also a plain object or a class
    ("opaque", Opaque)              anything else; equal only to the same object, and never saved
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import sys
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Structure = tuple[Any, ...]
LEAF: Structure = ("leaf",)
_LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (type(None), bool, int, str)
_classes: dict[str, type] = {}  # Those met in this process, which may be local and so not importable.
_set_item: Any = OrderedDict.__setitem__
_records: dict[tuple[type | None, tuple[Any, ...]], dict[str, None]] = {}
"""The attributes of mappings that can be filled in directly. Their constructors take as long as a launch."""


class Opaque:
    """A value that porosx cannot look into."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{type(self.value).__name__}>"


class _NumericKeys(tuple[Any, ...]):
    """The keys of a mapping, where Python would take 1, 1.0 and True for the same."""

    def __eq__(self, other: Any) -> bool:
        return tuple.__eq__(self, other) is True and _number_types(self) == _number_types(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


def _number_types(key: Any) -> Any:
    if isinstance(key, tuple):
        return list(map(_number_types, key))
    return isinstance(key, bool), isinstance(key, float), isinstance(key, np.generic) and key.dtype.name


def _keys(mapping: Mapping[Any, Any]) -> tuple[Any, ...]:
    for key in mapping:
        if type(key) is not str:
            return _NumericKeys(mapping)
    return tuple(mapping)


def flatten(value: Any, leaf_types: tuple[type, ...] = _LEAVES) -> tuple[list[Any], Structure]:
    """The tensors (and symbolic numbers) in `value`, in order, and everything else about it."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, leaf_types, None)


def flatten_result(
    value: Any, leaf_types: tuple[type, ...] = _LEAVES, opened: dict[int, Any] | None = None
) -> tuple[list[Any], Structure]:
    """As `flatten`, and also into the attributes of plain objects, such as a transformer's cache.

    `unflatten` makes new objects, which is right only for those that the call made. `opened` gains each by
    its id. One that is there already stays opaque.
    """
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves, leaf_types, {} if opened is None else opened)


def _is_plain(kind: type) -> bool:
    """Whether an instance is nothing but its `__dict__`."""
    if kind is object or kind.__new__ is not object.__new__ or issubclass(kind, torch.nn.Module):
        return False
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    return bool(kind.__dictoffset__) and not has_slots and not hasattr(kind, "__del__")


def _name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _classes[name] = kind
    return name


def _flatten(
    value: Any, leaves: list[Any], leaf_types: tuple[type, ...], opened: dict[int, Any] | None
) -> Structure:
    if isinstance(value, leaf_types):
        leaves.append(value)
        return LEAF
    kind = type(value)
    if kind in _PLAIN:
        return ("value", kind.__name__, value)
    if kind in (float, complex):  # As text, so that NaN equals itself and -0.0 is not 0.0.
        return ("value", kind.__name__, repr(value))
    if isinstance(value, np.number | np.bool_):
        return (*_flatten(value.item(), leaves, leaf_types, opened), value.dtype.name)
    if isinstance(value, torch.dtype | torch.device):
        return ("value", kind.__name__, str(value))

    def children(values: Iterable[Any]) -> tuple[Structure, ...]:
        return tuple([_flatten(child, leaves, leaf_types, opened) for child in values])

    if kind in (tuple, list):
        return (kind.__name__, children(value))
    if kind is dict:
        return ("dict", _keys(value), children(value.values()))
    name = _name(kind)
    if isinstance(value, Mapping):
        return ("object", name, "mapping", _keys(value), children(value.values()))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ("object", name, "namedtuple", tuple(value._fields), children(value))
    if isinstance(value, tuple | list):
        return ("object", name, "sequence", (), children(value))
    if isinstance(value, enum.Enum):
        is_named = value.name in kind.__members__  # A union of flags is not.
        return ("object", name, "enum", (value.name if is_named else value.value,), ())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        keys = tuple(field.name for field in dataclasses.fields(value))
        keys += tuple(key for key in getattr(value, "__dict__", ()) if key not in keys and key[:2] != "__")
        return ("object", name, "dataclass", keys, children(getattr(value, key) for key in keys))
    if opened is not None and isinstance(value, type):
        return ("object", _name(value), "class", (), ())
    if opened is not None and id(value) not in opened and _is_plain(kind):
        opened[id(value)] = value
        return ("object", name, "instance", tuple(vars(value)), children(vars(value).values()))
    return ("opaque", Opaque(value))


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    """The inverse of `flatten`."""
    return _build(iter(leaves), structure)


def builder(structure: Structure) -> Callable[[Sequence[Any]], Any]:
    """`unflatten` for one structure, several times as fast for the usual results of a model."""
    tag = structure[0]
    if tag == "leaf":
        return operator.itemgetter(0)
    flat = tag not in ("value", "opaque") and all(child == LEAF for child in structure[-1])
    if flat and tag in ("tuple", "list"):
        return tuple if tag == "tuple" else list
    if flat and (tag == "dict" or structure[1:3] == ("collections:OrderedDict", "mapping")):
        kind, names = dict if tag == "dict" else OrderedDict, structure[-2]
        return lambda leaves: kind(zip(names, leaves))  # noqa: B905
    if not (flat and tag == "object" and structure[2] == "mapping"):
        return functools.partial(unflatten, structure=structure)
    name, _, keys = structure[1:4]

    def mapping(leaves: Sequence[Any]) -> Any:
        cls = _find_class(name)
        if (unset := _records.get((cls, keys))) is None:
            return unflatten(leaves, structure)
        return _fill_record(cls, unset, keys, leaves)

    return mapping


def _build(leaves: Iterator[Any], structure: Structure) -> Any:
    tag = structure[0]
    if tag == "leaf":
        return next(leaves)
    if tag == "value":
        parse = _PARSERS.get(structure[1])
        value = parse(structure[2]) if parse else structure[2]
        return np.dtype(structure[3]).type(value) if len(structure) > 3 else value
    if tag == "opaque":
        return structure[1].value
    children = [_build(leaves, child) for child in structure[-1]]
    if tag == "object":
        return _build_object(*structure[1:4], children)  # type: ignore[call-arg]
    if tag == "dict":
        return dict(zip(structure[1], children, strict=True))
    return children if tag == "list" else tuple(children)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "device": torch.device,
    "dtype": lambda text: getattr(torch, text.removeprefix("torch.")),
}


def _build_object(name: str, kind: str, keys: tuple[Any, ...], children: list[Any]) -> Any:
    cls = _find_class(name)
    if kind == "class":
        return cls
    if kind == "enum":
        if not isinstance(cls, enum.EnumMeta):
            return keys[0]
        return cls[keys[0]] if isinstance(keys[0], str) else cls(keys[0])
    if kind == "sequence":
        return cls(children) if cls is not None and issubclass(cls, tuple | list) else tuple(children)
    if kind == "namedtuple":
        if cls is None or getattr(cls, "_fields", None) != keys:
            cls = _classes[name] = namedtuple(name.replace(":", ".").rsplit(".")[-1], keys)  # type: ignore[misc]
        return cls(*children)
    fields = dict(zip(keys, children, strict=True))
    if cls is None:
        return fields
    if kind == "dataclass" and dataclasses.is_dataclass(cls):
        instance = object.__new__(cls)  # `__post_init__` has already had its say on these values.
        for key, child in fields.items():
            object.__setattr__(instance, key, child)
        return instance
    if kind == "instance" and _is_plain(cls):
        plain: Any = object.__new__(cls)
        vars(plain).update(fields)
        return plain
    if not issubclass(cls, Mapping):
        return fields
    make: Any = cls
    if (unset := _records.get((cls, keys))) is not None:
        return _fill_record(cls, unset, keys, children)
    try:
        made = make(**fields) if dataclasses.is_dataclass(cls) else make(fields)
    except TypeError:
        if not issubclass(cls, dict):
            return fields
        made = make.__new__(cls)  # Its constructor takes something else, as a `defaultdict`'s does.
        for key, child in fields.items():
            (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(made, key, child)
    if _is_record(made, fields):
        _records[cls, keys] = dict.fromkeys(vars(made))
    return made


def _fill_record(cls: Any, unset: dict[str, None], keys: tuple[Any, ...], children: Sequence[Any]) -> Any:
    record = cls.__new__(cls)
    attributes = record.__dict__
    attributes |= unset
    for index, key in enumerate(keys):
        _set_item(record, key, children[index])
        attributes[key] = children[index]
    return record


def _is_record(made: Any, fields: dict[Any, Any]) -> bool:
    """Whether a constructor only stored its arguments, as items and as attributes, like a `ModelOutput`'s."""
    if not (isinstance(made, OrderedDict) and dataclasses.is_dataclass(made)) or list(made) != list(fields):
        return False
    stored = [*OrderedDict.items(made), *vars(made).items()]
    return fields.keys() <= vars(made).keys() and all(value is fields.get(key) for key, value in stored)


def _find_class(name: str) -> type | None:
    """A class that is already imported. A name from a saved file never causes an import."""
    if name in _classes:
        return _classes[name]
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor; a tensor that occurs twice is mapped once."""
    tensors, structure = flatten(value)
    mapped = {key: function(tensor) for key, tensor in {id(t): t for t in tensors}.items()}
    return unflatten([mapped[id(tensor)] for tensor in tensors], structure)


def plain_numbers(structure: Structure) -> Structure:
    """With a Python number in the place of each NumPy scalar."""
    if structure[0] in ("leaf", "value", "opaque"):
        return structure[:3]
    return (*structure[:-1], tuple(map(plain_numbers, structure[-1])))


def classes_in(structure: Structure) -> Iterator[type]:
    """Those of its containers and enumerations, other than the built-in ones."""
    if structure[0] == "object" and (kind := _find_class(structure[1])) is not None:
        yield kind
    for child in () if structure[0] in ("leaf", "value", "opaque") else structure[-1]:
        yield from classes_in(child)


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Structure]]:
    """Every leaf, constant and opaque value, with its path, such as `["boxes"][0]`."""
    if structure[0] in ("leaf", "value", "opaque"):
        yield path, structure
        return
    keys = structure[-2] if structure[0] in ("dict", "object") else ()
    for index, child in enumerate(structure[-1]):
        yield from walk(child, f"{path}[{keys[index] if keys else index!r}]")


def from_json(data: Any) -> Any:
    """A structure as `json.loads` returns it, with its lists turned back into tuples."""
    return tuple(map(from_json, data)) if isinstance(data, list) else data
