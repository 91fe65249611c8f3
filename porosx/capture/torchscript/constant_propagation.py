"""Constant propagation over fake tensors, so that reading a known value is no graph break."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from porosx import ir
from porosx.capture.torchscript import nodes
from porosx.ir.aliasing import storage
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.utils.compat import tree_flatten, tree_leaves

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "aten::add": lambda a, b, alpha=1: a + b * alpha,
    "aten::sub": lambda a, b, alpha=1: a - b * alpha,
    "aten::rsub": lambda a, b, alpha=1: b - a * alpha,
    "aten::mul": operator.mul,
    "aten::neg": operator.neg,
    "aten::floor_divide": operator.floordiv,
    "aten::remainder": operator.mod,
    "aten::maximum": torch.sym_max,
    "aten::minimum": torch.sym_min,
    "aten::detach": lambda a: a,
    "aten::clone": lambda a, memory_format=None: a,
}


class ConstantPropagation:
    """Keeps a thunk for each tensor made from constants alone, and the number in each tensor that is a size.

    A trace does its arithmetic on sizes with 0-d tensors, which must become symbolic numbers again.
    """

    def __init__(self, read: set[int]) -> None:
        """`read` gains the storage of each weight that a value is computed from."""
        self._read = read
        # By storage first, since a write through any view changes them all.
        self._thunks: dict[int, dict[int, tuple[torch.Tensor, Callable[[], torch.Tensor]]]] = {}
        self._numbers: dict[int, tuple[torch.Tensor, Any]] = {}
        self._weights: dict[int, tuple[torch.Tensor, Callable[[], torch.Tensor]]] = {}

    def add_constant(self, fake: torch.Tensor, real: torch.Tensor) -> None:
        def value() -> torch.Tensor:
            self._read.add(storage(real))
            return real.detach()

        self._weights[id(fake)] = fake, value

    def forget_derived(self) -> None:
        self._thunks.clear()

    def _add(self, fake: torch.Tensor, thunk: Callable[[], torch.Tensor]) -> None:
        self._thunks.setdefault(storage(fake), {})[id(fake)] = fake, thunk

    def add_number(self, fake: torch.Tensor, number: Any) -> None:
        self._numbers[storage(fake)] = fake, number

    def forget(self, written: Iterable[torch.Tensor]) -> None:
        for tensor in written:
            self._thunks.pop(storage(tensor), None)
            self._numbers.pop(storage(tensor), None)
            self._weights.pop(id(tensor), None)

    def derive(self, op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Note how to compute `result`, if all that went into it is known."""
        name = op._schema.name
        repeatable = torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in name
        if not name.startswith("aten::") or op._schema.is_mutable or not repeatable:
            return
        if (arguments := self.thunk((args, kwargs))) is None:
            return

        @functools.cache
        def outputs() -> list[Any]:
            real_args, real_kwargs = arguments()
            return tree_leaves(op(*real_args, **real_kwargs))

        for index, leaf in enumerate(tree_leaves(result)):
            if isinstance(leaf, torch.Tensor):
                self._add(leaf, lambda index=index: outputs()[index])  # type: ignore[misc]

    def thunk(self, value: Any) -> Callable[[], Any] | None:
        """A function that gives `value` with real tensors, or None if any part of it is unknown."""
        leaves, structure = tree_flatten(value)
        parts: list[Callable[..., Any]] = []
        for leaf in leaves:
            if isinstance(leaf, ir.SYMBOLIC):
                return None
            if not isinstance(leaf, torch.Tensor):
                parts.append(lambda leaf=leaf: leaf)
            elif entry := self._weights.get(id(leaf)) or self._thunks.get(storage(leaf), {}).get(id(leaf)):
                parts.append(entry[1])
            else:
                return None
        return lambda: structure.unflatten([part() for part in parts])

    def number(self, value: Any) -> Any:
        """The number that `value` is, or that it holds as a 0-d tensor on the CPU; else None."""
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, (int, float, *ir.SYMBOLIC)) else None
        if value.ndim or value.device.type != "cpu":
            return None
        if storage(value) in self._numbers:
            return self._numbers[storage(value)][1]
        thunk = self.thunk(value)
        with FakeEvaluator.suspended():
            return thunk().item() if thunk else None

    def arithmetic(self, op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of integer arithmetic on tensors that are sizes, or None if this is something else."""
        name = ir.out_of_place(op._schema.name)
        if name not in (*_ARITHMETIC, "aten::div", "aten::to") or not self._is_size(args):
            return None
        if name == "aten::to":
            same = op is torch.ops.aten.to.dtype and args[1] == nodes.dtype_code(torch.int64)
            return self.number(args[0]) if same else None
        operands = [self.number(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]
        if not all(
            isinstance(operand, int | torch.SymInt) for operand in [*operands, kwargs.get("alpha", 1)]
        ):
            return None
        if name != "aten::div":
            return _ARITHMETIC[name](*operands, **kwargs)
        a, b = operands
        mode = kwargs.get("rounding_mode")
        exact = mode == "floor" or (mode == "trunc" and statically_known_true((a >= 0) & (b > 0)))
        return a // b if exact else None

    def _is_size(self, args: Sequence[Any]) -> bool:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        sizes = [tensor for tensor in tensors if storage(tensor) in self._numbers]
        return bool(sizes) and all(t.ndim == 0 and t.dtype == torch.int64 for t in tensors)
