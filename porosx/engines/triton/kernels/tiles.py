"""The GEMM's tile configurations, and the cost model that picks which of them to time."""

from __future__ import annotations

import math

import triton

from porosx.engines.triton.tuning import Tile

POINTERS, TMA, TMA_PERSISTENT = range(3)
"""How tiles load: by pointers, by TMA, or by TMA in a persistent kernel. Saved files hold these numbers."""
MAX_CANDIDATES = 7

# M, N, K, split-K, warps, pipeline stages, and the load mode.
_TILES: list[Tile] = [
    (16, 16, 64, 4, 4, 4, POINTERS),
    (16, 32, 64, 4, 4, 4, POINTERS),
    (32, 32, 64, 4, 4, 3, POINTERS),
    (16, 32, 128, 1, 4, 4, POINTERS),
    (32, 32, 128, 1, 4, 4, POINTERS),
    (64, 16, 128, 1, 4, 4, POINTERS),
    (64, 32, 128, 1, 4, 4, POINTERS),
    (64, 32, 64, 1, 4, 3, POINTERS),
    (64, 64, 128, 1, 4, 4, POINTERS),
    (64, 64, 64, 1, 4, 3, POINTERS),
    (64, 128, 64, 1, 4, 3, POINTERS),
    (128, 16, 32, 1, 4, 3, POINTERS),
    (128, 32, 32, 1, 4, 3, POINTERS),
    (128, 64, 32, 1, 4, 3, POINTERS),
    (128, 64, 64, 1, 4, 4, POINTERS),
    (128, 128, 32, 1, 8, 3, POINTERS),
    (128, 128, 64, 1, 8, 4, POINTERS),
    (128, 128, 64, 1, 4, 3, POINTERS),
    (256, 64, 64, 1, 8, 3, POINTERS),
    (128, 256, 64, 1, 8, 3, POINTERS),
    (64, 32, 128, 1, 4, 6, TMA),
    (64, 64, 128, 1, 4, 5, TMA),
    (64, 128, 64, 1, 4, 4, TMA),
    (128, 64, 64, 1, 4, 3, TMA),
    (128, 128, 64, 1, 4, 3, TMA),
    (128, 128, 64, 1, 8, 5, TMA_PERSISTENT),
    (128, 256, 64, 1, 8, 4, TMA),
    (128, 256, 64, 1, 8, 3, TMA_PERSISTENT),
    (256, 128, 64, 1, 8, 4, TMA),
    (64, 64, 64, 1, 4, 3, TMA),
]


def for_gemm(parts: int, rows: int, filters: int, depth: int, sm_count: int, use_tma: bool) -> list[Tile]:
    def fitted(tile: Tile) -> Tile:
        m, n, k, split_k, warps, stages, load_mode = tile
        k = min(k, max(16, triton.next_power_of_2(depth)))
        return m, n, k, split_k, warps, 1 if depth <= k and load_mode == POINTERS else stages, load_mode

    def cycles(tile: Tile) -> float:
        """A rough guess at what the busiest SM takes to load, multiply and store."""
        m, n, k, split_k, _, _, load_mode = tile
        waves = math.ceil(parts * math.ceil(rows / m) * math.ceil(filters / n) / sm_count)
        padded = math.ceil(depth / (k * split_k)) * k * split_k
        step = ((m + n) / 32 + m * n / 4096) * (1 if load_mode == POINTERS else 0.8)
        return waves * (padded * step + m * n / 8 + 100)

    usable = (tile for tile in _TILES if (use_tma or tile[-1] == POINTERS) and (tile[3] == 1 or depth >= 256))
    return sorted(dict.fromkeys(map(fitted, usable)), key=cycles)[:MAX_CANDIDATES]
