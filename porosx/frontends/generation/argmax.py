"""The end of a decode step in two Triton kernels. ATen takes seven, and gives a whole row to one block."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from porosx.cuda import kernels
from porosx.engines.triton.compiler import KernelCompiler, run_time_arguments
from porosx.engines.triton.kernels.common import Pointer, Size, kernel
from porosx.engines.triton.plan import Target
from porosx.engines.triton.recorder import Launch
from porosx.errors import EngineError
from porosx.utils.compat import raw_stream

if TYPE_CHECKING:
    from porosx.frontends.generation.sampling import State

PART = 1024
"""The scores that one program searches."""


@kernel
def _best_of_parts(
    scores: Pointer, overwrite: Pointer, best: Pointer, counters: Pointer,
    vocabulary: tl.constexpr, parts: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """A score and its token become one integer, which orders as `torch.argmax` does: NaN and ties too."""
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    token = part * tile + tl.arange(0, tile)
    x = tl.load(scores + (row.to(tl.int64) * vocabulary + token), token < vocabulary, float("-inf"))
    if overwrite is not None:
        value = tl.load(overwrite + token, token < vocabulary, float("-inf"))
        x = tl.where(value == value, value, x)
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    rank = tl.where(size > 0x7F800000, 0x7FFFFFFF, tl.where(bits < 0, -size, size))
    tl.store(best + tl.program_id(0), tl.max((rank.to(tl.int64) << 32) + (0x7FFFFFFF - token), 0))
    if part == 0:
        tl.store(counters + 4 + row, tl.load(counters + 4 + row) + 1)
    if tl.program_id(0) == 0:
        tl.store(counters + tl.arange(0, 4), tl.load(counters + tl.arange(0, 4)) + 1)


@kernel
def _append_best(
    best: Pointer, counters: Pointer, tokens: Pointer, sequences: Pointer, columns: Size,
    done: Pointer, is_end: Pointer, pad: Pointer, parts: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    row, part = tl.program_id(0), tl.arange(0, tile)
    token = 0x7FFFFFFF - (tl.max(tl.load(best + row * parts + tl.minimum(part, parts - 1)), 0) & 0x7FFFFFFF)
    if pad is not None:
        was_done = tl.load(done + row)
        if is_end is not None:
            tl.store(done + row, was_done | tl.load(is_end + token))
        token = tl.where(was_done != 0, tl.load(pad), token)
    tl.store(tokens + row, token)
    tl.store(sequences + (row.to(tl.int64) * columns + tl.load(counters + 2) - 1), token)


def launches(
    state: State, scores: Tensor, overwrite: Tensor | None, best: Tensor, ends: Sequence[Tensor | None]
) -> list[Launch]:
    """`scores` are contiguous floats, and `best` has an int64 for each `PART` of a row of them.

    `overwrite` replaces scores where it is not NaN. `ends` are the sampler's `done`, `is_end` and `pad`.
    """
    (batch, vocabulary), parts = scores.shape, best.shape[1]
    first = (scores, overwrite, best, state.counters, vocabulary, parts, PART)
    second = (best, state.counters, state.tokens, state.sequences, state.sequences.stride(0), *ends, parts)
    return [
        Launch(_best_of_parts, batch * parts, first, 4, 1, True, None),
        Launch(_append_best, batch, (*second, triton.next_power_of_2(parts)), 1, 1, True, None),
    ]


@functools.cache
def _compiler(device: torch.device) -> KernelCompiler:
    return KernelCompiler(Target.of(device))


def run(work: Sequence[Launch], device: torch.device) -> None:
    """Slow on the host, and so for a CUDA graph to record. If it raises `EngineError`, nothing has run."""
    bound = []
    for launch, built in _compiler(device).compile(work).items():
        if isinstance(built, str):
            raise EngineError(built)
        given = [one.data_ptr() if isinstance(one, Tensor) else one for one in run_time_arguments(launch)]
        function = kernels.load(device.index, built.cubin, built.name, built.shared_bytes)
        grid = (launch.programs, built.threads, built.shared_bytes)
        bound.append(
            kernels.BoundKernel(function, *grid, False, given + [0] * (built.parameters - len(given)))
        )
    for one in bound:
        one(raw_stream(device.index))
