"""One copy on a GPU of each large constant, however many plans have it, as prefill and decode do."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
import xxhash

from porosx.ir.aliasing import as_bytes

_LARGE = 1 << 16  # bytes
_loaded: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


def load(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A constant of the host's on `device`. Nothing may write to it."""
    if constant.nbytes < _LARGE or device.type == "meta":
        return constant.to(device, copy=True)
    key = (device, constant.dtype, constant.shape, xxhash.xxh3_128_digest(as_bytes(constant).numpy().data))
    if (found := _loaded.get(key)) is None:
        found = _loaded[key] = constant.to(device, copy=True)
    return found
