"""Walks a model's object graph: submodules, attributes, closures, and the globals its code names."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dis
import functools
import os
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from porosx.capture.location import is_users
from porosx.capture.torchscript.objects import field_accessors

MISSING: Any = object()
ORIGIN = "__porosx_origin__"
"""In a copy of a function's globals: the real ones, and the names that stand for the copied model instead."""
_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, types.ModuleType)
_TABLES = (dict, collections.OrderedDict, set)  # Each module has a dozen, nearly all empty.
_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(torch.__file__) + os.sep, "<frozen")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")  # Of any environment: one may borrow from another.


class Reference(NamedTuple):
    """A place that holds a value: an attribute, an item, a closure's cell or a global."""

    label: str
    value: Any
    assign: Callable[[Any], None] | None = None
    """None where the place cannot be assigned by itself, as in a tuple."""


def reachable(root: Any, *, shared: bool, name: str = "self") -> Iterator[tuple[str, Any]]:
    """Each object under `root` once, nearest first, with a path to it such as `self.blocks.0.cache`.

    `shared` adds what a copy of the model has in common with the original: closures, globals and classes.
    """
    seen = {id(root): root}
    queue = collections.deque([(name, root)])
    while queue:
        path, holder = queue.popleft()
        yield path, holder
        if type(holder) in _TABLES and not holder:
            continue
        if type(holder) is dict:  # Most of a model's references, and so worth making no `Reference` for.
            for key, value in list(holder.items()):
                if not isinstance(value, _ATOMS) and value is not MISSING and id(value) not in seen:
                    seen[id(value)] = value
                    queue.append((join(path, f"[{key!r}]"), value))
            continue
        for label, value, _ in references(holder, shared=shared):
            if not isinstance(value, _ATOMS) and value is not MISSING and id(value) not in seen:
                seen[id(value)] = value
                queue.append((join(path, label), value))


def join(path: str, label: str) -> str:
    """A longer path, written as in the model's code."""
    for table in ("._modules", "._parameters", "._buffers"):
        if path.endswith(table) and label.startswith("['"):
            return f"{path.removesuffix(table)}.{label[2:-2]}"
    if path.endswith(".__dict__") and label.startswith("['"):
        return f"{path.removesuffix('.__dict__')}.{label[2:-2]}"
    return path + label


