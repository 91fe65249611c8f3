"""In a trace a dynamic size is a `SymInt` and a tensor a fake. The model's code is told eager's types."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType, GenericAlias
from typing import Any

import torch

from porosx.capture.location import is_users, past_standard_library
from porosx.capture.objects import ORIGIN, is_local, reachable
from porosx.errors import CaptureError
from porosx.process import redirected
from porosx.utils.compat import FakeTensor

PLAIN: dict[Any, Any] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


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

    def decided(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def method(number: Any, other: Any) -> Any:
            result = compare(number, other)
            asks = _asks_is_true(sys._getframe(1).f_code) and threading.get_ident() == thread
            return bool(result) if asks and type(result) is torch.SymBool else result

        return method

    comparisons = {name: vars(torch.SymInt)[name] for name in _COMPARISONS}
    with redirected(torch.SymInt.__hash__, unhashable):
        try:
            for kind in PLAIN:
                kind.__getattribute__ = attribute
            for name, compare in comparisons.items():
                setattr(torch.SymInt, name, decided(compare))
            yield
        finally:
            for kind in PLAIN:
                del kind.__getattribute__
            for name, compare in comparisons.items():
                setattr(torch.SymInt, name, compare)
    if hashed:
        raise CaptureError("it hashes a dynamic size, and catches the error that this raises in a trace")


@contextlib.contextmanager
def inside_op() -> Iterator[None]:
    """No code of the model's runs meanwhile, and the hook on attributes would slow tracing by a tenth."""
    hook = vars(torch.SymInt).get("__getattribute__")
    try:
        for kind in PLAIN if hook else ():
            del kind.__getattribute__
        yield
    finally:
        for kind in PLAIN if hook else ():
            kind.__getattribute__ = hook


def _is_models(frame: FrameType) -> bool:
    return is_users(past_standard_library(frame).f_code.co_filename)


@functools.lru_cache(maxsize=4096)
def _asks_is_true(code: CodeType) -> bool:
    """Whether the user's own code has `is True` or `is False`, which no symbolic condition is."""
    steps = itertools.pairwise(dis.get_instructions(code)) if is_local(code.co_filename) else ()
    return any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in steps)


def _falls_back_on_uncached(frame: FrameType) -> bool:
    """Whether it names an `lru_cache` and the function inside that, as code does that expects the error."""
    names = frame.f_code.co_names
    named = list(map(frame.f_globals.get, names))
    inner = (one.__wrapped__ for one in named if isinstance(one, functools._lru_cache_wrapper))
    return any("__wrapped__" in names or any(one is function for one in named) for function in inner)


class _AsType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:
            return super().__call__(*args, **kwargs)
        kind = type(*args, **kwargs)
        if kind in PLAIN:
            PLAIN[kind](args[0])  # A later trace of a served model has no `_Type`, but then has no symbol.
        return {**PLAIN, FakeTensor: torch.Tensor, type: _Type}.get(kind, kind)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, type) if cls is _Type else super().__instancecheck__(value)


class _Type(type, metaclass=_AsType):
    """Acts as `type`. Given a symbolic number it holds the graph to its value, as `int` would."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[arg-type, var-annotated]


@contextlib.contextmanager
def answering_type(module: torch.nn.Module, spaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """For code with these globals. Nothing tells an object that `type` is called on it."""
    held = (one for _, one in reachable(module, shared=False)) if spaces else ()
    copies = [one.__globals__ for one in held if isinstance(one, FunctionType) and ORIGIN in one.__globals__]
    with contextlib.ExitStack() as stack:
        for space in (*spaces, *copies):
            if space.setdefault("type", _Type) is _Type:
                stack.callback(space.pop, "type", None)
        yield
