"""Record the arithmetic that compiling does on weights, so that a refit can repeat it and skip the rest.

Compiling depends on a weight's values only through what it reads back, and each such read is a guard. A
replay on which all guards hold gives the tensors that compiling again would. `item`, `bool` and `equal` must
read the same value, so code that only compares a number with a limit should use `decide`. `tolist` and
`numpy` reach no dispatch mode, so code under a tape must not use them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from porosx.errors import summary
from porosx.process.overrides import OperatorOverride, is_composite, named_arguments, with_tensors
from porosx.utils.compat import FakeTensor, OpOverload

T = TypeVar("T")
aten = torch.ops.aten
_ITEM = aten._local_scalar_dense.default
_UNRECORDABLE = (torch.SymInt, torch.SymFloat, torch.SymBool, torch.Generator, torch.UntypedStorage)


class ReplayError(Exception):
    """A tape does not apply, so the work has to be done in full."""


class _Memory(NamedTuple):
    number: int
    nbytes: int
    layout: tuple[Any, ...]
    """Of the first tensor in it."""


class _Value(NamedTuple):
    """A tensor by its place in a memory, so that views need no steps."""

    memory: int
    layout: tuple[Any, ...] | None
    """None for that of the memory's first tensor."""


class _Step(NamedTuple):
    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: list[int]
    writes: list[int]
    made: list[tuple[int, _Memory]]
    """The new memories, by their places among the results."""
    expected: str | None = None
    """For a guard, the `repr` of the numbers that it gives, or of what `rule` makes of them."""
    rule: Callable[..., Any] | None = None
    """For a guard that only reads the numbers in `args`, and so can wait until the end."""