def references(holder: Any, *, shared: bool) -> Iterator[Reference]:
    """The places directly inside an object."""
    if isinstance(holder, torch.Tensor) or (type(holder) in _TABLES and not holder):
        return
    if isinstance(holder, torch.jit.ScriptModule):
        yield from _script_references(holder)
        return
    if isinstance(holder, dict):
        for key, value in list(dict.items(holder)):
            yield Reference(f"[{key!r}]", value, functools.partial(holder.__setitem__, key))
    elif isinstance(holder, list | collections.deque):
        for index, value in enumerate(holder):
            yield Reference(f"[{index}]", value, functools.partial(holder.__setitem__, index))
    elif isinstance(holder, tuple | set | frozenset):
        yield from (Reference(f"[{index}]", value) for index, value in enumerate(holder))
    elif isinstance(holder, types.MethodType):
        yield from (Reference(".__self__", holder.__self__), Reference("", holder.__func__))
    elif isinstance(holder, functools.partial):
        yield from map(Reference, ("", ".args", ".keywords"), (holder.func, holder.args, holder.keywords))
    elif isinstance(holder, types.FunctionType):
        if shared:
            yield from _function_references(holder)
    elif isinstance(holder, type) and shared:
        yield from _class_references(holder)
    if _has_attributes(holder):
        yield from _attribute_references(holder)
        if shared:
            yield Reference(".__class__", type(holder))


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> frozenset[str]:
    """The globals that a function, and the functions inside it, read or assign."""
    inner = (global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return frozenset(own).union(*inner)


def variables(
    function: types.FunctionType, *, libraries: bool = False
) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The globals that a function names, and the user's modules' too: a label, where each is, and its key.

    `libraries` adds those of all other modules.
    """
    space, attributes = function.__globals__, attribute_names(function.__code__)
    names = attributes if "globals" in attributes else global_names(function.__code__)
    found = [(name, space, name) for name in sorted(names & space.keys())]
    modules = [(name, sys.modules[name]) for name in sorted(attributes & sys.modules.keys())]  # For `import`.
    modules += [(label, space[name]) for label, space, name in found]
    modules += zip(function.__code__.co_freevars, map(cell_value, function.__closure__ or ()), strict=True)
    seen = set()
    for label, module in modules:
        if (
            isinstance(module, types.ModuleType)
            and module not in seen
            and (libraries or _is_local_module(module))
        ):
            seen.add(module)
            inner = [
                (f"{label}.{name}", vars(module), name) for name in sorted(attributes & vars(module).keys())
            ]
            modules += [(label, table[name]) for label, table, name in inner]
            found += inner
    return iter(found)


@functools.lru_cache(maxsize=4096)
def attribute_names(code: types.CodeType) -> frozenset[str]:
    inner = (attribute_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset([*code.co_names, *(one for one in code.co_consts if isinstance(one, str))]).union(*inner)


def _is_local_module(module: types.ModuleType) -> bool:
    package = str(vars(module).get("__name__")).partition(".")[0]
    if (parent := sys.modules.get(package)) is not None and not is_local(vars(parent).get("__file__")):
        return False
    return package not in sys.stdlib_module_names and is_local(vars(module).get("__file__"))


def is_local(file: str | None) -> bool:
    """Whether code is the user's own, and neither an installed library's nor porosx's."""
    return file is None or (_is_users(file) and is_users(file))


def codes_of(root: Any) -> Iterator[types.CodeType]:
    """The code of each function that `root` holds or names, and of the functions inside those."""
    pending = [one.__code__ for _, one in reachable(root, shared=True) if isinstance(one, types.FunctionType)]
    for code in pending:
        yield code
        pending += (constant for constant in code.co_consts if isinstance(constant, types.CodeType))


def _is_users(file: str | None) -> bool:
    return file is None or not (file.startswith(_LIBRARIES) or _INSTALLED.search(file))


def _has_attributes(holder: Any) -> bool:
    """Whether to look inside. Loggers, queues, graphs and the like are machinery, not the model's state."""
    if isinstance(holder, torch.nn.Module | types.SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(holder, type | threading.Thread):
        return False
    package = str(type(holder).__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "numpy", "_pytest")


def _attribute_references(holder: Any) -> Iterator[Reference]:
    if isinstance(attributes := getattr(holder, "__dict__", None), dict):
        yield Reference(".__dict__", attributes)
    for kind in type(holder).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(member, types.MemberDescriptorType) and hasattr(holder, name):
                yield Reference(f".{name}", getattr(holder, name), functools.partial(member.__set__, holder))


def _function_references(function: types.FunctionType) -> Iterator[Reference]:
    users = _is_users(function.__code__.co_filename)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if users or isinstance(cell_value(cell), types.FunctionType):  # A library's decorator hides one.
            yield Reference(f"<{name}>", cell_value(cell), functools.partial(setattr, cell, "cell_contents"))
    if users:
        for label, space, name in variables(function):
            yield Reference(f"<{label}>", space[name], functools.partial(space.__setitem__, name))
        yield from map(Reference, (".__defaults__", ".__dict__"), (function.__defaults__, function.__dict__))


def _class_references(kind: type) -> Iterator[Reference]:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if kind.__module__ in sys.stdlib_module_names or not _is_users(file):
        return
    yield from (Reference(f".__bases__[{index}]", base) for index, base in enumerate(kind.__bases__))
    for name, value in list(vars(kind).items()):
        if isinstance(value, staticmethod | classmethod):
            yield Reference(f".{name}", value.__func__)
        elif isinstance(value, property):
            yield Reference(f".{name}", value.fget)
        elif not name.startswith("__") or name == "__call__":
            yield Reference(f".{name}", value, functools.partial(setattr, kind, name))


def _script_references(module: torch.jit.ScriptModule) -> Iterator[Reference]:
    compiled = module._c
    children = dict(module._modules.items())
    yield from (Reference(f".{name}", child) for name, child in children.items())
    kind: Any = torch._C.ConcreteModuleType.from_jit_type(compiled._type())
    types = {name: held for name, (held, _) in kind.get_attributes().items() if name not in children}
    objects = [name for name, held in types.items() if held.kind() in ("ClassType", "InterfaceType")]
    for name in types:
        # An enumeration or an optional object cannot be read where the source of its class is missing.
        with contextlib.suppress(RuntimeError):
            if name not in objects:
                yield Reference(f".{name}", compiled.getattr(name), functools.partial(compiled.setattr, name))
    if objects:
        yield from (Reference(f".{path}", read(), write) for path, read, write in field_accessors(module))
