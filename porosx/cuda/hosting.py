"""Copy weights to the host in other threads, while this one is busy with Python or a builder."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from porosx.cuda import driver
from porosx.ir.aliasing import as_bytes, fills_storage

_THREADS, _PAGE, _SMALL = 4, 4096, 1 << 18
Pair = tuple[torch.Tensor, torch.Tensor]
_under_way: dict[Hashable, Future[torch.Tensor]] = {}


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

    def copy(tensor: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """New pages take longer than the copy. Faulted in first, they hold up no other call of the driver."""
        if target.nbytes >= _SMALL:
            as_bytes(target)[::_PAGE].numpy().fill(0)
        with torch.cuda.device(device), torch.cuda.stream(stream):
            driver.ignore_other_captures()
            return target.copy_(tensor.detach())

    ordered = sorted(plain.values(), key=lambda one: -one.nbytes)
    try:
        with ThreadPoolExecutor(_THREADS, "porosx-hosting") as threads:
            copies = [(one, threads.submit(copy, one, _on_host_like(one))) for one in ordered]
            _under_way.update((_bytes_of(one), future) for one, future in copies)
            yield pairs
    finally:
        for one in ordered:
            _under_way.pop(_bytes_of(one), None)
        driver.return_stream(stream)
    pairs += ((one, future.result()) for one, future in copies)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.cpu()`, which nothing may write to. It is the copy that `hosting` makes, if there is one."""
    future = _under_way.get(_bytes_of(tensor)) if _under_way and fills_storage(tensor) else None
    return future.result().view(tensor.shape) if future else tensor.cpu()


def _bytes_of(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.nbytes, tensor.dtype


def _on_host_like(tensor: torch.Tensor) -> torch.Tensor:
    """In the caller's thread. The heaps of other threads would keep the memory once it is freed."""
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
