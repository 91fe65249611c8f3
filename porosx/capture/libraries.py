"""Guards on what a model reads in installed packages and in torch's layers, where a patch may replace it."""

from __future__ import annotations

import collections
import enum
import sys
import types
from collections.abc import Collection
from typing import Any

from porosx.capture.location import is_layers, is_users
from porosx.capture.objects import MISSING, cell_value, is_local, references, variables
from porosx.capture.reads import ReadSet
from porosx.process import usual

_SETTINGS = (bool, int, float, str)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)


class LibrarySearch:
    """Finds the functions that the examples called, and the numbers, flags and strings that those name.

    Each guard costs every call some time. So of what only a library calls, a function that returns None or a
    `bool` has none, and neither has a special method. Its other state is mostly caches.
    """

    def __init__(self, known: Collection[Any], reads: ReadSet, places: set[tuple[int, Any]]) -> None:
        """`known` are the model's parts and what the user's code names. `places` have guards already."""
        self.found: list[tuple[str, str, Any, Any, Any]] = []
        """A path, a test as `Outside` takes it, a holder, a key and a value."""
        self._reads, self._places = reads, places
        self._instances = collections.defaultdict[type, list[Any]](list)
        for one in known:
            self._instances[type(one)].append(one)
        roots = (one for one in known if issubclass(type(one), type | types.FunctionType))
        self._queue = collections.deque[tuple[str, Any]](("", one) for one in roots)
        seen = {}
        while self._queue:
            path, value = self._queue.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                self._visit(path, value)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            if self._reads.has_called(value):
                self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, dict):
            for key, item in list(dict.items(value)):
                if type(key) is str and (
                    self._is_called(item) if callable(item) else self._reads.spells_out(key)
                ):
                    self._place(f"{path}[{key!r}]", "{0}[{1}] is {2}", value, key, item)
        elif not isinstance(value, types.ModuleType | enum.Enum | list | tuple | set | frozenset):
            for label, inner, _ in references(value, shared=False):
                if label == ".__dict__":
                    self._queue += [(path, inner), (path, type(value))]

    def _function(self, function: types.FunctionType) -> None:
        file = function.__code__.co_filename
        self._queue += (("", one) for one in map(cell_value, function.__closure__ or ()) if callable(one))
        if not (is_users(file) or is_layers(file)):
            return
        for _, space, name in variables(function, libraries=True):
            module = sys.modules.get(space.get("__name__", ""))
            is_own = space is function.__globals__ and is_local(file)
            if module and vars(module) is space and name.isidentifier() and name[:2] != "__" and not is_own:
                # Python caches this form of lookup. A thread that compiles may have overridden the name.
                test = f"({{0}}.{name} is {{2}} or usual({{0}}.{name}) is {{2}})"
                value = usual(space.get(name, MISSING))
                if (id(space), name) not in self._places:
                    self._place(f"{module.__name__}.{name}", test, module, name, value, is_local(file))

    def _class(self, kind: type) -> None:
        instances, hidden = self._instances.get(kind), set[str]()
        for base in kind.__mro__:
            file = getattr(sys.modules.get(base.__module__), "__file__", None)
            is_library = file is not None and not is_local(file) and (is_users(file) or is_layers(file))
            for name, member in list(vars(base).items()) if is_library else ():
                function = _function_in(member)
                if callable(function) and not self._is_called(function):
                    continue
                if not name.isidentifier() or (name.startswith("__") and name != "__call__"):
                    self._queue += [("", function)] * callable(function)
                elif callable(function) or (self._reads.spells_out(name) and name not in hidden):
                    if not callable(function) and instances and all(name in _own(one) for one in instances):
                        continue
                    # Through the class of one of the model's parts, which may come to hide it.
                    owner = kind if instances and name not in hidden else base
                    if type(member) in (*_FUNCTIONS, *_SETTINGS):
                        self._place(f"{owner.__name__}.{name}", f"{{0}}.{name} is {{2}}", owner, name, member)
                    else:
                        self._place(f"{base.__name__}.{name}", "{0}.__dict__[{1}] is {2}", base, name, member)
            hidden.update(vars(base))

    def _is_called(self, function: Any) -> bool:
        if not isinstance(function, _FUNCTIONS) or not self._reads.has_called(function):
            return False
        inner = getattr(function, "__wrapped__", None)  # All that one decorator has wrapped share their code.
        return not isinstance(inner, types.FunctionType) or self._is_called(inner)

    def _place(self, path: str, test: str, holder: Any, key: str, value: Any, by_user: bool = False) -> None:
        function = _function_in(value)
        if isinstance(function, _FUNCTIONS):
            counts = self._is_called(function) and (by_user or self._reads.has_returned_value(function))
        else:
            counts = (type(value) in _SETTINGS or (by_user and callable(value))) and not self._reads.assigns(
                key
            )
        if counts and (id(holder), key) not in self._places:
            self._places.add((id(holder), key))
            is_setting = type(value) in _SETTINGS and value == value  # An equal one is no change.
            self.found.append(
                (path, test.replace(" is ", " == ") if is_setting else test, holder, key, value)
            )
        self._queue.append((path, function))


def _function_in(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member


def _own(instance: Any) -> Collection[str]:
    return getattr(instance, "__dict__", ())
