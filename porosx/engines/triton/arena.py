"""Memory planning: give each buffer an offset, so that those alive together do not overlap."""

from __future__ import annotations

from typing import NamedTuple

_ALIGNMENT = 256


class Lifetime(NamedTuple):
    first: int
    last: int
    """Steps, both included."""
    size: int


def place(buffers: dict[int, Lifetime]) -> tuple[dict[int, int], int]:
    """Each buffer's offset, and the size of the arena. The largest go first, each in the lowest gap."""
    offsets: dict[int, int] = {}
    alive: dict[int, list[tuple[int, int]]] = {}
    total = 0
    for buffer, (first, last, size) in sorted(buffers.items(), key=lambda item: -item[1].size):
        size, start = -(-size // _ALIGNMENT) * _ALIGNMENT, 0
        for begin, end in sorted({span for step in range(first, last + 1) for span in alive.get(step, ())}):
            if start + size <= begin:
                break
            start = max(start, end)
        offsets[buffer], total = start, max(total, start + size)
        for step in range(first, last + 1):
            alive.setdefault(step, []).append((start, start + size))
    return offsets, total
