"""One copy on a GPU of each large constant, however many plans have it, as prefill and decode do."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Sequence

import torch

from porosx.cuda import driver
from porosx.ir.aliasing import as_bytes
from porosx.utils.compat import current_device

_LARGE = 1 << 16  # bytes
_SAMPLED = 251
_stream = functools.cache(driver.take_stream)
_loaded: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


def load(constants: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """A contiguous copy of each on `device`. Nothing may write to them."""
    keys = {at: (device, key) for at, key in _samples(constants).items()}
    sizes = {key: constants[at].nbytes for at, key in keys.items() if key not in _loaded}
    # Leave the allocator one block that just fits those of which it would fill segments of 20 MiB.
    _empty([sum(size + 512 for size in sizes.values() if 1 << 20 < size < 10 << 20)], torch.uint8, device)
    copies = []
    for at, constant in enumerate(constants):
        found = _loaded.get(keys[at]) if at in keys else None
        if found is None or not _same(found, constant.to(device)):
            found = _empty(constant.shape, constant.dtype, device).copy_(constant)
            if at in keys:
                _loaded[keys[at]] = found
        copies.append(found)
    return copies


def among(weights: Sequence[torch.Tensor], constants: Sequence[torch.Tensor]) -> dict[int, int]:
    """For the places of the large constants that are one of `weights`, which one."""
    known = {key: place for place, key in _samples(weights).items()}
    found = {place: known.get(key) for place, key in _samples(constants).items()}
    return {at: one for at, one in found.items() if one is not None and _same(constants[at], weights[one])}


def _samples(tensors: Sequence[torch.Tensor]) -> dict[int, Hashable]:
    """For the place of each large tensor, a key: equal for equal tensors, and seldom for others.

    A digest would have to read a GPU's on the host.
    """
    large = {at: one for at, one in enumerate(tensors) if one.nbytes >= _LARGE}
    keys: dict[int, Hashable] = {}
    for device in {one.device for one in large.values()}:
        own = {at: one for at, one in large.items() if one.device == device}
        rows = [as_bytes(one)[:: (one.nbytes // _SAMPLED - 1) | 1][:_SAMPLED].clone() for one in own.values()]
        for (at, one), row in zip(own.items(), torch.stack(rows).cpu().numpy(), strict=True):
            keys[at] = one.dtype, one.shape, row.tobytes()
    return keys


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(as_bytes(a), as_bytes(b))


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each stream has its own segments. In the gaps of the model's, constants would keep those reserved."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype, device=device)
    with torch.cuda.stream(_stream(current_device() if device.index is None else device.index)):
        return torch.empty(shape, dtype=dtype, device=device)
