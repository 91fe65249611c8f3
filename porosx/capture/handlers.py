"""Whether the model's own code may catch an error, read from the exception tables of the frames above."""

from __future__ import annotations

import builtins
import contextlib
import dis
import functools
import inspect
import itertools
from types import CodeType, FrameType
from typing import Any

from porosx.capture.location import is_users


def may_catch(frame: FrameType | None, until: CodeType) -> bool:
    """Whether a `RuntimeError` from `frame` may be caught before it reaches a frame of `until`."""
    while frame is not None and (code := frame.f_code) is not until:
        if code.co_exceptiontable and is_users(code.co_filename):
            handlers = _handlers(code, frame.f_lasti)
            if "except" in handlers or ("with" in handlers and _names_a_suppressor(frame)):
                return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=4096)
def _handlers(code: CodeType, offset: int) -> frozenset[str]:
    """Which of `with` and `except` an error at `offset` meets. A clause for other errors does not count."""
    bytecode: Any = dis.Bytecode(code)
    steps, found, seen = list(bytecode), set(), set()
    while offset not in seen:
        seen.add(offset)
        entries = (one for one in bytecode.exception_entries if one.start <= offset < one.end)
        offset = next((one.target for one in entries), offset)
        match _from(steps, offset):
            case [first, second, *_] as handler if first.opname == "PUSH_EXC_INFO":
                if second.opname == "WITH_EXCEPT_START":
                    found.add("with")
                elif _catches(handler[1:]):
                    found.add("except")
    return frozenset(found)


def _from(steps: list[dis.Instruction], offset: int) -> list[dis.Instruction]:
    return [one for one in steps if one.offset >= offset and one.opname not in ("EXTENDED_ARG", "NOP")]


def _catches(clause: list[dis.Instruction]) -> bool:
    """Of this `except` clause and those after it. A `finally` block catches only by leaving."""
    if clause[0].opname == "POP_TOP":
        return True
    kinds = list(itertools.takewhile(lambda one: one.opname.startswith(("LOAD_", "BUILD_TUPLE")), clause))
    if clause[len(kinds)].opname not in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
        block = itertools.takewhile(lambda one: one.opname != "RERAISE", clause)
        return any(one.opname == "POP_EXCEPT" for one in block)
    for name in (one.argval for one in kinds if one.opname != "BUILD_TUPLE"):
        if not isinstance(kind := vars(builtins).get(name), type) or issubclass(RuntimeError, kind):
            return True
    jump = next(one for one in clause if one.opname.startswith("POP_JUMP"))
    return _catches(_from(clause, jump.argval))


def _names_a_suppressor(frame: FrameType) -> bool:
    code = frame.f_code
    named = [*map(frame.f_globals.get, code.co_names), *frame.f_locals.values()]
    return "suppress" in code.co_names or any(map(_may_suppress, named))


def _may_suppress(manager: Any) -> bool:
    """Of a context manager, its class, or a function that `contextmanager` has made."""
    if inspect.isfunction(manager):
        inner = getattr(manager, "__wrapped__", None)
        if not inspect.isgeneratorfunction(inner) or not is_users((code := inner.__code__).co_filename):
            return False
        yields = (one.offset for one in dis.get_instructions(code) if one.opname == "YIELD_VALUE")
        return any("except" in _handlers(code, offset) for offset in yields)
    kind = manager if issubclass(type(manager), type) else type(manager)
    leave = next((vars(base)["__exit__"] for base in kind.__mro__ if "__exit__" in vars(base)), None)
    if not inspect.isfunction(leave) or not is_users(leave.__code__.co_filename):
        return kind is contextlib.suppress
    for before, step in itertools.pairwise(dis.get_instructions(leave)):
        if step.opname == "RETURN_CONST" and step.argval:
            return True
        if step.opname == "RETURN_VALUE" and (before.opname != "LOAD_CONST" or before.argval):
            return True
    return False
