"""A user's data, such as a `DataLoader`, as calls that a compiled model takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from porosx.calls.binding import Binder
from porosx.calls.signature import Call, Signature
from porosx.calls.structure import flatten
from porosx.errors import InputError, PorosError, summary

_ARRAYS = (torch.Tensor, np.ndarray)


def read_calls(data: Any, name: str, binder: Binder, signatures: Sequence[Signature]) -> Iterator[Call]:
    """Private copies, read one at a time. `name` is what errors call the data.

    Labels are left out, and a batch of another size is cut up, or filled up with its own rows.
    """
    number = -1
    for number, item in enumerate(_items(data, name)):
        problem = ""
        for signature, tensors in _readings(item, binder, signatures):
            if any(one.is_meta or one.is_nested for one in tensors):
                raise InputError(f"item {number} of {name} has a meta or nested tensor; give dense values")
            pairs = zip(tensors, signature.tensors, strict=True)
            placed = [tensor.detach().to_dense().to(spec.device) for tensor, spec in pairs]
            mismatch = signature.mismatch(placed, signature.structure)
            pieces = _rebatched(placed, signature) if mismatch else [placed]
            if pieces and not any(signature.mismatch(piece, signature.structure) for piece in pieces):
                yield from (Call.unflatten(piece, signature.structure).clone() for piece in pieces)
                break
            advice = "Give data like the examples, or a range that covers it"
            if isinstance(data, torch.utils.data.Dataset):
                advice = "Give a DataLoader, which makes batches of a Dataset's items"
            problem = problem or f"{mismatch}. {advice}"
        else:
            wanted = ", ".join(spec.name for spec in signatures[-1].tensors)
            problem = problem or f"it is a {type(item).__name__} without a tensor for each of {wanted}"
            raise InputError(f"item {number} of {name} does not fit the model: {problem}")
    if number < 0:
        used = ", or is an iterator that has been used up" if isinstance(data, Iterator) else ""
        raise InputError(f"{name} is empty{used}; give at least one call")


def _items(data: Any, name: str) -> Iterator[Any]:
    try:
        yield from [data] if isinstance(data, (*_ARRAYS, Mapping, Call)) else data
    except (PorosError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"reading {name} raised {type(error).__name__}: {summary(error)}") from error


def _readings(
    item: Any, binder: Binder, signatures: Sequence[Signature]
) -> Iterator[tuple[Signature, list[torch.Tensor]]]:
    """The item as a whole call; then its tensors alone, by name or in order, with the rest as compiled."""
    is_sequence = isinstance(item, tuple | list)
    given = item if isinstance(item, Call) else Call((), dict(item)) if isinstance(item, Mapping) else None
    given = given or Call(tuple(item) if is_sequence else (item,), {})
    if all(isinstance(key, str) for key in given.kwargs) and binder.accepts(*given):
        tensors, structure = binder.canonical(*given).flatten()
        yield from ((one, tensors) for one in signatures if one.structure == structure)
    named = item[0] if is_sequence and item else item
    for signature in signatures:
        names = [spec.name for spec in signature.tensors]
        by_name = isinstance(named, Mapping) and any(name in named for name in names)
        found = flatten([named.get(name) for name in names] if by_name else item, _ARRAYS)[0][: len(names)]
        if len(found) == len(names) and all(
            isinstance(one, torch.Tensor) or one.dtype.kind in "biuf" for one in found
        ):
            yield signature, [one if isinstance(one, torch.Tensor) else torch.tensor(one) for one in found]


def _rebatched(tensors: list[torch.Tensor], signature: Signature) -> list[list[torch.Tensor]]:
    """The batch is the first axis of the first tensor with several, and of all that are compiled alike."""
    pairs = list(zip(tensors, signature.tensors, strict=True))
    first, spec = next((pair for pair in pairs if len(pair[1].shape) == pair[0].ndim > 1), (None, None))
    if first is None or spec is None:
        return []
    rows, (least, _, most) = len(first), (end[0] for end in signature.shape_range(spec))
    pieces = []
    for start in range(0, rows, max(most, 1)):
        taken = torch.arange(start, start + max(min(most, rows - start), least)) % rows
        is_batched = [
            tensor.shape[:1] == (rows,) and own.shape[:1] == spec.shape[:1] for tensor, own in pairs
        ]
        pieces.append([one[taken] if cut else one for one, cut in zip(tensors, is_batched, strict=True)])
    return pieces
