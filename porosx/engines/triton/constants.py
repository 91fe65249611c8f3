"""One copy on a GPU of each large constant, however many plans have it, as prefill and decode do."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable

import torch
import xxhash

from porosx.cuda import driver
from porosx.ir.aliasing import as_bytes
from porosx.utils.compat import current_device

_stream = functools.cache(driver.take_stream)
_LARGE = 1 << 16  # bytes
_loaded: weakref.WeakValueDictionary[Hashable, torch.Tensor] = weakref.WeakValueDictionary()


def load(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A constant of the host's on `device`. Nothing may write to it."""
    if constant.nbytes < _LARGE or device.type == "meta":
        return _copy(constant, device)
    key = (device, constant.dtype, constant.shape, xxhash.xxh3_128_digest(as_bytes(constant).numpy().data))
    if (found := _loaded.get(key)) is None:
        found = _loaded[key] = _copy(constant, device)
    return found


def _copy(constant: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Each stream has its own segments. In the gaps of the model's, constants would keep those reserved."""
    if device.type != "cuda":
        return constant.to(device, copy=True)
    stream = _stream(current_device() if device.index is None else device.index)
    stream.wait_stream(torch.cuda.current_stream(device))  # A plan that has gone may still be running.
    with torch.cuda.stream(stream):
        return constant.to(device)