class Tape(OperatorOverride):
    """Records the ops on real tensors in each `with` block. It holds none of the tensors."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._memories = weakref.WeakKeyDictionary[torch.UntypedStorage, _Memory]()
        self._count, self._steps = 0, list[_Step]()
        self._varying: set[int] = set()
        """The memories that may depend on the inputs."""
        self._fault: str | None = None
        self._inputs = [(self._value(one).memory, _layout(one)) for one in inputs]
        self._outputs: list[_Value] = []
        self._frees: list[list[int]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_tensors(op, args), kwargs or {}
        result = op(*args, **kwargs)
        if not (self._fault or _is_view(op) or _is_shape_only(result) or (args and _is_shape_only(args[0]))):
            try:
                self._record(op, args, kwargs, result)
            except (RuntimeError, TypeError) as error:  # Compiling goes on, and a refit does all in full.
                self._fault = f"{op} cannot be recorded: {summary(error)}"
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        tensors = {at: one for at, one in enumerate(results) if isinstance(one, torch.Tensor)}
        real = {at: one for at, one in tensors.items() if not _is_shape_only(one)}
        if tensors and not real:
            return
        if op is aten.lift_fresh.default:  # `torch.tensor` has made it of Python's numbers.
            if _is_plain(result) and result.untyped_storage() not in self._memories:
                copy = functools.partial(result.to("cpu", copy=True).to, result.device, copy=True)
                self._steps.append(_Step(copy, (), {}, [], [], [(0, self._new(result))]))
            return
        if getattr(op, "namespace", None) != "aten" or not all(map(_is_plain, real.values())):
            self._fault = f"{op} cannot be recorded"
            return
        reads: list[int] = []
        given = self._encoded(args, reads), {name: self._encoded(one, reads) for name, one in kwargs.items()}
        writes: list[int] = []
        for name in _written(op):
            self._encoded(named_arguments(op, args, kwargs).get(name), writes)
        made = [(at, self._new(t)) for at, t in real.items() if t.untyped_storage() not in self._memories]
        varies = not self._varying.isdisjoint(reads)
        if varies:
            self._varying.update(writes, [memory.number for _, memory in made])
        expected = repr(numbers) if varies and (numbers := _numbers_in(results)) else None
        if made or writes or expected:
            rule = _as_list if op is _ITEM else None
            self._steps.append(_Step(op, *given, reads, writes, made, expected, rule))

    def _guard(self, rule: Callable[..., Any], scalars: Sequence[torch.Tensor], result: Any) -> None:
        reads: list[int] = []
        args = self._encoded(scalars, reads)
        self._steps.append(_Step(_ITEM, args, {}, reads, [], [], repr(result), rule))

    def _encoded(self, arg: Any, memories: list[int]) -> Any:
        if isinstance(arg, list | tuple):
            return [self._encoded(one, memories) for one in arg]
        if isinstance(arg, torch.Tensor):
            memories.append((arg := self._value(arg)).memory)
        elif isinstance(arg, _UNRECORDABLE):
            self._fault, arg = f"an op takes a {type(arg).__name__}", None
        return arg

    def _value(self, tensor: torch.Tensor) -> _Value:
        if not _is_plain(tensor):
            self._fault = "a tensor is sparse, or otherwise special"
            return _Value(-1, None)
        storage = tensor.untyped_storage()
        if (memory := self._memories.get(storage)) is None:  # An input, or of unknown origin.
            self._varying.add((memory := self._new(tensor)).number)
        if memory.nbytes != storage.nbytes():
            self._fault = "a tensor was resized"
        layout = _layout(tensor)
        return _Value(memory.number, None if layout == memory.layout else layout)

    def _new(self, tensor: torch.Tensor) -> _Memory:
        storage, self._count = tensor.untyped_storage(), self._count + 1
        memory = self._memories[storage] = _Memory(self._count, storage.nbytes(), _layout(tensor))
        return memory

    def finish(self, outputs: Sequence[torch.Tensor]) -> Tape:
        """Keep only the steps that a guard or one of `outputs` depends on."""
        self._outputs = list(map(self._value, outputs))
        inputs, live = {memory for memory, _ in self._inputs}, {one.memory for one in self._outputs}
        steps, made = [], set[int]()
        for step in reversed(self._steps):
            own = {memory.number for _, memory in step.made}
            if not inputs.isdisjoint(step.writes):
                self._fault = f"{step.op} writes to a weight"
            if step.expected is not None or not live.isdisjoint([*own, *step.writes]):
                steps.append(step)
                self._frees.append(list(own.union(step.reads) - live))
                live.update(step.reads)
                made |= own
        if not live <= made | inputs:
            self._fault = self._fault or "a tensor was computed outside the recording"
        self._steps, self._frees = ([], []) if self._fault else (steps[::-1], self._frees[::-1])
        self._memories.clear()
        self._varying.clear()
        return self

    @torch.no_grad()
    def replay(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs for other inputs of the same layouts. It waits for a GPU once. Raises `ReplayError`."""
        if self._fault:
            raise ReplayError(self._fault)
        held = self._bound(inputs)

        def real(arg: Any) -> Any:
            if type(arg) is not _Value:
                return list(map(real, arg)) if type(arg) is list else arg
            first = held[arg.memory]
            if arg.layout is None:
                return first
            shape, strides, offset, dtype, _ = arg.layout
            return first.new_empty(0, dtype=dtype).set_(first.untyped_storage(), offset, shape, strides)

        reads: list[tuple[_Step, list[torch.Tensor]]] = []
        for step, frees in zip(self._steps, self._frees, strict=True):
            args, kwargs = real(list(step.args)), {name: real(one) for name, one in step.kwargs.items()}
            if step.rule is not None:  # A later write must not reach what is read only at the end.
                reads.append(
                    (step, [t if at in frees else t.clone() for t, at in zip(args, step.reads, strict=True)])
                )
            else:
                held.update(_run(step, args, kwargs))
            for memory in frees:
                del held[memory]
        for (step, _), numbers in zip(reads, _numbers([scalars for _, scalars in reads]), strict=True):
            _hold(step, step.rule and step.rule(*numbers))
        distinct = {one: real(one) for one in self._outputs}
        return [distinct[one] for one in self._outputs]

    def _bound(self, inputs: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        held: dict[int, torch.Tensor] = {}
        if len(inputs) != len(self._inputs):
            raise ReplayError("the examples have changed")
        for tensor, (memory, layout) in zip(inputs, self._inputs, strict=True):
            first = held.setdefault(memory, tensor.detach())
            alike = _is_plain(tensor) and _layout(tensor) == layout
            if not alike or first.untyped_storage() is not tensor.untyped_storage():
                raise ReplayError("a weight lies otherwise in memory")
        return held


def decide(rule: Callable[..., T], groups: Sequence[Sequence[torch.Tensor]]) -> list[T]:
    """`rule` of the numbers in each group of 0-d tensors, with one wait for the GPU.

    On a tape only those results must stay as they are. So `rule` is pure, and holds no graph and no tensor.
    """
    results = [rule(*numbers) for numbers in _numbers(groups)]
    if tape := Tape.active():
        for scalars, result in zip(groups, results, strict=True):
            tape._guard(rule, scalars, result)
    return results


def _numbers(groups: Sequence[Sequence[torch.Tensor]]) -> Iterator[list[Any]]:
    kinds: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for group in groups:
        for one in group:
            kinds.setdefault((one.device, one.dtype), []).append(one.reshape(()) if one.ndim else one)
    found = {kind: iter(torch.stack(scalars).tolist()) for kind, scalars in kinds.items()}
    return ([next(found[one.device, one.dtype]) for one in group] for group in groups)


def _run(step: _Step, args: Any, kwargs: Any) -> dict[int, torch.Tensor]:
    try:
        result = step.op(*args, **kwargs)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise ReplayError(f"{step.op} has failed: {summary(error)}") from error
    results = result if isinstance(result, list | tuple) else [result]
    if step.expected is not None:
        _hold(step, _numbers_in(results))
    if any(_layout(results[at]) != memory.layout for at, memory in step.made):
        raise ReplayError(f"the result of {step.op} has another shape or other strides")
    return {memory.number: results[at] for at, memory in step.made}


def _hold(guard: _Step, result: Any) -> None:
    if repr(result) != guard.expected:
        raise ReplayError("a choice that depends on the weights has changed")


def _as_list(number: Any) -> list[Any]:
    return [number]


def _numbers_in(results: Sequence[Any]) -> list[Any]:
    return [one for one in results if isinstance(one, int | float | complex)]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device


def _is_shape_only(value: Any) -> bool:
    return isinstance(value, FakeTensor) or (type(value) is torch.Tensor and value.is_meta)


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())


@functools.cache
def _is_view(op: Any) -> bool:
    """Whether it always gives its argument's memory, or only tells of it."""
    if op is aten.lift_fresh.default or not isinstance(op, OpOverload):
        return False
    return op.namespace == "prim" or (op.is_view and not is_composite(op))


@functools.cache
def _written(op: Any) -> list[str]:
    """The arguments whose elements an op writes. `squeeze_` and its like change only a view."""
    names = [one.name for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
    return [] if torch.Tag.inplace_view in op.tags else names
