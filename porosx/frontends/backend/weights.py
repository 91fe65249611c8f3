"""Tell whether weights still hold the values that were built into an engine."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
import xxhash

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Fingerprint:
    """The values of some tensors, now. Equal fingerprints mean equal bits.

    It reads every value, because version counters miss writes through `.data` or NumPy and the statistics
    that batch norm updates. Host memory is hashed; GPU memory is copied, and compared there.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        digest = xxhash.xxh3_128()
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for tensor in tensors:
            if not tensor.is_cpu:
                groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
            elif tensor.numel():
                dense = tensor.contiguous()
                digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        self._digest = digest.digest()
        with torch.no_grad():
            self._copies = [_bits(group) for group in groups.values()]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fingerprint) or self._digest != other._digest:
            return False
        return len(self._copies) == len(other._copies) and all(map(torch.equal, self._copies, other._copies))


def _bits(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One new tensor with all their values, as integers so that NaN equals itself."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    if len(tensors) == 1:  # Then it is a view.
        flat = flat.clone()
    return flat.view(_INTEGERS.get(flat.element_size(), torch.int64))
