"""Guards on what a model's code reads outside the model: globals, closures, classes and torch's settings."""

from __future__ import annotations

import collections
import contextvars
import ctypes
import operator
import os
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from porosx.capture.libraries import LibrarySearch
from porosx.capture.objects import MISSING, ORIGIN, cell_value, is_local, reachable, references, variables
from porosx.capture.reads import ReadSet
from porosx.capture.state import is_dense, same
from porosx.ir.aliasing import storage
from porosx.process import usual
from porosx.utils.compat import GLOBAL_HOOKS, data_address

_CONTAINERS = (dict, list, set, collections.deque)
_VERSION = "{0}._version == {2}"
_FEW_ITEMS = 8
_ARRAY_BYTES = 1 << 16
_NAMES = {
    "is_": operator.is_,
    "values": dict.values,
    "environ": os.environ,
    "MISSING": MISSING,
    "usual": usual,
}
_SHARED = (type, types.FunctionType, contextvars.ContextVar, threading.local, threading.Event)
"""A copy of a model has these in common with the original."""


class _Read(NamedTuple):
    test: str
    """True for as long as the place `{0}`, or its item `{1}`, has the value `{2}`."""
    holder: Any
    key: Any
    value: Any
    counts: bool = True
    """Otherwise a change only says that there may be something new to find."""


