"""Thread-local overrides of module attributes, of functions and of operators."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from porosx.process.forking import reentrant_lock, undoing
from porosx.utils.compat import (
    DisableTorchDispatch,
    OpOverload,
    OpOverloadPacket,
    TorchDispatchMode,
    allows_numbers,
    dispatch_mode_count,
    tree_leaves,
)

SIMPLE = frozenset(
    (
        *("view", "reshape", "transpose", "permute", "unsqueeze", "expand", "slice", "select", "__getitem__"),
        *("to", "float", "contiguous", "clone", "cat", "index_copy", "index_copy_", "sym_size", "flatten"),
        *("add", "add_", "sub", "mul", "mul_", "div", "neg", "pow", "rsqrt", "tanh", "sigmoid", "mean"),
        *("relu", "relu_", "gelu", "silu", "layer_norm", "softmax"),
    )
)
"""The usual views, pointwise ops and norms. They neither draw random numbers nor multiply matrices."""
PRODUCTS = frozenset(("linear", "addmm", "matmul"))
_PLAIN = {torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype, int, float, bool, slice}
_PLAIN |= {types.NoneType, types.EllipsisType}

_lock = reentrant_lock()
_proxies: dict[tuple[types.ModuleType, str], _ThreadProxy] = {}
_users: collections.Counter[tuple[types.ModuleType, str]] = collections.Counter()


class _ThreadProxy(threading.local):
    """Acts as `usual`, except in a thread that has set its own `target`. It is safe to keep for good."""

    def __init__(self, usual: Any) -> None:  # It runs once in each thread.
        self.usual = self.target = usual

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __getitem__(self, index: Any) -> Any:
        return self.target[index]

    def __len__(self) -> int:
        return self.target.__len__()

    def __bool__(self) -> bool:
        return bool(self.target)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.usual.__reduce_ex__(protocol)


@contextlib.contextmanager
def overridden(module: types.ModuleType, values: Mapping[str, Any]) -> Iterator[None]:
    """In this thread, the module's attributes act as `values`."""
    before: dict[str, tuple[_ThreadProxy, Any]] = {}

    def undo() -> None:
        with _lock:
            for name, (proxy, _) in before.items():
                _users[module, name] -= 1
                if not _users[module, name] and getattr(module, name) is proxy:
                    setattr(module, name, proxy.usual)

    try:
        with undoing(undo):
            with _lock:
                for name, value in values.items():
                    found, proxy = getattr(module, name), _proxies.get((module, name))
                    if proxy is None or not (found is proxy or found is proxy.usual):
                        proxy = _proxies[module, name] = _ThreadProxy(found)
                    _users[module, name] += 1
                    before[name], proxy.target = (proxy, proxy.target), value
                    setattr(module, name, proxy)
            yield
    finally:
        for proxy, target in before.values():
            proxy.target = target


def usual(value: Any) -> Any:
    """A module's attribute as it is where no thread has `overridden` it."""
    return value.usual if type(value) is _ThreadProxy else value


def _forward(*args: Any, _proxy: Any, **kwargs: Any) -> Any:
    return _proxy(*args, **kwargs)


@contextlib.contextmanager
def redirected(
    function: Any, here: Callable[..., Any] | None, elsewhere: Callable[..., Any] | None = None
) -> Iterator[None]:
    """A Python function acts as `here` in this thread and as `elsewhere` in others; None is as before.

    It stays the same object, since modules import it by name and Dynamo knows it by identity.
    The caller holds the compile lock.
    """
    code, defaults = function.__code__, function.__kwdefaults__
    usual = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__)
    usual.__kwdefaults__ = defaults
    proxy = _ThreadProxy(elsewhere or usual)
    proxy.target = here or usual

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, defaults

    with undoing(undo):
        function.__kwdefaults__ = {**(defaults or {}), "_proxy": proxy}
        function.__code__ = _forward.__code__
        yield


