"""Whether a model gives the same graph when it is called in another way, found by tracing it both ways."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from porosx import ir
from porosx.calls.assumptions import Assumptions
from porosx.calls.attributes import has_attribute_holders
from porosx.calls.signature import Call, Examples, Signature
from porosx.capture.reads import PythonReads
from porosx.errors import CaptureError
from porosx.ir import aliasing
from porosx.ir.aliasing import as_bytes, storage
from porosx.ir.captured import Trace
from porosx.ir.fake_tensors import undispatched

Variant = Callable[[Call], Call]
"""Runs inside a trace, and gives the call to make in place of the signature's."""


class GraphNumbering:
    """Global value numbering: graphs get equal numbers if they differ only in the order of pure ops."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, trace: Trace, module: nn.Module, merged: Sequence[int] = ()) -> Hashable:
        """`merged` gives, for each input, the one that it counts as."""
        graph = trace.graph
        names = {
            storage(tensor): name for name, tensor in (*module.named_parameters(), *module.named_buffers())
        }
        values: dict[fx.Node, int] = {
            node: self._number(("input", merged[index] if merged else index))
            for index, node in enumerate(ir.placeholders(graph))
        }
        last_effect = None

        def key(arg: Any) -> Hashable:
            if isinstance(arg, list | tuple):
                return tuple(map(key, arg))
            return values[arg] if isinstance(arg, fx.Node) else repr(arg)  # By `repr`, since 1 == 1.0.

        for node in graph.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._number(constant_key(ir.attribute(node), names))
            elif node.op == "call_function":
                # An op after a write may read what that wrote.
                call = node.target, key(node.args), key(sorted(node.kwargs.items())), last_effect
                values[node] = self._number(call)
                last_effect = values[node] if aliasing.has_effect(node) else last_effect
        return key(ir.outputs(graph)), trace.outputs, last_effect

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def constant_key(tensor: torch.Tensor, names: Mapping[int, str]) -> Hashable:
    if tensor.layout != torch.strided:
        return object()
    if name := names.get(storage(tensor)):
        return name, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    contents = as_bytes(tensor.detach().resolve_conj().resolve_neg()).cpu().numpy()
    return hashlib.sha256(contents.data).digest(), tensor.dtype, tensor.shape, tensor.device


class Prober:
    """Finds what a trace assumes of the things that Python can ask without the tracer's knowing."""

    def __init__(
        self, trace_with: Callable[[Examples, Variant | None], Trace], module: nn.Module, base: Trace
    ) -> None:
        self._trace_with, self._module, self._base = trace_with, module, base
        self._numbering = GraphNumbering()
        self._found = Assumptions()

    def guarded(
        self, reads: PythonReads, free_keywords: Sequence[str], repeats: Iterable[tuple[int, ...]]
    ) -> list[Trace]:
        """The trace with its assumptions; and if identity matters, one for each of the examples' `repeats`.

        `free_keywords` are those that go to `**kwargs`.
        """
        base = self._base
        holders = has_attribute_holders(base.signature.structure)
        assumed = Assumptions(
            distinct=self._distinct() if reads.identity else (),
            no_grad=reads.grad_mode and not self._agrees(base, _with_gradients),
            no_inference=reads.inference_mode,
            plain=reads.tensor_class,
            container_attributes=tuple(sorted(reads.names)) if holders else (),
            keyword_order=not all(self._agrees(base, _ordered(order)) for order in _orders(free_keywords)),
        )
        found = [_assuming(base, assumed | self._found)]
        for same in repeats if assumed.distinct else ():
            with contextlib.suppress(CaptureError):
                twin = self._trace_with(Examples(base.signature, base.examples), _repeating(same))
                found.append(
                    _assuming(twin, assumed._replace(distinct=(), same=same, no_grad=reads.grad_mode))
                )
        return found

    def _agrees(self, base: Trace, variant: Variant, merged: Sequence[int] = ()) -> bool:
        try:
            other = self._trace_with(Examples(base.signature, base.examples), variant)
        except CaptureError:
            return False
        numbers = [self._numbering.of(one, self._module, merged) for one in (base, other)]
        if numbers[0] != numbers[1] or not base.signature.same_calls(other.signature):
            return False
        self._found |= other.signature.assumptions  # Such calls will run the same graph.
        return True

    def _distinct(self) -> tuple[int, ...]:
        """The inputs that could be one tensor, unless the graph is the same when all of those are."""
        base = self._base
        alike = _by_kind(base.signature, lambda spec: None if base.signature.symbols else spec.shape)
        candidates = tuple(sorted(index for group in alike for index in group))
        if not candidates:
            return ()
        if base.signature.symbols:  # One tensor has one shape, so this is asked at fixed sizes.
            call = max(base.examples, key=lambda one: -len({t.shape for t in one.flatten()[0]}))
            try:
                base = self._trace_with(Examples(Signature.of([call]), [call]), None)
            except CaptureError:
                return candidates
            if any(_may_meet(self._base.signature, base.signature, group) for group in alike):
                return candidates
            alike = _by_kind(base.signature, lambda spec: spec.shape)
        merged = list(range(len(base.signature.tensors)))
        for group in alike:
            for index in group:
                merged[index] = group[0]
        return () if not alike or self._agrees(base, _repeating(merged), merged) else candidates


def _assuming(trace: Trace, assumed: Assumptions) -> Trace:
    return dataclasses.replace(trace, signature=trace.signature.assuming(assumed))


def _by_kind(signature: Signature, shape: Callable[[Any], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, spec in enumerate(signature.tensors):
        groups[spec.dtype, spec.device, len(spec.shape), shape(spec)].append(index)
    return [group for group in groups.values() if len(group) > 1]


def _may_meet(ranged: Signature, fixed: Signature, group: list[int]) -> bool:
    """Whether tensors whose shapes differ at the fixed sizes can have one shape elsewhere in their ranges."""
    kinds = {(fixed.tensors[at].shape, ranged.shape_range(ranged.tensors[at])) for at in group}
    return any(
        shape != other
        and all(max(a, b) <= min(c, d) for a, b, c, d in zip(x.min, y.min, x.max, y.max, strict=True))
        for shape, x in kinds
        for other, y in kinds
    )


def _repeating(merged: Sequence[int]) -> Variant:
    def variant(call: Call) -> Call:
        tensors, structure = call.flatten()
        return Call.unflatten([tensors[index] for index in merged], structure)

    return variant


def _with_gradients(call: Call) -> Call:
    with undispatched():
        torch.set_grad_enabled(True)  # The trace puts the mode back when it ends.
    return call


def _orders(keywords: Sequence[str]) -> list[list[str]]:
    """Reversed, which swaps every pair; and rotated, which moves every keyword."""
    return [[*keywords[::-1]], [*keywords[1:], *keywords[:1]]][: max(len(keywords) - 1, 0)]


def _ordered(order: list[str]) -> Variant:
    def variant(call: Call) -> Call:
        named = {name: value for name, value in call.kwargs.items() if name not in order}
        return Call(call.args, named | {name: call.kwargs[name] for name in order})

    return variant
