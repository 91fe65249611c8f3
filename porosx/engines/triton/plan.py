"""The launch plan: compiled kernels, the steps that launch them, and one arena, as data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from porosx import ir
from porosx.calls.signature import dtype_name
from porosx.engines.triton import constants
from porosx.errors import EngineError, summary
from porosx.ir import packing, serialization

ARENA = 0
"""Buffers are numbered: the arena, the inputs, the constants, the outputs, and then the results of calls.

With dynamic shapes there are the arena, the constants, and then any inputs and outputs that kernels reach
through the size table. An output in an input's buffer is an update of it in place.
"""
ALIGNMENT = 16
"""Of every buffer, in bytes."""
Number: TypeAlias = Any
"""An `int`, or with dynamic shapes also a `Formula`."""
START = -1
"""What a stream's first step waits for, if no step comes before it."""
_ENCODED = ("args", "results", "programs")


class Target(NamedTuple):
    """The GPU that a plan is made for."""

    capability: int
    """Such as 90."""
    sm_count: int
    shared_bytes: int

    @staticmethod
    def of(device: torch.device) -> Target:
        gpu: Any = torch.cuda.get_device_properties(device)
        return Target(
            10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin
        )

    @property
    def is_hopper(self) -> bool:
        """Whether it has Hopper's programmatic dependent launch and TMA."""
        return self.capability >= 90


class Kernel(NamedTuple):
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int
    parameters: int
    """Those past a launch's arguments are Triton's own, and null."""
    boxes: Sequence[tuple[Sequence[int], int]]
    """The box and the swizzle of each tensor map."""
    digest: str = ""
    """Of all that it was compiled from."""


@dataclass(frozen=True)
class Formula:
    """A number that depends on the shapes, by its place in `ShapeDomain.formulas`."""

    index: int


@dataclass(frozen=True)
class View:
    """A tensor in a buffer, `offset` bytes from its start."""

    buffer: int
    offset: Number
    shape: Sequence[Number]
    strides: Sequence[Number]
    dtype: torch.dtype
    mapped: bool = False
    """Whether a kernel takes it as a tensor map, with its sizes and strides, and not as a pointer."""
    block: Sequence[int] = ()
    """In a dynamic arena: its place in `ShapeDomain.blocks`, then a tensor map's sizes in `extents`."""


