"""The converter registry: which function converts which op, and how the op's arguments are bound."""

from __future__ import annotations

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.fingerprint import digest
from porosx.engines.tensorrt.sizes import static_number
from porosx.engines.tensorrt.value import Value
from porosx.errors import PorosError
from porosx.utils.compat import OpOverload, OpOverloadPacket, tree_leaves

Op = OpOverload | OpOverloadPacket
Predicate = Callable[[fx.Node], str | None]
"""Why a node cannot be converted, or None if it can."""
Function = TypeVar("Function", bound=Callable[..., Any])

# These say where and how a result is stored, never what it holds. The engine checks the result's device.
_STORAGE = {
    "memory_format",
    "layout",
    "device",
    "pin_memory",
    "non_blocking",
    "cudnn_enable",
    "cudnn_enabled",
}


@dataclass(frozen=True)
class Converter:
    """A function `(net, *arguments)`, and the conditions under which it is exact."""

    function: Callable[..., Any]
    unless: tuple[Predicate, ...] = ()
    tf32: bool = False
    """Whether it multiplies matrices, which TensorRT may do in TF32."""

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        try:
            return typing.get_type_hints(self.function)
        except (NameError, TypeError):
            return {}

    def _receivers(self, names: Sequence[str]) -> dict[str, inspect.Parameter]:
        """The parameter that takes each argument: keyword-only ones by name, the others in order."""
        found = {p.name: p for p in self._parameters if p.kind == p.KEYWORD_ONLY and p.name in names}
        ordered = [p for p in self._parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        ordered += [p for p in self._parameters if p.kind == p.VAR_POSITIONAL] * len(names)
        return found | dict(zip([name for name in names if name not in found], ordered, strict=False))

    def declines(self, node: fx.Node) -> str | None:
        """Why this converter cannot take a node, or None if it can."""
        given = ir.arguments(node)
        receivers = self._receivers(list(given))
        for argument in node.target._schema.arguments:  # type: ignore[union-attr]
            name = argument.name
            if name in receivers:
                if _is_dynamic(given[name]) and not _admits_value(self._hints.get(receivers[name].name, Any)):
                    return f"its argument '{name}' depends on a dynamic size"
            elif name not in _STORAGE and not (
                argument.has_default_value() and given[name] == argument.default_value
            ):
                return f"its converter does not take the argument '{name}'"
        for predicate in self.unless:
            if reason := predicate(node):
                return reason if isinstance(reason, str) else "its converter declines these arguments"
        return None

    def __call__(self, net: Any, arguments: dict[str, Any]) -> Any:
        receivers = self._receivers(list(arguments))
        named = {name: arguments[name] for name, p in receivers.items() if p.kind == p.KEYWORD_ONLY}
        return self.function(net, *(arguments[name] for name in receivers if name not in named), **named)


def _is_dynamic(argument: Any) -> bool:
    numbers = (leaf for leaf in tree_leaves(argument) if isinstance(leaf, fx.Node) and ir.is_scalar(leaf))
    return any(static_number(node.meta["val"]) is None for node in numbers)


def _admits_value(hint: Any) -> bool:
    return hint in (Any, Value) or any(map(_admits_value, typing.get_args(hint)))


_built_in: dict[Op, Converter] = {}
_users: dict[Op, Converter] = {}


def converter(
    *ops: Op, unless: Predicate | Sequence[Predicate] = (), tf32: bool = False
) -> Callable[[Function], Function]:
    """Register one of porosx's own converters, for single overloads or for all of an op's."""

    def register(function: Function) -> Function:
        for op in ops:
            assert op not in _built_in, f"{op} has two converters"
            _built_in[op] = Converter(function, _predicates(unless), tf32)
        return function

    return register


def register_converter(
    *ops: Op | str, unless: Predicate | Sequence[Predicate] = (), tf32: bool = False
) -> Callable[[Function], Function]:
    """A decorator that makes `function(net, *arguments)` the TensorRT converter of some ops.

    It replaces any earlier converter, porosx's own included. `unless(node)` returns why a node must stay in
    PyTorch, or None. Set `tf32` if the converter multiplies matrices. See docs/converters.md.
    """
    if not ops:
        raise PorosError("register_converter needs an op, such as torch.ops.aten.relu")
    resolved, predicates = [_resolve(op) for op in ops], _predicates(unless)

    def register(function: Function) -> Function:
        if not callable(function):
            raise PorosError(f"a converter must be a function (net, *arguments), not {function!r}")
        for op in resolved:
            _check_signature(function, op)
        for op in resolved:
            _forget(op)
            _users[op] = Converter(function, predicates, tf32)
        return function

    return register


def unregister_converter(*ops: Op | str) -> None:
    """Undo `register_converter` for some ops."""
    for op in map(_resolve, ops):
        if not _forget(op):
            raise PorosError(f"no converter was registered for {op}")


def _forget(op: Op) -> list[Converter]:
    return [_users.pop(key) for key in list(_users) if op in (key, getattr(key, "overloadpacket", None))]


def _predicates(unless: Any) -> tuple[Predicate, ...]:
    predicates = tuple(unless) if isinstance(unless, list | tuple) else () if unless is None else (unless,)
    if not all(map(callable, predicates)):
        raise PorosError(f"unless must be a function from a node to a reason or None, not {unless!r}")
    return predicates


def _resolve(op: Any) -> Op:
    found = getattr(op, "_opoverload", op)  # What `torch.library.custom_op` returns.
    if isinstance(op, str):
        found = torch.ops
        for name in op.removeprefix("torch.ops.").replace("::", ".").split("."):
            found = getattr(found, name, None)
    if not isinstance(found, Op):
        raise PorosError(
            f"{op!r} is not an op; write @register_converter(torch.ops.aten.relu), one overload such as "
            'torch.ops.aten.add.Tensor, or a name such as "my_library::my_op"'
        )
    return found


def _check_signature(function: Callable[..., Any], op: Op) -> None:
    overloads = [op] if isinstance(op, ir.OpOverload) else [getattr(op, name) for name in op.overloads()]
    names = max(([argument.name for argument in one._schema.arguments] for one in overloads), key=len)
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
    required = [p for p in positional if p.default is p.empty and p.kind != p.VAR_POSITIONAL]
    if not positional or len(required) > len(names) + 1:
        raise PorosError(
            f"a converter for {op} takes (net, {', '.join(names)}), not {inspect.signature(function)}"
        )


def built_in() -> dict[Op, Converter]:
    """porosx's own converters, by the overload or the whole op that each was registered for."""
    importlib.import_module("porosx.engines.tensorrt.converters")
    return _built_in


def find(target: Any) -> Converter | None:
    """The converter for a node's target."""
    if not isinstance(target, ir.OpOverload):
        return None
    for table in (_users, built_in()):
        if found := table.get(target) or table.get(target.overloadpacket):
            return found
    return None


def is_users(target: Any) -> bool:
    """Whether the converter for a node's target is one that the user has registered."""
    return isinstance(target, ir.OpOverload) and (target in _users or target.overloadpacket in _users)


def fingerprint() -> str:
    """Changes whenever the users' converters do. Empty if there are none."""
    entries = sorted(_users.items(), key=lambda entry: str(entry[0]))
    return digest([(str(op), found.function) for op, found in entries]) if entries else ""
