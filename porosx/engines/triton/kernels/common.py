"""What all kernels share: the base class of fused ops, and hints for loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.recorder import empty
from porosx.engines.triton.symbolic import Int, factor

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple
Size: TypeAlias = tl.tensor
"""An argument while tiles are timed, so that layers share compiled kernels, and then a constant, if fixed."""
Tile = tuple[int, ...]
kernel: Callable[[Callable[..., None]], Any] = triton.jit


@dataclass(eq=False)
class FusedOp:
    """It is called with a `Recorder` and meta tensors of any strides, and records its launches.

    After its own operands come the keywords `extras`, which are the epilogue's, and `out`, where the result
    is wanted if anywhere. It returns the result, which is `out` unless that does not suit it.
    """

    epilogue: Epilogue

    def __str__(self) -> str:
        return type(self).__name__  # A dataclass would print its weights.

    def ending_in(self, epilogue: Epilogue) -> FusedOp:
        self.epilogue = epilogue
        return self

    def operands(
        self,
        shape: Sequence[int],
        order: Sequence[int] | None,
        extras: Sequence[torch.Tensor],
        out: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        """The result, and the epilogue's operands broadcast to it."""
        out = empty(shape, self.epilogue.dtype, order) if out is None else out
        return [out, *(one.expand(*shape) if shape else one for one in extras)]


def channels_last(ndim: int) -> list[int]:
    """The order of an image's axes in memory."""
    return [0, *range(2, ndim), 1]


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def alignment(*numbers: Int, most: int = 8) -> int:
    """How many elements, up to `most`, one vectorised load can take, given these sizes and strides."""
    return math.gcd(most, *map(factor, numbers))


@triton.jit
def multiple(size: Block, of: tl.constexpr) -> Block:
    """The same number, in a form from which the compiler learns that it can vectorise loads."""
    return size // of * of


@triton.jit
def wait_for_inputs(hopper: tl.constexpr) -> None:
    """With dependent launch a kernel starts while the last still runs: before this, touch only constants."""
    if hopper:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_next(hopper: tl.constexpr) -> None:
    """Let the next kernel load its constants before this one has its inputs."""
    if hopper:
        gdc_launch_dependents()


@triton.jit
def prefetch_lines(pointers: Pointer, hopper: tl.constexpr) -> None:
    """Bring the 128 bytes around each address into the L2 cache."""
    if hopper:
        address = pointers.to(tl.int64)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [address], tl.int32, False, 1
        )


@triton.jit
def prefetch(weight: Pointer, count: Block, hopper: tl.constexpr) -> None:
    """Have all programs together bring `count` 16-bit weights into the L2 cache."""
    if hopper:
        for line in range(tl.program_id(0) * 128, tl.cdiv(count, 64), tl.num_programs(0) * 128):
            prefetch_lines(weight + tl.minimum((line + tl.arange(0, 128)) * 64, count - 1), hopper)


@triton.jit
def split_across(steps: Block, splits: tl.constexpr) -> tuple[Block, Block, Block, Block]:
    """Split-K across programs: this one's tile, which partial sum of it, and that sum's range of steps.

    The sums of row `m` are stored as the rows from `m * splits` on, and the first has the bias.
    """
    if splits == 1:
        return tl.program_id(0), 0, 0, steps
    else:
        tile, part = tl.program_id(0) // splits, tl.program_id(0) % splits
        return tile, part, part * steps // splits, (part + 1) * steps // splits


@triton.jit
def zero_sums(shape: tl.constexpr, factor: tl.constexpr) -> Block:
    return tl.zeros(shape, tl.int32 if factor == tl.int8 else tl.float32)


@triton.jit
def as_factor(x: Block, dtype: tl.constexpr) -> Block:
    """Tensor cores cut float32 off at TF32's digits. That error is all of one sign, so round first."""
    if dtype == tl.float32:
        x = x.to(tl.float32)
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(tl.abs(x) < 3e38, rounded, x)
    else:
        return x.to(dtype)