class Outside:
    """Only the names that the examples made the code use count, and in a library only what they called.

    `roots` are the model and any function that is passed to it. Calls write to the tensors in `state`.
    """

    def __init__(
        self, roots: list[Any], reads: ReadSet, state: Collection[torch.Tensor], *, hooks: bool, dtype: bool
    ) -> None:
        self._search = lambda: _Search(roots, reads, set(map(storage, state)), hooks, dtype)
        first = self._search()
        self._baseline = first.found
        found = LibrarySearch(list(first.seen.values()), reads, first.places).found
        self._libraries = {one[0]: _Read(*one[1:]) for one in found}
        self.as_at_first = _compiled([*self._baseline.values(), *self._libraries.values()])
        self._last: tuple[dict[str, Any], Callable[[], bool]] = {}, self.as_at_first

    @property
    def may_cache(self) -> bool:
        """Whether it has a place that the model might fill, or of which the model may use only a part."""
        values = _values(self._baseline).values()
        return any(value is None or isinstance(value, (*_CONTAINERS, torch.Tensor)) for value in values)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Those that no call writes through an operator."""
        reads = self._baseline.items()
        return {path: read.holder for path, read in reads if read.test == _VERSION and is_dense(read.holder)}

    def changes(self) -> tuple[dict[str, Any], Callable[[], bool]]:
        """What differs from the start, with its value now; and a quick test of whether that stays so."""
        if self.as_at_first():
            return {}, self.as_at_first
        if not (last := self._last)[1]():
            now = self._search().found
            old, new = _values(self._baseline), _values(now)
            paths = (one for one in old | new if not _equal(old.get(one, MISSING), new.get(one, MISSING)))
            changes, tests = {path: new.get(path, MISSING) for path in paths}, list(now.values())
            for path, read in self._libraries.items():
                if not (holds := _compiled([read]))():
                    # It counts as a function, so that no trace finds it harmless: its new value has no guard.
                    changes[path], read = holds, _Read("not {0}()", holds, None, None)
                tests.append(read)
            last = self._last = changes, _compiled(tests)
        return last


def _values(reads: dict[str, _Read]) -> dict[str, Any]:
    return {path: read.value for path, read in reads.items() if read.counts}


def _equal(old: Any, new: Any) -> bool:
    """The contents of a container have guards of their own. A graph may keep reading an old tensor."""
    if isinstance(old, _CONTAINERS):
        return type(old) is type(new)
    return old is new if isinstance(old, torch.Tensor) else same(old, new)


def _compiled(reads: Iterable[_Read]) -> Callable[[], bool]:
    space, tests = dict[str, Any](_NAMES), []
    for index, read in enumerate(reads):
        names = [f"{kind}{index}" for kind in "hkv"]
        space.update(zip(names, read[1:4], strict=True))
        tests.append(read.test.format(*names))
    body = " and ".join(tests) or "True"
    exec(f"def holds():\n try: return {body}\n except Exception: return False", space)
    return space.pop("holds")


class _Search:
    def __init__(self, roots: list[Any], reads: ReadSet, state: set[int], hooks: bool, dtype: bool) -> None:
        self.found: dict[str, _Read] = {}
        self._reads, self._state = reads, state
        self._bytes_left = _ARRAY_BYTES
        self.places: set[tuple[int, Any]] = set()
        self._queue = collections.deque[tuple[str, Any]]()
        owned = list(reachable(roots[0], shared=False))
        self._queue += ((path, one if isinstance(one, _SHARED) else type(one)) for path, one in owned)
        self._queue += (("an argument", one) for one in roots[1:])
        self.seen = seen = {id(one): one for _, one in owned if not isinstance(one, _SHARED)}
        if dtype:
            read = _Read("{0}() is {2}", torch.get_default_dtype, None, torch.get_default_dtype())
            self.found["the default dtype"] = read
        for table in GLOBAL_HOOKS if hooks else ():
            test = "tuple({0}) == {2}" if table else "not {0}"
            self._add("the list of global module hooks", _Read(test, table, None, tuple(table)))
            self._queue += (("a global module hook", hook) for hook in table.values())
        while self._queue:
            path, value = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(path, value)

    def _add(self, path: str, read: _Read) -> None:
        while path in self.found:
            path += " "
        self.found[path] = read

    def _place(self, path: str, test: str, holder: Any, key: Any, value: Any) -> None:
        if (id(holder), key) not in self.places and not isinstance(value, types.ModuleType):
            self.places.add((id(holder), key))
            self._add(path, _Read(test + " is {2}", holder, key, value))
            self._queue.append((path, value))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            if not value.is_inference() and storage(value) not in self._state:
                self._add(f"the data of {path}", _Read(_VERSION, value, None, value._version))
            if is_dense(value):
                self._add(
                    f"the memory of {path}",
                    _Read("{1}({0}) == {2}", value, data_address, data_address(value)),
                )
                if value.is_cpu and storage(value) not in self._state:
                    self._bytes(path, value)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _ARRAY_BYTES:
                self._add(f"the data of {path}", _Read("{0}.tobytes() == {2}", value, None, value.tobytes()))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, _CONTAINERS):
            self._items(path, value)
        elif isinstance(value, contextvars.ContextVar):
            self._place(path, "{0}.get(MISSING)", value, None, value.get(MISSING))
        elif isinstance(value, threading.Event):
            self._place(f"{path}.is_set()", "{0}.is_set()", value, None, value.is_set())
        elif isinstance(value, threading.local):
            self._add(
                f"size {len(self.found)}",
                _Read("len(vars({0})) == {2}", value, None, len(vars(value)), False),
            )
            for name in filter(self._reads.__contains__, list(vars(value))):
                self._place(f"{path}.{name}", "getattr({0}, {1})", value, name, vars(value)[name])
            self._queue.append((path, type(value)))
        elif isinstance(value, staticmethod | classmethod | property):
            self._queue.append((path, value.fget if isinstance(value, property) else value.__func__))
        elif not isinstance(value, torch.jit.ScriptModule) and not hasattr(type(value), "_uncompiled"):
            for label, inner, assign in references(value, shared=True):
                if label == ".__dict__":
                    self._attributes(path, inner, isinstance(value, torch.nn.Module))
                elif assign is None:
                    self._queue.append((path + label, inner))
                elif label[1:] in self._reads:
                    self._place(path + label, "getattr({0}, {1})", value, label[1:], inner)

    def _bytes(self, path: str, tensor: torch.Tensor) -> None:
        """A write through `.data` or NumPy counts no version. The address is checked before it is read."""
        memory = tensor.untyped_storage()
        start, size = tensor.storage_offset() * tensor.itemsize, tensor.nbytes
        start, size = (start, size) if tensor.is_contiguous() else (0, memory.nbytes())
        if tensor.numel() and size <= self._bytes_left:
            self._bytes_left -= size
            first = data_address(tensor.detach().as_strided((1,), (1,), 0))
            view = (ctypes.c_char * size).from_address(first + start)
            self._add(f"the data of {path}", _Read("{0}.raw == {2}", view, memory, view.raw))

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_local(code.co_filename):  # A library's decorator may hide one of the user's.
            self._queue += (
                ("", one) for one in map(cell_value, cells.values()) if type(one) is type(function)
            )
        elif self._reads.has_run(code):
            for name, cell in cells.items():
                if (value := cell_value(cell)) is not MISSING:
                    self._place(f"the variable {name}", "{0}.cell_contents", cell, None, value)
            for label, space, name in variables(function):
                origin, rebound = space.get(ORIGIN, (space, ()))
                if name in origin and name not in rebound:
                    space[name] = origin[name]  # A function that names the model has a copy of its globals.
                    self._place(f"the global {label}", "{0}[{1}]", origin, name, origin[name])
            if "globals" in code.co_names:
                self._watch_for_more(function.__globals__)
            defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
            self._queue.append((f"{function.__name__}.__defaults__", defaults))
            if vars(function):
                self._attributes(function.__name__, vars(function), False)
            for name in code.co_consts if {"environ", "getenv"} & set(code.co_names) else ():
                if isinstance(name, str) and name.isidentifier():
                    read = _Read("environ.get({1}, '\\0') == {2}", None, name, os.environ.get(name, "\0"))
                    self._add(f"the environment variable {name}", read)

    def _class(self, kind: type) -> None:
        members: dict[str, tuple[type, Any]] = {}
        for base in reversed(kind.__mro__):
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            if base.__module__ not in sys.stdlib_module_names and is_local(file):
                self._watch_for_more(vars(base))
                members |= {name: (base, member) for name, member in vars(base).items()}
                self._queue += (("", one) for one in vars(base).values() if self._has_run(one))
        for name, (base, member) in members.items():
            if self._has_run(member) or (name in self._reads and not name.startswith("__")):
                if (
                    name.isidentifier() and getattr(kind, name, MISSING) is member
                ):  # So a subclass may hide it.
                    self._place(f"{kind.__name__}.{name}", "{0}." + name, kind, name, member)
                else:
                    self._place(f"{kind.__name__}.{name}", "vars({0})[{1}]", base, name, member)

    def _has_run(self, member: Any) -> bool:
        return isinstance(member, types.FunctionType) and self._reads.has_run(member.__code__)

    def _attributes(self, path: str, table: dict[str, Any], is_module: bool) -> None:
        self._watch_for_more(table)
        for name, value in list(table.items()):
            if name in self._reads or (is_module and name in ("_modules", "_parameters", "_buffers")):
                self._place(f"{path}.{name}", "{0}[{1}]", table, name, value)

    def _watch_for_more(self, table: Mapping[str, Any]) -> None:
        if self._reads.asks_for_absent_names or isinstance(table, dict):
            self._add(f"size {len(self.found)}", _Read("len({0}) == {2}", table, None, len(table), False))

    def _items(self, path: str, holder: Any) -> None:
        items = dict(dict.items(holder) if isinstance(holder, dict) else enumerate(holder))
        if isinstance(holder, dict):
            self._add(f"the keys of {path}", _Read("tuple({0}) == {2}", holder, None, tuple(items)))
        else:
            self._add(f"the length of {path}", _Read("len({0}) == {2}", holder, None, len(items)))
        if len(items) <= _FEW_ITEMS and type(holder) in (dict, collections.OrderedDict, list):
            for key, value in items.items():
                self._place(f"{path}[{key!r}]", "{0}[{1}]", holder, key, value)
        else:
            test = (
                "all(map(is_, values({0}), {2}))" if isinstance(holder, dict) else "all(map(is_, {0}, {2}))"
            )
            self._add(f"an item of {path}", _Read(test, holder, None, tuple(items.values())))
            plain = (int, float, str)
            self._queue += (
                (f"{path}[{key!r}]", one) for key, one in items.items() if not isinstance(one, plain)
            )