class OperatorOverride(TorchDispatchMode):
    """A dispatch mode that leaves alone the process-wide flags by which other modes turn Dynamo off."""

    supports_higher_order_operators = True
    ignored: frozenset[str] = frozenset()
    """Names of ops and functions for which it has nothing to do: none, or at least `SIMPLE`."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def active(cls) -> Self | None:
        return next((mode for mode in _modes() if isinstance(mode, cls)), None)

    def look_inside(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Run an op so that the mode also sees the ops that its kernel calls."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        python = torch._C.DispatchKey.Python
        keys = [torch._C._dispatch_keys(tensor) for tensor in tensors]
        if not keys or any(one.has(python) for one in keys) or is_faking():
            return op(*args, **kwargs)
        modes = _modes()
        if not all(isinstance(mode, OperatorOverride) for mode in modes):
            # The redispatch would hide the op from them, so they get it first.
            _set_modes([self, *modes])
            try:
                return op(*args, **kwargs)
            finally:
                _set_modes(modes)
        below = functools.reduce(lambda a, b: a | b, keys) & torch._C._dispatch_keyset_full_after(python)
        with self:
            return op.redispatch(below, *args, **kwargs)


@contextlib.contextmanager
def overrides_on_demand() -> Iterator[Callable[..., Any]]:
    """Sets aside this thread's modes, since a mode takes longer than most kernels.

    It gives a function that calls an op, under them unless they all ignore it.
    """
    modes, ignored = _modes(), _ignored()
    if not ignored:
        yield operator.call
        return

    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_ignored(op, ignored):
            return op(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            return op(*args, **kwargs)

    _set_modes([])
    try:
        yield call
    finally:
        _set_modes(modes)


def bypassing_overrides() -> contextlib.AbstractContextManager[Any]:
    """As `overrides_on_demand`, for a model's Python. `nn.MultiheadAttention` then leaves its fast path."""
    return _Bypass(ignored) if (ignored := _ignored()) else contextlib.nullcontext()


class _Bypass(TorchFunctionMode):
    def __init__(self, ignored: frozenset[str]) -> None:
        super().__init__()
        self._ignored, self._depth = ignored, dispatch_mode_count()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            getattr(func, "__name__", None) in self._ignored
            and not isinstance(func, OpOverloadPacket)  # It may be a custom op of that name.
            and dispatch_mode_count() == self._depth
            and _are_plain([*args, *kwargs.values()])
        ):
            with DisableTorchDispatch():
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _are_plain(args: Any) -> bool:
    """Whether no tensor among them is of a subclass, which may need the dispatch as a mode does."""
    for arg in args:
        kind = type(arg)
        if not _are_plain(arg) if kind in (tuple, list) else kind not in _PLAIN:
            return False
    return True


def _ignored() -> frozenset[str]:
    """What all of this thread's modes ignore."""
    each = [mode.ignored if isinstance(mode, OperatorOverride) else frozenset() for mode in _modes()]
    return functools.reduce(operator.and_, each) if each else frozenset()


@functools.cache
def _is_ignored(op: Any, names: frozenset[str]) -> bool:
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return False
    is_simple = op.is_view or torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in names
    return is_simple and torch.Tag.nondeterministic_seeded not in op.tags


def with_tensors(op: Any, args: Any) -> Any:
    """A mode gets the numbers of a TorchScript graph's constants unwrapped, which most ops then refuse."""
    if args and isinstance(args[0], int | float) and _wants_tensors(op):
        kinds = {bool: torch.bool, int: torch.int64, float: torch.float64}
        pairs = zip(args, op._schema.arguments, strict=False)
        return [
            torch.scalar_tensor(one, dtype=kinds[type(one)], device="cpu")
            if type(one) in kinds and isinstance(parameter.type, torch.TensorType)
            else one
            for one, parameter in pairs
        ]
    return args


@functools.cache
def _wants_tensors(op: Any) -> bool:
    return hasattr(op, "_schema") and not allows_numbers(op.overloadpacket.__name__)


def _modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(place) for place in range(torch._C._len_torch_dispatch_stack())]


def _set_modes(modes: list[Any]) -> None:
    for _ in _modes():
        torch._C._pop_torch_dispatch_stack(None)
    for mode in modes:
        torch._C._push_on_torch_dispatch_stack(mode)


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_composite(op: Any) -> bool:
    """Whether an op is made of others. ATen's reach a mode whole only in inference mode."""
    if op.namespace == "prim" or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return op.namespace != "aten" or op.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
