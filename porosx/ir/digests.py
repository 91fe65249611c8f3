"""Digests of tensors, taken where they lie, so that a GPU's weights need not cross to the host."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
import xxhash

_ROW_BYTES, _BATCH_BYTES = 4096, 16 << 20
Piece = tuple[int, torch.Tensor]


def on_device(runs: Sequence[torch.Tensor]) -> list[bytes]:
    """A digest of each vector of bytes, which tells it from others of its length.

    Each row of 32-bit words becomes its product with a random 64-bit key, which the host hashes further.
    Two rows that differ have the same product with a probability of at most 2⁻³².
    """
    hashes = [xxhash.xxh3_128() for _ in runs]
    for device in {run.device for run in runs}:
        key, zeros = _key().to(device), torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=device)
        for batch in _batches(one for one in enumerate(runs) if one[1].device == device):
            padded = [one for _, piece in batch for one in (piece, zeros[: -len(piece) % _ROW_BYTES])]
            sums = (torch.cat(padded).view(torch.int32).view(-1, len(key)) * key).sum(1).cpu().numpy()
            for index, piece in batch:
                rows = -(-len(piece) // _ROW_BYTES)
                hashes[index].update(sums[:rows].data)
                sums = sums[rows:]
    return [one.digest() for one in hashes]


def _batches(runs: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Short runs together, and long ones in pieces."""
    batch, size = [], 0
    for index, run in runs:
        for piece in run.split(_BATCH_BYTES):
            batch.append((index, piece))
            if (size := size + len(piece)) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if size:
        yield batch


@functools.cache
def _key() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_ROW_BYTES // 4,), generator=generator, device="cpu")
