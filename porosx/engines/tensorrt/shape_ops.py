"""The shape ops of `Network`: reshape, permute, slice, pad, broadcast, concat and gather."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from porosx.engines.tensorrt.layers import MAX_DIMS, NetworkBase
from porosx.engines.tensorrt.value import Operand, Size, Value

_UNPACKING = (torch.ops.aten.select.int, torch.ops.aten.unbind.int)


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes, with one layer for each dynamic one at most."""
    result: Size = 1
    for size in sorted(sizes, key=lambda size: isinstance(size, Value)):
        result = size if result == 1 else 0 if result == 0 else result * size
    return result


def is_static(sizes: Iterable[Any]) -> bool:
    return not any(isinstance(size, Value) for size in sizes)


class ShapeOps(NetworkBase):
    """Every `dim` may be negative. What changes nothing adds no layer, and constants stay constants."""

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Sizes as the 1-d tensor that layers take for a shape."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(torch.tensor(sizes, dtype=torch.int64, device="cpu"))
        parts = [self.reshape(self.cast(size, torch.int64), [1]) for size in sizes]
        return self.concat(parts, 0)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """One size may be -1."""
        if list(shape) == x.sizes:
            return x
        if x.constant is not None and is_static(shape):
            return self.constant(x.constant.reshape(shape))  # type: ignore[arg-type]
        dims = [size if isinstance(size, int) else -1 for size in shape]
        if is_static(shape) or (dims.count(-1) == 1 and 0 not in dims):
            result = self.add("shuffle", x, zero_is_placeholder=False, reshape_dims=dims)
        else:
            result = self.add("shuffle", x, inputs={1: self.vector(shape)}, zero_is_placeholder=False)
        # A size computed at run time may turn out as -1, so only the static ones are sure.
        result.sizes = [size if size >= 0 else found for size, found in zip(dims, result.sizes, strict=True)]
        return result

    def flatten(self, x: Value, start: int = 0, end: int = -1) -> Value:
        start, end = x.axis(start), x.axis(end) + 1
        return self.reshape(x, [*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]])

    def unsqueeze(self, x: Value, *dims: int) -> Value:
        """`dims` are positions in the result."""
        shape = list(x.shape) if dims else x.sizes
        for axis in sorted(dim % (x.ndim + len(dims)) for dim in dims):
            shape.insert(axis, 1)
        return self._with_shape(x, shape) if dims else x

    def squeeze(self, x: Value, *dims: int) -> Value:
        """Without `dims`, whose sizes must be 1."""
        axes = {x.axis(dim) for dim in dims}
        return self._with_shape(x, [x.size(a) for a in range(x.ndim) if a not in axes]) if dims else x

    def _with_shape(self, x: Value, shape: Sequence[Any]) -> Value:
        result = self.reshape(x, shape)
        result.sizes = list(shape)
        return result

    def with_rank(self, x: Value, ndim: int) -> Value:
        """With leading sizes of 1, up to `ndim` dimensions."""
        return self.unsqueeze(x, *range(ndim - x.ndim))

    def align(self, *values: Value) -> list[Value]:
        """With equal ranks, which is all that TensorRT needs to broadcast them."""
        ndim = max(x.ndim for x in values)
        return [self.with_rank(x, ndim) for x in values]

    def permute(self, x: Value, dims: Sequence[int]) -> Value:
        axes = [x.axis(dim) for dim in dims]
        if axes == sorted(axes):
            return x
        if x.constant is not None:
            return self.constant(x.constant.permute(axes))
        result = self.add("shuffle", x, first_transpose=axes)
        result.sizes = [x.sizes[axis] for axis in axes]
        result.symbols = [x.symbols[axis] for axis in axes] if x.symbols else ()
        return result

    def transpose(self, x: Value, first: int, second: int) -> Value:
        swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
        return self.permute(x, [swap.get(axis, axis) for axis in range(x.ndim)])

    def movedim(self, x: Value, source: int, destination: int) -> Value:
        axes = [axis for axis in range(x.ndim) if axis != x.axis(source)]
        axes.insert(x.axis(destination), x.axis(source))
        return self.permute(x, axes)

    def slice(
        self,
        x: Value,
        start: Sequence[Size],
        shape: Sequence[Size],
        step: Sequence[Size] | None = None,
        mode: str = "STRICT_BOUNDS",
        fill: Operand | None = None,
    ) -> Value:
        """`result[i] = x[start + i * step]` on each axis. Outside `x`, `mode` is a `SampleMode`'s name."""
        is_front = all(n == 0 for n in start) and any(
            new == 1 != old for new, old in zip(shape, x.sizes, strict=True)
        )
        if is_front and self.can_shield(x) and not self._only_unpacks():
            front = self._slice(
                self.unsqueeze(x, 0), [0, *start], [1, *shape], step and [1, *step], mode, fill
            )
            return self.squeeze(front, 0)
        return self._slice(x, start, shape, step, mode, fill)

    def can_shield(self, x: Value) -> bool:
        """Whether to take the first element along an axis from a copy of `x` with one more dimension.

        In a fused reduction over static shapes, TensorRT-RTX 1.4 reads `x[:, :1]` as `x` where the two meet:
        `(x * x[:, :1]).sum(1)` sums squares. With a reshape between them it keeps them apart.
        """
        return x.is_static and x.ndim < MAX_DIMS

    def _only_unpacks(self) -> bool:
        """Whether the node's input is never used whole, as packed queries, keys and values are not."""
        if self.node.target not in _UNPACKING:
            return False
        return all(user.target in _UNPACKING for user in self.node.all_input_nodes[0].users)

    def _slice(
        self,
        x: Value,
        start: Sequence[Size],
        shape: Sequence[Size],
        step: Sequence[Size] | None,
        mode: str,
        fill: Operand | None,
    ) -> Value:
        parts = [start, shape, step or [1] * x.ndim]
        inputs = {index: self.vector(part) for index, part in enumerate(parts, 1) if not is_static(part)}
        if fill is not None:
            inputs[4] = self.cast(fill, x.dtype)
        dims = [part if is_static(part) else [0] * x.ndim for part in parts]
        result = self.add("slice", x, *dims, inputs=inputs, mode=getattr(self.trt.SampleMode, mode))
        result.sizes = [n if found is None else found for n, found in zip(shape, result.sizes, strict=True)]
        return result

    def narrow(self, x: Value, dim: int, start: Size, length: Size, step: Size = 1) -> Value:
        """`length` elements along `dim`, all of which must be inside `x`."""
        axis = x.axis(dim)
        if (start, length, step) == (0, x.sizes[axis], 1):
            return x
        if x.constant is not None and isinstance(start, int) and isinstance(length, int) and step == 1:
            return self.constant(x.constant.narrow(axis, start, length))
        starts: list[Size] = [0] * x.ndim
        steps: list[Size] = [1] * x.ndim
        shape = list(x.shape)
        starts[axis], shape[axis], steps[axis] = start, length, step
        return self.slice(x, starts, shape, steps)

    def select(self, x: Value, dim: int, index: Size) -> Value:
        """One position along `dim`, which is dropped. A static `index` may count from the end."""
        start = x.size(dim) + index if isinstance(index, int) and index < 0 else index
        return self.squeeze(self.narrow(x, dim, start, 1), dim)

    def pad(
        self, x: Value, widths: Sequence[tuple[Size, Size]], mode: str = "FILL", fill: Operand = 0
    ) -> Value:
        """`widths` are (before, after) for each of the last dimensions; negative ones crop."""
        widths = [(0, 0)] * (x.ndim - len(widths)) + list(widths)
        if all(pair == (0, 0) for pair in widths):
            return x
        flat: list[Any] = [width for pair in reversed(widths) for width in pair]
        if x.constant is not None and mode == "FILL" and is_static([*flat, fill]):
            return self.constant(torch.constant_pad_nd(x.constant, flat, fill))  # type: ignore[arg-type]
        shape = [size + (before + after) for size, (before, after) in zip(x.shape, widths, strict=True)]
        start = [-before for before, _ in widths]
        return self.slice(x, start, shape, mode=mode, fill=fill if mode == "FILL" else None)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """Broadcast to `shape`, where -1 keeps a size."""
        x = self.with_rank(x, len(shape))
        target = [old if new == -1 else new for old, new in zip(x.shape, shape, strict=True)]
        if target == list(x.shape):
            return x
        steps: list[Size] = []
        for old, new in zip(x.shape, target, strict=True):
            if isinstance(old, int) or old == new:
                steps.append(int(old != 1 or new == 1))
            else:
                steps.append((old > 1).to(torch.int64))
        return self.slice(x, [0] * x.ndim, target, steps)

    def broadcast_shape(self, *values: Value) -> list[Size]:
        shape: list[Size] = []
        for sizes in zip(*(x.shape for x in self.align(*values)), strict=True):
            distinct = list(dict.fromkeys(size for size in sizes if size != 1)) or [1]
            static = [size for size in distinct if isinstance(size, int)]
            shape.append(static[0] if static else functools.reduce(self._broadcast_size, distinct))
        return shape

    def _broadcast_size(self, a: Size, b: Size) -> Size:
        # The larger one, except that 0 wins over 1.
        net: Any = self  # The subclass has the arithmetic.
        return net.maximum(a, b) * net.minimum(net.minimum(a, b), 1)

    def broadcast(self, *values: Value) -> list[Value]:
        """Expanded to their common shape."""
        shape = self.broadcast_shape(*values)
        return [self.expand(x, shape) for x in values]

    def concat(self, values: Sequence[Value], dim: int) -> Value:
        """Joined along `dim`, in their common type."""
        values = self.promote(*values)
        return values[0] if len(values) == 1 else self.add("concatenation", values, axis=values[0].axis(dim))

    def stack(self, values: Sequence[Value], dim: int) -> Value:
        """Joined along a new dimension."""
        constants = [x.constant for x in values if x.constant is not None]
        if len(constants) == len(values):
            return self.constant(torch.stack([tensor.cpu() for tensor in constants], dim))
        return self.concat([self.unsqueeze(x, dim) for x in values], dim)

    def gather(self, x: Value, dim: int, indices: Value) -> Value:
        """As `numpy.take`: `dim` is replaced by the dimensions of `indices`, which must not be negative."""
        if x.constant is not None and indices.constant is not None and x.ndim == 1:
            return self.constant(x.constant.cpu()[indices.constant.cpu().long()])
        return self.add("gather", x, indices, x.axis(dim))

    def full(self, shape: Sequence[Size], fill: Operand, dtype: torch.dtype) -> Value:
        return self.expand(self.cast(fill, dtype), shape)

    def arange(self, length: Size) -> Value:
        """0, 1, ... `length - 1`, as int64."""
        if isinstance(length, int):
            return self.constant(torch.arange(length, device="cpu"))
        inputs = {
            0: self.vector([length]),
            1: self.constant(0, torch.int32),
            2: self.constant([1], torch.int32),
        }
        linspace = self.trt.FillOperation.LINSPACE
        result = self.add("fill", [0], linspace, self.trt_type(torch.int32), inputs=inputs)
        result.sizes = [length]
        return result.to(torch.int64)
