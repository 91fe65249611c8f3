"""A digest of Python functions, so that the engine cache notices when a user's converter changes."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch

from porosx.ir.aliasing import as_bytes

_LIBRARIES = ("porosx", "torch", "numpy", "tensorrt", "tensorrt_rtx")
"""Their versions are part of the cache's key already."""


def digest(thing: Any) -> str:
    """Covers a function's code and defaults, and the variables, functions and modules that it refers to.

    Other objects count by their `repr`, which by default holds an address, and so misses the cache.
    """
    hasher = hashlib.sha256()
    for part in _parts(thing, {}):
        hasher.update(part if isinstance(part, bytes) else part.encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


def _parts(thing: Any, seen: dict[int, Any]) -> Iterator[str | bytes]:
    if isinstance(thing, torch.Tensor):
        yield f"{thing.dtype}{thing.shape}"
        yield as_bytes(thing.detach().cpu()).numpy().tobytes()
    elif isinstance(thing, numpy.ndarray):
        yield from (f"{thing.dtype}{thing.shape}", thing.tobytes())
    elif (children := _children(thing)) is None:
        yield repr(thing)
    elif id(thing) not in seen:
        seen[id(thing)] = thing  # Held, so that its id is not given to another object.
        yield f"{type(thing).__name__}{len(children)}"
        for child in children:
            yield from _parts(child, seen)
    else:
        yield f"again {list(seen).index(id(thing))}"


def _children(thing: Any) -> list[Any] | None:
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, dict):
        return list(thing.items())
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    is_module = isinstance(thing, types.ModuleType)
    package = str(thing.__name__ if is_module else getattr(thing, "__module__", "builtins")).split(".")[0]
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return [package, thing.__qualname__] if isinstance(thing, types.FunctionType) else None
    if is_module:
        source = Path(getattr(thing, "__file__", None) or "")
        return [thing.__name__, source.read_bytes() if source.suffix == ".py" and source.is_file() else None]
    if isinstance(thing, types.FunctionType):
        variables = inspect.getclosurevars(thing).nonlocals
        used = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, variables, used]
    if isinstance(thing, type):
        return [
            thing.__bases__,
            {k: v for k, v in vars(thing).items() if inspect.isfunction(v) or k[0] != "_"},
        ]
    return [type(thing), vars(thing)] if hasattr(thing, "__dict__") else None


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
