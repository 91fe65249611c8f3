"""The largest sizes that generation's programs are compiled for."""

from __future__ import annotations

from typing import NamedTuple

import torch

LONGEST = 1 << 20
DECODE_BATCH = 16
"""The Triton engine's decode kernels take no more. A larger batch decodes in the general step."""
_MOST_ELEMENTS = (1 << 30) - 1
"""Of a tensor that its kernels take."""


class Limits(NamedTuple):
    batch: int
    chunk: int
    """A longer prompt goes in parts, which bounds attention's scores and skips most of the masked ones."""
    rows: int
    source: int
    """The length of an encoder's states."""
    kept: int = LONGEST
    """The most tokens of a part that get logits."""


UNBOUNDED = Limits(1 << 12, 256, LONGEST, LONGEST)
"""No engine on a CPU allocates by these bounds."""
BOUNDED = {"cuda": Limits(DECODE_BATCH, 1024, 1 << 15, 2048)}
"""By type of device. There porosx runs the token loop itself, and compiles again for a call past these."""


def limits_for(
    device: torch.device, vocabulary: int, width: int, batch: int = 1, rows: int = 1, source: int = 1
) -> Limits:
    """Limits that hold a call of these sizes. `width` is the most elements that a token has in a buffer."""
    if (least := BOUNDED.get(device.type)) is None:
        return UNBOUNDED
    kept = min(least.chunk, round_down(_MOST_ELEMENTS // (least.batch * vocabulary)))

    def most_rows(batch: int) -> int:
        return min(least.rows, _MOST_ELEMENTS // (batch * width))

    batch = max(round_up(batch), least.batch if rows <= most_rows(least.batch) else 2)
    rows = most_rows(batch) if rows <= most_rows(batch) else 2 * round_up(rows)
    chunk, kept = (chunk_for(batch, size, least.batch) for size in (least.chunk, kept))
    return Limits(batch, chunk, rows, max(least.source, round_up(source)), kept)


def chunk_for(batch: int, chunk: int, usual_batch: int) -> int:
    """A larger batch than usual goes in shorter parts."""
    return max(2, chunk * usual_batch // round_up(batch)) if batch > usual_batch else chunk


def round_up(size: int) -> int:
    return 1 << (size - 1).bit_length()


def round_down(size: int) -> int:
    return 1 << size.bit_length() - 1