@dataclass
class Step:
    """A launch of `programs` blocks of the kernel with that number, or a call of an ATen op."""

    work: int | ir.OpOverload
    args: Sequence[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    programs: Number = 0
    results: Sequence[View | None] = ()
    stream: int = 0
    waits: Sequence[int] = ()
    """The steps on other streams that it follows."""
    frees: Sequence[int] = ()
    """The results of calls that no later step needs."""
    tiers: Sequence[int] = ()
    """The tuning points near which it runs, unless that is all of them."""


class ShapeDomain(NamedTuple):
    """The shapes that a dynamic plan serves. Its first step writes the size table."""

    symbols: dict[str, Sequence[int]]
    """The least and the greatest value of each."""
    formulas: list[str]
    shapes: list[list[Number]]
    inputs: list[View | None]
    """Where each is read, unless it only conveys a size. One in the arena is copied there."""
    volumes: list[int]
    """The product of the symbols at each tuning point."""
    measured: Sequence[str] = ()
    """The symbols in that product, unless it has them all."""
    blocks: Sequence[Sequence[int]] = ()
    """Of each buffer in the arena: its offset, its first and last step, and its bytes' place in `extents`."""
    extents: Sequence[str] = ()
    """Formulas by which the arena is planned again for smaller shapes than the largest (`growing.py`)."""


@dataclass
class Plan:
    target: Target
    kernels: list[Kernel]
    constants: list[torch.Tensor]
    outputs: list[View]
    steps: list[Step]
    arena_bytes: int
    unfused: list[str]
    """The op of each call that stands in for a kernel which the engine lacks."""
    range: ShapeDomain | None = None
    choices: dict[str, int] = field(default_factory=dict)
    """For a refit: which candidate won each problem, by the problem's digest."""

    @property
    def usual_steps(self) -> list[Step]:
        """Those that run at the optimum shape."""
        return [step for step in self.steps if not step.tiers or 0 in step.tiers]

    @property
    def summary(self) -> str:
        steps = self.usual_steps
        launches = sum(isinstance(step.work, int) for step in steps)
        listing = ", ".join(f"{count} {name}" for name, count in Counter(self.unfused).most_common())
        return (
            f"of {len(steps)} steps, {launches} are Triton kernels, "
            f"{len(steps) - launches - len(self.unfused)} are library calls that measured faster, "
            f"and {len(self.unfused)} are ATen's kernels{listing and f' ({listing})'}"
        )

    def to_bytes(self, weights: Sequence[torch.Tensor] = ()) -> bytes:
        """It only refers to constants that are among `weights`, which `from_bytes` must then be given."""

        def reference(one: View | Formula) -> Any:
            if isinstance(one, Formula):
                return one.index
            return [
                one.buffer,
                *value([one.offset, one.shape, one.strides]),
                dtype_name(one.dtype),
                one.mapped,
                *one.block,
            ]

        def value(one: Any) -> Any:
            return serialization.encode_argument(one, View | Formula, reference)  # type: ignore[arg-type]

        def step(one: Step) -> dict[str, Any]:
            work = one.work if isinstance(one.work, int) else str(one.work)
            kwargs = {name: value(item) for name, item in one.kwargs.items()}
            return (
                vars(one)
                | {name: value(getattr(one, name)) for name in _ENCODED}
                | {"work": work, "kwargs": kwargs}
            )

        data = {
            "target": self.target,
            "kernels": [one._replace(cubin=None) for one in self.kernels],  # type: ignore[arg-type]
            "outputs": value(self.outputs),
            "steps": list(map(step, self.steps)),
            "arena_bytes": self.arena_bytes,
            "unfused": self.unfused,
            "range": self.range and [self.range.symbols, *value(self.range[1:])],
            "choices": self.choices,
        }
        if external := constants.among(weights, self.constants) if weights else {}:
            data["external"] = list(external.items())
        held = [one.new_empty(0) if place in external else one for place, one in enumerate(self.constants)]
        cubins = [serialization.bytes_tensor(one.cubin) for one in self.kernels]
        return packing.joined(data, [*cubins, *held])

    @staticmethod
    def from_bytes(packed: bytes, device: torch.device, weights: Sequence[torch.Tensor] = ()) -> Plan:
        plan, external = Plan.parse(packed, device)
        for place, weight in external:
            if weight >= len(weights):
                raise EngineError("its weights are not in the plan, and have not been given")
            plan.constants[place] = weights[weight]
        plan.constants = constants.load(plan.constants, device)
        return plan

    @staticmethod
    def parse(packed: bytes, device: torch.device) -> tuple[Plan, list[tuple[int, int]]]:
        """With its constants still in `packed`; and for each that is outside, its place and its weight's."""

        def reference(one: Any) -> View | Formula:
            if isinstance(one, int):
                return Formula(one)
            buffer, _, _, _, dtype, mapped, *block = one
            offset, shape, strides = value(one[1:4])
            return View(buffer, offset, shape, strides, getattr(torch, dtype), mapped, block)

        def value(one: Any) -> Any:
            return serialization.decode_argument(
                one, reference, lambda saved: saved if saved.type == "cpu" else device
            )

        def step(one: dict[str, Any]) -> Step:
            work = one["work"] if isinstance(one["work"], int) else serialization.find_operator(one["work"])
            kwargs = {name: value(item) for name, item in one["kwargs"].items()}
            decoded = {name: value(one[name]) for name in _ENCODED}
            return Step(**one | decoded | {"work": work, "kwargs": kwargs})  # type: ignore[arg-type]

        try:
            data, tensors = packing.unpack(packed, copy=False)
            pairs = zip(data["kernels"], tensors, strict=False)
            kernels = [Kernel(*one)._replace(cubin=serialization.tensor_bytes(cubin)) for one, cubin in pairs]
            steps, outputs = list(map(step, data["steps"])), value(data["outputs"])
            shapes = data["range"] and ShapeDomain(data["range"][0], *value(data["range"][1:]))
        except (ValueError, KeyError, TypeError) as error:
            raise EngineError(f"it is no launch plan of this porosx: {summary(error)}") from error
        rest = (data["arena_bytes"], data["unfused"], shapes, data.get("choices", {}))
        plan = Plan(Target(*data["target"]), kernels, tensors[len(kernels) :], outputs, steps, *rest)
        return plan, data.get("external", [])
