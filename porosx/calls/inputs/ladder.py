"""Calls that climb a signature's range, for warming it up."""

from __future__ import annotations

import math
from collections.abc import Iterator

from porosx.calls import conditions
from porosx.calls.inputs.spec import Input
from porosx.calls.signature import Call, Signature

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)


def ladder(signature: Signature, rungs_per_octave: int) -> Iterator[Call]:
    """Calls of `Input`s: the optimum, and then from the least sizes to the greatest by a constant factor."""
    symbols = signature.symbols
    octaves = sum(math.log2(max(one.max, 1) / max(one.min, 1)) for one in symbols.values())
    count = max(1, math.ceil(octaves * rungs_per_octave))
    points = [{name: one.opt for name, one in symbols.items()}]
    for share in (rung / count for rung in range(count + 1)):
        sizes = {
            name: round(max(one.min, 1) ** (1 - share) * one.max**share) for name, one in symbols.items()
        }
        # A condition is most often that a size is a multiple of a power of two.
        rounded = (
            {
                name: size if (low := size - size % step) < max(symbols[name].min, 1) else low
                for name, size in sizes.items()
            }
            for step in _MULTIPLES
        )
        point = next(
            (p for p in rounded if all(conditions.holds(c, p) for c in signature.conditions)), points[0]
        )
        points += [point] * (point not in points)
    for point in points:
        shapes = ([point[d] if isinstance(d, str) else d for d in spec.shape] for spec in signature.tensors)
        leaves = [
            Input(shape, dtype=spec.dtype) for shape, spec in zip(shapes, signature.tensors, strict=True)
        ]
        yield Call.unflatten(leaves, signature.structure)  # type: ignore[arg-type]
