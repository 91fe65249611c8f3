"""The tile sizes that are worth timing for a matrix product."""

from __future__ import annotations

import math

import triton

from porosx.engines.triton.tuning import Tile

THREADS, BULK, PERSISTENT = range(3)
"""What moves a tile: the threads, or the copy engine, in a program for each tile or for each processor."""
TRIED = 7

# Rows, filters, depth, shares of the depth, warps, stages of the pipeline, and the mover.
_TILES: list[Tile] = [
    (16, 16, 64, 4, 4, 4, THREADS),
    (16, 32, 64, 4, 4, 4, THREADS),
    (32, 32, 64, 4, 4, 3, THREADS),
    (16, 32, 128, 1, 4, 4, THREADS),
    (32, 32, 128, 1, 4, 4, THREADS),
    (64, 16, 128, 1, 4, 4, THREADS),
    (64, 32, 128, 1, 4, 4, THREADS),
    (64, 32, 64, 1, 4, 3, THREADS),
    (64, 64, 128, 1, 4, 4, THREADS),
    (64, 64, 64, 1, 4, 3, THREADS),
    (64, 128, 64, 1, 4, 3, THREADS),
    (128, 16, 32, 1, 4, 3, THREADS),
    (128, 32, 32, 1, 4, 3, THREADS),
    (128, 64, 32, 1, 4, 3, THREADS),
    (128, 64, 64, 1, 4, 4, THREADS),
    (128, 128, 32, 1, 8, 3, THREADS),
    (128, 128, 64, 1, 8, 4, THREADS),
    (128, 128, 64, 1, 4, 3, THREADS),
    (256, 64, 64, 1, 8, 3, THREADS),
    (128, 256, 64, 1, 8, 3, THREADS),
    (64, 32, 128, 1, 4, 6, BULK),
    (64, 64, 128, 1, 4, 5, BULK),
    (64, 128, 64, 1, 4, 4, BULK),
    (128, 64, 64, 1, 4, 3, BULK),
    (128, 128, 64, 1, 4, 3, BULK),
    (128, 128, 64, 1, 8, 5, PERSISTENT),
    (128, 256, 64, 1, 8, 4, BULK),
    (128, 256, 64, 1, 8, 3, PERSISTENT),
    (256, 128, 64, 1, 8, 4, BULK),
    (64, 64, 64, 1, 4, 3, BULK),
]


def for_product(parts: int, rows: int, filters: int, depth: int, processors: int, bulk: bool) -> list[Tile]:
    def fitted(tile: Tile) -> Tile:
        m, n, k, split, warps, stages, mover = tile
        k = min(k, max(16, triton.next_power_of_2(depth)))
        return m, n, k, split, warps, 1 if depth <= k and mover == THREADS else stages, mover

    def cycles(tile: Tile) -> float:
        """A rough guess at what the busiest processor takes to load, multiply and store."""
        m, n, k, split, _, _, mover = tile
        waves = math.ceil(parts * math.ceil(rows / m) * math.ceil(filters / n) / processors)
        padded = math.ceil(depth / (k * split)) * k * split
        step = ((m + n) / 32 + m * n / 4096) * (1 if mover == THREADS else 0.8)
        return waves * (padded * step + m * n / 8 + 100)

    fitting = (tile for tile in _TILES if (bulk or tile[-1] == THREADS) and (tile[3] == 1 or depth >= 256))
    return sorted(dict.fromkeys(map(fitted, fitting)), key=cycles)[:TRIED]
