"""How far each variant is from the original: on the timed calls, on the user's data, and by a metric."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from porosx.calls.inputs.batches import read_calls
from porosx.calls.signature import Call
from porosx.calls.structure import flatten_result, unflatten
from porosx.compare.result import Row
from porosx.compare.variants import BuiltVariant, ModelVariants
from porosx.errors import InputError, PorosError, ShapeMissError, summary
from porosx.lowering.quantization.budget import score

Outputs = list[tuple[str, torch.Tensor]]


class Errors:
    """Sums of differences. They are NaN where only one side is NaN."""

    def __init__(self) -> None:
        self._count, self._sum, self._squares, self._scale = 0, 0.0, 0.0, 0.0
        self._largest = torch.zeros((), dtype=torch.float64)

    def add(self, ours: Outputs, theirs: Outputs) -> None:
        for (_, got), (name, wanted) in zip(ours, theirs, strict=True):
            if got.shape != wanted.shape:
                raise PorosError(f"{name} has the shape {list(got.shape)}, not {list(wanted.shape)}")
            got, wanted = real(got).double(), real(wanted).double()
            same = torch.isclose(got, wanted, rtol=0, atol=0, equal_nan=True)
            difference = (got - wanted).abs().masked_fill(same, 0)
            if difference.numel():
                self._count += difference.numel()
                self._sum += float(difference.sum())
                self._squares += float(difference.square().sum())
                self._scale += float(wanted.nan_to_num(0, 0, 0).square().sum())
                self._largest = self._largest.maximum(difference.max())

    @property
    def mean(self) -> float:
        return self._sum / max(self._count, 1)

    @property
    def largest(self) -> float:
        return float(self._largest)

    @property
    def relative(self) -> float:
        return math.sqrt(self._squares / (self._scale or 1.0))


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def outputs_of(target: ModelVariants, built: BuiltVariant, call: Call) -> Outputs:
    found = target.outputs(built.adapt(call).run(built.function))
    return [(name, tensor.to("cpu", copy=True)) for name, tensor in found]


def rereadable(data: Any) -> Any:
    """Several variants read it, so an iterator is kept in memory."""
    return list(data) if isinstance(data, Iterator) else data


def calls_of(target: ModelVariants, data: Any, name: str) -> Iterator[Call]:
    return read_calls(data, name, target.binder, target.signatures)


def add_data_errors(
    target: ModelVariants, built: list[tuple[Row, BuiltVariant]], calls: Iterable[Call]
) -> None:
    """One pass, in which every variant gets each call. The first is the original."""
    errors = {row.variant: Errors() for row, _ in built}
    for number, call in enumerate(calls):
        expected = None
        for row, variant in (one for one in built if one[0].variant in errors):
            try:
                got = outputs_of(target, variant, call)
                expected = got if expected is None else expected
                errors[row.variant].add(got, expected)
            except Exception as error:
                problem = f"fails on call {number} of the data: {summary(error)}"
                if expected is None:
                    raise InputError(f"{target.name} {problem}") from error
                del errors[row.variant]
                row.add_note(f"it {problem}")
    for row, _ in built:
        row.data_error = errors[row.variant].relative if row.variant in errors else None


def add_metric(target: ModelVariants, row: Row, built: BuiltVariant, metric: Callable[[Any], Any]) -> None:
    """The metric gets a module that takes and returns what the original does, whatever the variant's I/O."""
    like, structure = flatten_result(target.run(target.examples.calls[-1].clone()), (torch.Tensor,))
    served = list[bool]()

    def forward(*args: Any, **kwargs: Any) -> Any:
        call = target.binder.canonical(args, kwargs)
        try:
            result = built.adapt(call).run(built.function)
        except ShapeMissError:  # As a loader's last batch may be.
            served.append(False)
            return target.run(call.clone())
        served.append(True)
        if built.adapt is Call.clone:
            return result
        pairs = zip(target.outputs(result), like, strict=True)
        return unflatten((got.to(target.device, one.dtype) for (_, got), one in pairs), structure)

    module = torch.nn.Module().eval()
    module.forward = forward
    value, misses = score(metric, module, row.variant), served.count(False)
    row.metric = value if misses <= served.count(True) else None
    if misses:
        row.add_note(
            f"{misses} of the metric's {len(served)} calls differ from the examples, and ran the original"
        )
