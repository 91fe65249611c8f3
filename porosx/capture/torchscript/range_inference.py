"""Range inference: fake tensors computed beside the real ones tell which sizes can vary, and how far."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from porosx import ir
from porosx.calls.signature import Call, Range, Signature
from porosx.capture.state import is_dense
from porosx.capture.torchscript.nodes import Value
from porosx.capture.torchscript.objects import LocalObject
from porosx.capture.torchscript.primitives import plain
from porosx.capture.tracing import sizes_of
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.ir.symbols import SymbolicSizes, evaluate

_GROWTH_ROOM = 256
"""A size that grows in a loop or comes from data, with no bound in sight, may reach at least this."""
_TYPICAL = 4

Extremes = Mapping[Value, Sequence[tuple[int, int]]]
"""The least and the greatest that each of a value's `sizes_in` has been."""


class InferredSize(NamedTuple):
    """What is known of one size of a tensor."""

    identity: Any
    """Equal for sizes that are always equal."""
    span: Range
    """Its `opt` is a size to generate an example with, where the data gave an empty tensor."""
    from_data: bool


def copied(value: Any, function: Callable[[Any], Any], memo: dict[int, Any] | None = None) -> Any:
    """A copy of the containers and objects in `value`, with `function` applied to everything else."""
    memo = {} if memo is None else memo
    if not isinstance(value, list | tuple | dict | LocalObject | torch.Tensor):
        return function(value)
    if id(value) not in memo:
        if isinstance(value, torch.Tensor):
            memo[id(value)] = function(value)
        else:
            memo[id(value)] = _like(value, [copied(part, function, memo) for part in _parts(value)])
    return memo[id(value)]


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple | dict | LocalObject):
        return [value]
    return [leaf for part in _parts(value) for leaf in leaves(part)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def sizes_in(value: Any) -> list[Any]:
    """The integers in `value` and the sizes of its tensors."""
    found = (leaf.shape if _is_dense_tensor(leaf) else [leaf] for leaf in leaves(value))
    return [size for sizes in found for size in sizes if type(size) in (int, torch.SymInt)]


def _is_dense_tensor(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and is_dense(leaf)


def _parts(value: Any) -> list[Any]:
    value = value.fields if isinstance(value, LocalObject) else value
    return list(value.values() if isinstance(value, dict) else value)


def _like(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, LocalObject):
        return LocalObject(_like(value.fields, parts))
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    if isinstance(value, list):
        return parts
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def _identity(size: Any) -> Any:
    size = plain(size)
    return size.node.expr if isinstance(size, ir.SYMBOLIC) else size


def _hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _alike(a: Any, b: Any) -> bool:
    both = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
    return both and (a.ndim, a.dtype, a.device) == (b.ndim, b.dtype, b.device)


class _HintedShapeEnv(ShapeEnv):
    """Answers each question about a size from its present value, without the algebra that a guard takes."""

    def evaluate_sym_node(self, sym_node: Any, *args: Any, **kwargs: Any) -> Any:
        if sym_node.hint is None:
            return super().evaluate_sym_node(sym_node, *args, **kwargs)
        return sympy.sympify(sym_node.hint)


class _CachingFakeEvaluator(FakeEvaluator):
    """Ops on symbolic sizes are slow, and a model is analysed more than once, so their results are kept."""

    def __init__(self) -> None:
        super().__init__(SymbolicSizes(_HintedShapeEnv))
        self._results: dict[Any, Any] = {}

    def _run(self, op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        is_static = all(map(ir.is_static, tensors_in((args, kwargs))))
        if is_static or op._schema.is_mutable:
            return super()._run(op, args, kwargs)
        key = op, _key((args, tuple(kwargs.items())))
        if key not in self._results:
            self._results[key] = super()._run(op, args, kwargs)
        return copied(self._results[key], lambda leaf: leaf)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *map(_identity, value.shape)
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), _identity(value))


class RangeInference:
    """Makes the fakes for one example call, where ops on fakes cannot give them."""

    def __init__(self, signature: Signature, call: Call, extremes: Callable[[], Extremes]) -> None:
        """`extremes` runs the model over its range, which few models need."""
        self._extremes = extremes
        self.fakes = _CachingFakeEvaluator()
        self.call = call
        self._inputs = self.fakes.inputs(signature, sizes_of(signature, call))
        self._from_data: dict[sympy.Symbol, int] = {}
        self._joined: dict[tuple[Any, ...], Any] = {}
        self._symbols: dict[tuple[int, ...], torch.SymInt] = {}
        self._made = 0

    def start(self) -> Call:
        """The call with fake tensors. A run that goes as the last one did gets the same symbols."""
        self._made = 0
        self._joined.clear()
        return Call.unflatten(self._inputs, self.call.flatten()[1])

    def describe(self, size: Any) -> InferredSize:
        size = plain(size)
        span, identity = self.fakes.sizes.span(size), _identity(size)
        if isinstance(size, int) or identity.free_symbols.isdisjoint(self._from_data):
            return InferredSize(identity, span, False)
        typical = int(evaluate(identity, self.fakes.sizes.hints | self._from_data))
        return InferredSize(identity, span._replace(opt=typical), True)

    def is_data_sized(self, fake: torch.Tensor) -> bool:
        sizes: Iterable[Any] = (size for size in fake.shape if isinstance(size, torch.SymInt))
        return any(not size.node.expr.free_symbols.isdisjoint(self._from_data) for size in sizes)

    def unbounded(self, size: int) -> Any:
        """A symbol for a size that is `size` now, and may be anything."""
        return self._symbol(0, size, max(4 * size, _GROWTH_ROOM), from_data=True)

    def widened(self, value: Any) -> Any:
        """`value` with a symbol for each integer, since any of them may end up as a size."""
        if sum(type(leaf) is int for leaf in leaves(value)) > 16:
            return value
        return copied(value, lambda leaf: self.unbounded(leaf) if type(leaf) is int and leaf >= 0 else leaf)

    def rescaled(self, value: Value, fake: Any, inputs: Any) -> Any:
        """`fake` with a new symbol for each size that was computed from a float that varies.

        The size's formula has the example's float in it, and so is wrong for an image of another aspect
        ratio. The symbol covers what the corners of the range give, and one more for rounding.
        """
        given = set(map(_identity, sizes_in(inputs)))
        sizes = sizes_in(fake)
        if all(_identity(size) in given for size in sizes):
            return fake
        extremes = self._extremes().get(value, ())
        if len(extremes) != len(sizes):
            return fake
        ends = iter(extremes)

        def size(old: Any) -> Any:
            (low, high), known = next(ends), self.describe(old)
            if low == high or known.from_data or (known.identity in given and not isinstance(old, int)):
                return old
            low, high = min(max(low - 1, 1), low, known.span.min), max(high + 1, known.span.max)
            return self._symbol(low, _hint(old), high, from_data=False)

        def leaf(old: Any) -> Any:
            if _is_dense_tensor(old):
                return self._resized(old, map(size, old.shape))
            return size(old) if type(old) in (int, torch.SymInt) else old

        return copied(fake, leaf)

    def of(self, real: Any, inputs: Any) -> Any:
        """A fake of a result that only exists for real. A size like an input's is taken to be it."""
        shapes = [tensor.shape for tensor in tensors_in(inputs)]

        def size(ndim: int, axis: int, actual: int) -> Any:
            in_place = [
                shape[axis] for shape in shapes if len(shape) == ndim and _hint(shape[axis]) == actual
            ]
            anywhere = [one for shape in shapes for one in shape if _hint(one) == actual]
            is_ambiguous = len(set(map(_identity, anywhere))) != 1
            return in_place[0] if in_place else actual if is_ambiguous else anywhere[0]

        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if not is_dense(leaf):
                return None
            return self._resized(leaf, [size(leaf.ndim, axis, n) for axis, n in enumerate(leaf.shape)])

        return copied(real, fake)

    def bounded(self, fake: Any, real: Any, inputs: Any) -> Any:
        """The result of an op such as `nonzero`, with a bounded symbol for each size that depends on data."""
        tensors = tensors_in(inputs)
        masks = [tensor for tensor in tensors if tensor.dtype == torch.bool]
        most = max(self.fakes.sizes.span(plain(t.numel())).max for t in masks or tensors)
        longest = max((self.fakes.sizes.span(plain(n)).max for t in tensors for n in t.shape), default=1)
        reals = iter(tensors_in(real))
        symbols: dict[Any, Any] = {}

        def size(symbolic: Any, actual: int) -> Any:
            if not free_unbacked_symbols(symbolic):
                return symbolic
            if _identity(symbolic) not in symbols:
                # With several inputs and no mask, as in NMS, the op selects rows and not elements.
                high = longest if len(tensors) > 1 and not masks else most
                found = self._symbol(0, actual, high, True) if actual <= high else self.unbounded(actual)
                symbols[_identity(symbolic)] = found
            return symbols[_identity(symbolic)]

        return copied(fake, lambda tensor: self._resized(tensor, map(size, tensor.shape, next(reals).shape)))

    def varying_along(self, fake: torch.Tensor, dim: int) -> torch.Tensor:
        shape = list(fake.shape)
        shape[dim] = self.unbounded(_hint(shape[dim]))
        return self._resized(fake, shape)

    def refreshed(self, fake: Any, real: Any) -> Any:
        """A fake of `real`, given one from some iterations earlier in a loop."""
        if _alike(fake, real) and is_dense(real):
            if tuple(map(_hint, fake.shape)) == real.shape:
                return fake
            sizes = zip(fake.shape, real.shape, strict=True)
            return self._resized(
                fake, [old if _hint(old) == now else self.unbounded(now) for old, now in sizes]
            )
        if type(fake) is type(real) and isinstance(real, list | tuple | dict) and fake:
            old = _parts(fake)
            parts = [self.refreshed(old[min(i, len(old) - 1)], part) for i, part in enumerate(_parts(real))]
            return _like(real, parts)
        return self.of(real, fake)

    def joined(self, taken: Any, other: Any, grows: bool = False) -> tuple[Any, bool]:
        """The join: a fake of `taken` that covers `other` too, and whether they differ in more than sizes."""
        if taken is other:
            return taken, False
        if isinstance(taken, torch.Tensor) and isinstance(other, torch.Tensor):
            if not _alike(taken, other):
                return taken, False
            sizes = zip(taken.shape, other.shape, strict=True)
            return self._resized(taken, [self._joined_size(a, b, grows) for a, b in sizes]), False
        if not isinstance(taken, list | tuple | dict | LocalObject):
            return taken, isinstance(other, torch.Tensor) or _identity(taken) != _identity(other)
        same_kind = isinstance(other, tuple if isinstance(taken, tuple) else type(taken))
        if not same_kind or len(_parts(taken)) != len(_parts(other)):
            return taken, True
        pairs = [self.joined(a, b, grows) for a, b in zip(_parts(taken), _parts(other), strict=True)]
        return _like(taken, [part for part, _ in pairs]), any(varies for _, varies in pairs)

    def _joined_size(self, taken: Any, other: Any, grows: bool) -> Any:
        key = (_identity(taken), _identity(other), grows)
        if key[0] == key[1]:
            return taken
        if key not in self._joined:
            a, b = self.describe(taken), self.describe(other)
            low, high = min(a.span.min, b.span.min), max(a.span.max, b.span.max)
            if grows:
                low, high = 0, max(high, 4 * _hint(taken), _GROWTH_ROOM)
            self._joined[key] = self._symbol(low, _hint(taken), high, grows or a.from_data or b.from_data)
        return self._joined[key]

    def _symbol(self, low: int, size: int, high: int, from_data: bool) -> Any:
        if low == high:
            return low
        self._made += 1
        key = self._made, low, size, high, from_data
        if key not in self._symbols:
            symbol = self.fakes.sizes.new(f"size{len(self._symbols)}", Range(low, size, high), size)
            self._symbols[key] = symbol
            if from_data:
                self._from_data[symbol.node.expr] = max(size, min(high, _TYPICAL))
        return self._symbols[key]

    def _resized(self, tensor: torch.Tensor, shape: Iterable[Any]) -> torch.Tensor:
        return self.fakes.empty(list(shape), tensor.dtype, tensor.device)
