"""A report's records to and from strict JSON."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any

_fields = functools.cache(typing.get_type_hints)


def encode(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings `nan`, `inf` and `-inf`."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def decode(kind: Any, data: Any) -> Any:
    """The inverse of `encode`. Unknown keys are skipped; anything else is a `TypeError` or `ValueError`."""
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        return None if data is None else decode(parts[0], data)
    if kind is float:
        return float(data)
    record = dataclasses.is_dataclass(kind)
    expected = dict if record else container or kind
    if not isinstance(data, expected):
        raise TypeError(f"expected {expected.__name__}, found {type(data).__name__}")
    if record:
        return kind(
            **{name: decode(part, data[name]) for name, part in _fields(kind).items() if name in data}
        )
    if container is dict:
        return {key: decode(parts[1], item) for key, item in data.items()}
    return [decode(parts[0], item) for item in data] if container is list else data
