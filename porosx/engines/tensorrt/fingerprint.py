"""A digest of Python functions, so that the engine cache notices when a user's converter changes."""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import numpy
import torch


def digest(thing: Any) -> str:
    """Covers a function's code and defaults, and the variables and functions that it refers to.

    Other objects count by their `repr`, which by default holds an address, and so misses the cache.
    """
    hasher = hashlib.sha256()
    for part in _parts(thing, set()):
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


def _parts(thing: Any, seen: set[int]) -> Iterator[str | bytes]:
    if isinstance(thing, torch.Tensor):
        yield f"{thing.dtype}{thing.shape}"
        yield thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(thing, numpy.ndarray):
        yield from (f"{thing.dtype}{thing.shape}", thing.tobytes())
    elif (children := _children(thing)) is None:
        yield repr(thing)
    elif id(thing) not in seen:
        yield f"{type(thing).__name__}{len(children)}"
        for child in children:
            yield from _parts(child, seen | {id(thing)})


def _children(thing: Any) -> list[Any] | None:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, types.FunctionType):
        if (thing.__module__ or "").split(".")[0] in ("porosx", "torch", "numpy"):
            return [thing.__module__, thing.__qualname__]
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        used = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used]
    return None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
