"""Memoised arithmetic on symbolic sizes. Each layer repeats the same few sums, at 30 µs apiece in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_PURE = ("add", "sub", "mul", "int_floordiv", "eq", "ne", "lt", "le", "gt", "ge", "sym_min", "sym_max")
"""Their results follow from their operands, whatever is known of the symbols."""


class MemoisingEnv(ShapeEnv):
    """The sizes that it makes, and those computed from them, work out each distinct operation once."""

    def __init__(self, **settings: Any) -> None:
        self.results: dict[Hashable, SymNode] = {}
        super().__init__(**settings)

    def _get_user_frame(self) -> None:
        """It is only for torch's logs, and finding it imports Inductor."""

    def create_symintnode(self, *args: Any, **kwargs: Any) -> Any:
        size = super().create_symintnode(*args, **kwargs)
        if isinstance(size, torch.SymInt):
            size.node.__class__ = _MemoisingNode
        return size


class _MemoisingNode(SymNode):
    shape_env: MemoisingEnv

    @property
    def expr(self) -> Any:
        return self.shape_env.replace(self._expr) if self.shape_env.replacements else self._expr

    def wrap_int(self, num: int) -> SymNode:
        return self._memoised(num, super().wrap_int, num)

    def _memoised(self, key: Hashable, operation: Callable[..., SymNode], *args: Any) -> SymNode:
        """Always a new node, since a tracer tells sizes apart by identity."""
        results = self.shape_env.results
        if (known := results.get(key)) is None:
            known = results[key] = operation(*args)
        node = object.__new__(_MemoisingNode)
        node.__dict__ = known.__dict__.copy()
        return node


def _memoising(name: str) -> Callable[[_MemoisingNode, Any], SymNode]:
    operation = getattr(SymNode, name)

    def method(self: _MemoisingNode, other: Any) -> SymNode:
        if not isinstance(other, SymNode) or get_proxy_mode():  # Then it is to be recorded.
            return operation(self, other)
        key = (name, self.expr, other.expr, self.pytype, other.pytype, self._hint, other._hint)
        return self._memoised(key, operation, self, other)

    return method


for _name in _PURE:
    setattr(_MemoisingNode, _name, _memoising(_name))
