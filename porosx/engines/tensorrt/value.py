"""`Value`: a tensor or a run-time number of the network, with PyTorch's operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

HALVES = (torch.float16, torch.bfloat16)


class Value:
    """A tensor of the network, or a number that is only known at run time, such as a dynamic size.

    Operators broadcast and promote types as PyTorch's do. `==` is identity, so that shapes can be compared:
    equal means surely equal. The element-wise comparisons are `eq` and `ne`.
    """

    def __init__(
        self,
        net: Any,
        source: Any,
        dtype: torch.dtype,
        sizes: Sequence[Size | None],
        is_number: bool = False,
    ) -> None:
        self.net = net
        """The `Network` that it belongs to."""
        self.dtype = dtype
        self.sizes = list(sizes)
        """What is known of the shape so far; None for a dynamic size that nobody has asked for."""
        self.is_number = is_number
        """Whether it stands for a Python number, which counts for less in type promotion."""
        self.constant: torch.Tensor | None = source if isinstance(source, torch.Tensor) else None
        """The real tensor, if it is known when building. It may be the model's own: never write to it."""
        self.symbols: Sequence[Any] = ()
        """The graph's name for each size. Values that share one share the size."""
        self.unpadded: tuple[Value, list[tuple[int, int]]] | None = None
        """For a tensor padded with zeros: the original, and the widths of its last dimensions."""
        self._tensor = None if self.constant is not None else source

    @property
    def tensor(self) -> Any:
        """TensorRT's `ITensor`. A constant enters the network only when this is asked for."""
        if self._tensor is None:
            assert self.constant is not None
            self._tensor = self.net.constant_tensor(self.constant)
        return self._tensor

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def shape(self) -> tuple[Size, ...]:
        """An `int` for each static size, and a `Value` for each dynamic one."""
        return tuple(self.size(axis) for axis in range(self.ndim))

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.sizes)

    @property
    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def size(self, dim: int) -> Size:
        size = self.sizes[dim]
        if size is None:
            size = self.sizes[dim] = self.net.measure(self, self.axis(dim))
        return size

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
        return dim % max(self.ndim, 1)

    def to(self, dtype: torch.dtype) -> Value:
        return self.net.cast(self, dtype)

    def widened(self) -> Value:
        """In float32 if it is in a half type, as PyTorch's kernels compute."""
        return self.to(torch.float32) if self.dtype in HALVES else self

    def floating(self) -> Value:
        """In float32 if it is an integer or a boolean."""
        return self if self.is_floating_point else self.to(torch.float32)

    def eq(self, other: Operand) -> Value:
        return self.net.elementwise("EQUAL", self, other)

    def ne(self, other: Operand) -> Value:
        return ~self.eq(other)

    def __add__(self, other: Operand) -> Value:
        return self.net.elementwise("SUM", self, other)

    def __radd__(self, other: Operand) -> Value:
        return self.net.elementwise("SUM", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.net.elementwise("SUB", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.net.elementwise("SUB", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.net.elementwise("PROD", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return self.net.elementwise("PROD", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.net.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.net.divide(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return self.net.divmod(self, other)[0]

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.net.divmod(other, self)[0]

    def __mod__(self, other: Operand) -> Value:
        return self.net.divmod(self, other)[1]

    def __rmod__(self, other: Operand) -> Value:
        return self.net.divmod(other, self)[1]

    def __pow__(self, other: Operand) -> Value:
        return self.net.power(self, other)

    def __rpow__(self, other: Operand) -> Value:
        return self.net.power(other, self)

    def __matmul__(self, other: Value) -> Value:
        return self.net.matmul(self, other)

    def __neg__(self) -> Value:
        return self.net.unary("NEG", self) if self.is_floating_point else 0 - self

    def __abs__(self) -> Value:
        return self.net.unary("ABS", self) if self.is_floating_point else self.net.maximum(self, -self)

    def __invert__(self) -> Value:
        return self.net.unary("NOT", self) if self.dtype == torch.bool else -1 - self

    def __and__(self, other: Operand) -> Value:
        return self.net.elementwise("AND", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.net.elementwise("OR", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.net.elementwise("XOR", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lt__(self, other: Operand) -> Value:
        return self.net.elementwise("LESS", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.net.elementwise("GREATER", self, other)

    # Not the negations of > and <, which would be true for NaN.
    def __le__(self, other: Operand) -> Value:
        return (self < other) | self.eq(other)

    def __ge__(self, other: Operand) -> Value:
        return (self > other) | self.eq(other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the engine runs; use net.where in place of `if`")

    def __repr__(self) -> str:
        sizes = ", ".join(str(size) if isinstance(size, int) else "?" for size in self.sizes)
        return f"Value({str(self.dtype).removeprefix('torch.')}[{sizes}])"


Size: TypeAlias = int | Value
"""A size or an index: static, or computed at run time."""

Operand: TypeAlias = bool | int | float | Value
"""What may stand where a schema says `Scalar`, and in the `Tensor` operands of arithmetic."""
