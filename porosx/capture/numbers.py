"""A dynamic size is a `SymInt` in a trace and an `int` in eager. The model's own code must not tell."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any

import torch

from porosx.capture.location import is_users, past_standard_library
from porosx.capture.objects import ORIGIN, reachable
from porosx.errors import CaptureError
from porosx.process import redirected

PLAIN: dict[Any, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextlib.contextmanager
def as_plain_numbers() -> Iterator[None]:
    """In this thread `isinstance(size, int)` holds for the model's code, and hashing one fails the trace."""
    thread, hashed = threading.get_ident(), []
    lookup = object.__getattribute__

    def attribute(number: Any, name: str) -> Any:
        # `isinstance` asks for `__class__` where the type is another.
        if name == "__class__" and _is_models(sys._getframe(1)) and threading.get_ident() == thread:
            return PLAIN.get(type(number), type(number))
        return lookup(number, name)

    def unhashable(number: Any) -> int:
        if number.node.is_nested_int():
            return hash(number.node.nested_int())
        if _is_models(frame := sys._getframe(3)) and not _falls_back_on_uncached(frame):
            hashed.append(True)
        raise TypeError("a dynamic size cannot be hashed")

    with redirected(torch.SymInt.__hash__, unhashable):
        try:
            for kind in PLAIN:
                kind.__getattribute__ = attribute
            yield
        finally:
            for kind in PLAIN:
                del kind.__getattribute__
    if hashed:
        raise CaptureError("it hashes a dynamic size, and catches the error that this raises in a trace")


def _is_models(frame: FrameType) -> bool:
    return is_users(past_standard_library(frame).f_code.co_filename)


def _falls_back_on_uncached(frame: FrameType) -> bool:
    """Whether it names an `lru_cache` and the function inside that, as code does that expects the error."""
    names = frame.f_code.co_names
    named = list(map(frame.f_globals.get, names))
    inner = (one.__wrapped__ for one in named if isinstance(one, functools._lru_cache_wrapper))
    return any("__wrapped__" in names or any(one is function for one in named) for function in inner)


class _Specialising(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and type(args[0]) in PLAIN:
            return type(PLAIN[type(args[0])](args[0]))
        return type(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type)


class _Type(metaclass=_Specialising):
    """Acts as `type`. Given a symbolic number it holds the graph to its value, as `int` would."""


@contextlib.contextmanager
def specialising_on_type(module: torch.nn.Module, spaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """For code with these globals. Nothing tells an object that `type` is called on it."""
    held = (one for _, one in reachable(module, shared=False)) if spaces else ()
    copies = [one.__globals__ for one in held if isinstance(one, FunctionType) and ORIGIN in one.__globals__]
    with contextlib.ExitStack() as stack:
        for space in (*spaces, *copies):
            if space.setdefault("type", _Type) is _Type:
                stack.callback(space.pop, "type", None)
        yield
