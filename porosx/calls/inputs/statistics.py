"""How large the examples' values are, which decides the ops that stay out of float16.

Four numbers for each input outlive the examples, so that a refit can make up inputs that overflow alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from porosx.calls.signature import Call, Signature

Statistics = dict[str, Sequence[float]]
"""The least value, the greatest, the mean and the standard deviation, by the name of the input."""
_MASK = 1e20


def measure(signatures: Sequence[Signature], calls: Iterable[Call]) -> Statistics:
    """Of each floating-point input, in the call where it is largest."""
    found: Statistics = {}
    for call in calls:
        tensors, structure = call.flatten()
        specs = next((one.tensors for one in signatures if one.structure == structure), ())
        for spec, tensor in zip(specs, tensors, strict=False):
            if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
                continue
            values = tensor.detach().double()
            if not (values := values[values.abs() < _MASK]).numel():
                continue
            numbers = [float(one) for one in (*values.aminmax(), values.mean(), values.std(correction=0))]
            found[spec.name] = max(found.get(spec.name, numbers), numbers, key=lambda n: max(-n[0], n[1]))
    return found


def imitate(normal: torch.Tensor, numbers: Sequence[float] | None) -> torch.Tensor:
    """Draws from the standard normal distribution, moved to those statistics."""
    if numbers is None or not normal.is_floating_point() or not normal.numel():
        return normal
    low, high, mean, deviation = numbers
    values = (normal.double().flatten() * deviation + mean).clamp(low, high)
    values[0], values[-1] = sorted((low, high), key=abs)
    return values.reshape(normal.shape).to(normal.dtype)
