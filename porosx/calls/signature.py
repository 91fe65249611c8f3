"""A call, and the set of calls that a compiled graph is valid for."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from porosx.calls import conditions
from porosx.calls.assumptions import Assumptions
from porosx.calls.structure import Structure, flatten, from_json, map_tensors, plain_numbers, unflatten, walk


class Call(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def flatten(self) -> tuple[list[torch.Tensor], Structure]:
        return flatten((self.args, self.kwargs))

    @staticmethod
    def unflatten(tensors: Sequence[Any], structure: Structure) -> Call:
        return Call(*unflatten(tensors, structure))

    def map(self, function: Callable[[torch.Tensor], Any]) -> Call:
        return Call(*map_tensors(function, (self.args, self.kwargs)))

    def clone(self) -> Call:
        """A copy that the model may write to."""
        return self.map(lambda tensor: tensor.detach().clone())

    def run(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


class Range(NamedTuple):
    """The sizes that a dynamic dimension may take, and the one to tune for."""

    min: int
    opt: int
    max: int


class ShapeRange(NamedTuple):
    """The smallest, tuned and largest shape of a value."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a call. A dimension is a size, or the name of a symbol of the `Signature`."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Signature:
    """All that a graph relies on in a call, which is never its tensors' contents."""

    structure: Structure
    tensors: tuple[TensorSpec, ...]
    symbols: dict[str, Range] = field(default_factory=dict)
    conditions: tuple[str, ...] = ()
    """What else the sizes must satisfy, in the language of `porosx.calls.conditions`: `"d1 % 32 == 0"`."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    """What the model has observed besides. `mismatch` leaves these to `broken`."""
    untyped_numbers: bool = False
    """A NumPy scalar counts as a Python number, as it does for TorchScript, and did in files of format 1."""

    @staticmethod
    def of(calls: Sequence[Call], names: Sequence[str] = ()) -> Signature:
        """The signature that spans calls of one structure. The last call is the optimum.

        `names` are those of the positional parameters. Each varying dimension gets a symbol of its own.
        """
        flat = [call.flatten()[0] for call in calls]
        structure = calls[-1].flatten()[1]
        symbols: dict[str, Range] = {}

        def dimension(sizes: tuple[int, ...]) -> int | str:
            if min(sizes) == max(sizes):
                return sizes[0]
            symbol = f"d{len(symbols)}"
            symbols[symbol] = Range(min(sizes), sizes[-1], max(sizes))
            return symbol

        leaves = [path for path, part in argument_paths(structure, names) if part[0] == "leaf"]
        specs = []
        for name, same in zip(leaves, zip(*flat, strict=True), strict=True):
            shape = tuple(map(dimension, zip(*(tensor.shape for tensor in same), strict=True)))
            specs.append(TensorSpec(name, same[-1].dtype, same[-1].device, shape))
        return Signature(structure, tuple(specs), symbols)

    def shape_range(self, spec: TensorSpec) -> ShapeRange:
        ranges = [self.symbols[d] if isinstance(d, str) else Range(d, d, d) for d in spec.shape]
        return ShapeRange(*(tuple(one[end] for one in ranges) for end in range(3)))

    def describe(self, spec: TensorSpec) -> str:
        """Such as `float32[1..32, 3, 224, 224]`."""
        low, _, high = self.shape_range(spec)
        sizes = (str(a) if a == b else f"{a}..{b}" for a, b in zip(low, high, strict=True))
        return f"{dtype_name(spec.dtype)}[{', '.join(sizes)}]"

    def describe_condition(self, condition: str) -> str:
        """With the user's names for the symbols, such as `x.shape[2] % 32 == 0`."""
        names: dict[int | str, str] = {}
        for spec in self.tensors:
            for axis, size in enumerate(spec.shape):
                names.setdefault(size, f"{spec.name}.shape[{axis}]")
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), condition)

    def mismatch(
        self, tensors: Sequence[torch.Tensor], structure: Structure, names: Sequence[str] = ()
    ) -> str | None:
        """How a flattened call falls outside this signature, or None if it is inside."""
        if structure != self.structure and not (
            self.untyped_numbers and plain_numbers(structure) == self.structure
        ):
            return _structure_difference(self.structure, structure, names)
        if any(is_unguardable(part) for _, part in walk(structure)):
            return "an argument is an object whose contents cannot be checked"
        sizes: dict[str, int] = {}
        for spec, tensor in zip(self.tensors, tensors, strict=True):
            if tensor.device != spec.device:
                return f"{spec.name} is on {tensor.device}, compiled for {spec.device}"
            if tensor.layout != torch.strided or tensor.is_nested:
                return f"{spec.name} is sparse or nested, compiled for a dense tensor"
            if tensor.dtype != spec.dtype or not self.fits(spec, tensor.shape):
                given = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
                return f"{spec.name} is {given}, compiled for {self.describe(spec)}"
            for axis, (symbol, size) in enumerate(zip(spec.shape, tensor.shape, strict=True)):
                if isinstance(symbol, str) and sizes.setdefault(symbol, size) != size:
                    return f"{spec.name} has size {size} on axis {axis}, compiled as equal to {sizes[symbol]}"
        for condition in self.conditions:
            if not conditions.holds(condition, sizes):
                given = ", ".join(f"{symbol} is {size}" for symbol, size in sizes.items())
                return self.describe_condition(f"the graph holds only where {condition}, and {given}")
        return None

    def fits(self, spec: TensorSpec, shape: Sequence[int]) -> bool:
        low, _, high = self.shape_range(spec)
        return len(shape) == len(low) and all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))

    def replace(self, **changes: Any) -> Signature:
        return dataclasses.replace(self, **changes)

    def broken(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """How tensors that are inside this signature break its assumptions, or None."""
        if self._assumes_only_attributes and not any(map(vars, tensors)):
            return None
        return self.assumptions.broken(tensors, self._names)

    @functools.cached_property
    def _assumes_only_attributes(self) -> bool:
        """As many a library's model does, whose helpers ask whether a tensor is another framework's."""
        return not any(self.assumptions._replace(attributes=(), container_attributes=(), keyword_order=False))

    @functools.cached_property
    def _names(self) -> list[str]:
        return [spec.name for spec in self.tensors]

    def same_calls(self, other: Signature) -> bool:
        """Whether two signatures differ in their assumptions at most."""
        return self.replace(assumptions=other.assumptions) == other

    def assuming(self, more: Assumptions) -> Signature:
        return self.replace(assumptions=self.assumptions | more)

    def to_json(self) -> dict[str, Any]:
        return {
            "structure": self.structure,
            "tensors": [[t.name, dtype_name(t.dtype), str(t.device), t.shape] for t in self.tensors],
            "symbols": self.symbols,
            "conditions": self.conditions,
            "assumptions": self.assumptions.to_json(),
            **({"untyped_numbers": True} if self.untyped_numbers else {}),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Signature:
        tensors = tuple(
            TensorSpec(name, getattr(torch, dtype), torch.device(device), tuple(shape))
            for name, dtype, device, shape in data["tensors"]
        )
        symbols = {name: Range(*ends) for name, ends in data["symbols"].items()}
        assumed = Assumptions.from_json(data.get("assumptions", {}))
        untyped = data.get("untyped_numbers", "assumptions" not in data)
        structure = from_json(data["structure"])
        return Signature(structure, tensors, symbols, tuple(data["conditions"]), assumed, untyped)


class Examples(NamedTuple):
    """A signature to compile for, and real calls inside it. The last call has the optimum shapes."""

    signature: Signature
    calls: list[Call]
    repeats: tuple[tuple[int, ...], ...] = ()
    """The ways in which the user's examples gave one tensor twice. `calls` may have copies instead."""
    size_oblivious: bool = False
    """Whether to trace at the optimum, and take code's own path for a size of 1 to equal its general one."""

    def untyped(self) -> Examples:
        """For a model that cannot tell a NumPy scalar from a Python number."""
        structure = plain_numbers(self.signature.structure)
        calls = [Call.unflatten(call.flatten()[0], structure) for call in self.calls]
        signature = self.signature.replace(structure=structure, untyped_numbers=True)
        return self._replace(signature=signature, calls=calls)


def is_unguardable(part: Structure) -> bool:
    """Whether part of a call is an object whose contents could change without anyone noticing."""
    return part[0] == "opaque" and not callable(part[1].value)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def argument_paths(structure: Structure, names: Sequence[str]) -> list[tuple[str, Structure]]:
    """Every leaf and constant of a call, with its name, such as `images[0]`. Numbers are Python's."""
    return _typed_paths(plain_numbers(structure), names)


def _typed_paths(structure: Structure, names: Sequence[str]) -> list[tuple[str, Structure]]:
    (_, args), (_, keys, values) = structure[1]
    labels = [names[index] if index < len(names) else f"args[{index}]" for index in range(len(args))]
    parts = zip([*labels, *keys], [*args, *values], strict=True)
    return [found for label, part in parts for found in walk(part, label)]


def _structure_difference(compiled: Structure, given: Structure, names: Sequence[str]) -> str:
    def show(part: Structure | None) -> str:
        if part is None:
            return "not given"
        return "a tensor" if part[0] == "leaf" else repr(unflatten([], part))

    old, new = dict(_typed_paths(compiled, names)), dict(_typed_paths(given, names))
    for path in {**old, **new}:
        if old.get(path) != new.get(path):
            return f"{path} is {show(new.get(path))}, and was {show(old.get(path))} when compiled"
    return "the arguments come in other containers, or in another order, than when compiled"
