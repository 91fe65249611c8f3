"""Copy weights to the host in other threads, while this one is busy with Python or a builder."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from porosx.cuda import driver
from porosx.ir.aliasing import as_bytes, fills_storage

_THREADS, _PAGE, _SMALL = 4, 4096, 1 << 18
Pair = tuple[torch.Tensor, torch.Tensor]


@contextlib.contextmanager
def hosting(tensors: Iterable[torch.Tensor], device: torch.device) -> Iterator[list[Pair]]:
    """After the block, which must not write them, the list has a GPU's plain tensors, each with its copy."""
    pairs: list[Pair] = []
    plain = {id(one): one for one in tensors if one.is_cuda and one.device == device and fills_storage(one)}
    if not plain:
        yield pairs
        return
    stream = driver.take_stream(device.index)
    stream.wait_stream(torch.cuda.current_stream(device))

    def copy(batch: list[torch.Tensor]) -> list[Pair]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            driver.ignore_other_captures()
            return list(zip(batch, map(_on_host, batch), strict=True))

    ordered = sorted(plain.values(), key=lambda one: -one.nbytes)
    try:
        with ThreadPoolExecutor(_THREADS, "porosx-hosting") as threads:
            batches = threads.map(copy, [ordered[first::_THREADS] for first in range(_THREADS)])
            yield pairs
    finally:
        driver.return_stream(stream)
    pairs += itertools.chain(*batches)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """New pages take longer than the copy. Faulted in first, they do not hold up the driver's other calls."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if copy.nbytes >= _SMALL:
        as_bytes(copy)[::_PAGE].numpy().fill(0)
    return copy.copy_(tensor.detach())
