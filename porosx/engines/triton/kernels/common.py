"""What all kernels share: the base class of fused ops, the epilogue, and load hints.

While tiles are being timed, sizes are arguments and not constants, so that layers share compiled kernels.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from porosx.engines.triton.tuning import TileTuner

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple
Size: TypeAlias = tl.tensor
"""A number that a kernel is not specialised on."""


def kernel(function: Callable[..., None]) -> Any:
    sizes = [one.name for one in inspect.signature(function).parameters.values() if one.annotation == "Size"]
    return triton.jit(function, do_not_specialize=sizes)


class Epilogue(NamedTuple):
    """The ops after a kernel's own: an activation, perhaps a residual and another activation, and a cast."""

    dtype: torch.dtype
    act1: str = ""
    act2: str = ""


@dataclass(eq=False)
class FusedOp:
    """A fused op. It is called with its operands, of any strides, and the `residual` if it has one."""

    tuner: TileTuner
    epilogue: Epilogue


def alignment(*numbers: int) -> int:
    """How many elements, up to 8, one vectorised load can take, given these sizes and strides."""
    return math.gcd(8, *numbers)


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """An image as a dense [batch, ..., channels]."""
    return tensor.movedim(1, -1).contiguous()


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
def prefetch(weight: Pointer, count: Block, hopper: tl.constexpr) -> None:
    """Have all programs together bring `count` 16-bit weights into the L2 cache."""
    if hopper:
        for line in range(tl.program_id(0) * 128, tl.cdiv(count, 64), tl.num_programs(0) * 128):
            address = (weight + tl.minimum((line + tl.arange(0, 128)) * 64, count - 1)).to(tl.int64)
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [address], tl.int32, False, 1
            )


@triton.jit
def _fast_tanh(x: Block, hopper: tl.constexpr) -> Block:
    """Good to float16's last digit."""
    if hopper:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _clamp(x: Block, low: tl.constexpr, high: tl.constexpr) -> Block:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def activate(x: Block, name: tl.constexpr, hopper: tl.constexpr) -> Block:
    if name == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif name == "relu6":
        x = _clamp(x, 0.0, 6.0)
    elif name == "hardsigmoid":
        x = _clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    elif name == "hardswish":
        x *= _clamp(x * (1 / 6) + 0.5, 0.0, 1.0)
    elif name == "sigmoid":
        x = tl.sigmoid(x)
    elif name == "tanh":
        small = x * (1 - x * x * (1 / 3))
        x = tl.where(tl.abs(x) < 0.05, small, 2 * tl.sigmoid(2 * x) - 1)
    elif name == "silu":
        x = 0.5 * x + 0.5 * x * _fast_tanh(0.5 * x, hopper)
    elif name == "gelu":  # A minimax fit, within 5e-5 of the form with erf.
        square = tl.minimum(x * x, 36.0)
        inner = x * (0.7975733 + square * (0.03691899 - square * 0.0003335073))
        x = 0.5 * x + 0.5 * x * _fast_tanh(inner, hopper)
    elif name == "gelu_tanh":
        x = 0.5 * x + 0.5 * x * _fast_tanh(x * (0.7978846 + 0.03567741 * x * x), hopper)
    return x


@triton.jit
def apply_epilogue(
    x: Block, residual: Block, act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr
) -> Block:
    x = activate(x, act1, hopper)
    if residual is not None:
        x = activate(x + residual.to(tl.float32), act2, hopper)
    return x


@triton.jit
def store_result(
    x: Block, out: Pointer, residual: Pointer, offset: Block, mask: Block,
    act1: tl.constexpr, act2: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    if residual is not None:
        x = apply_epilogue(x, tl.load(residual + offset, mask), act1, act2, hopper)
    else:
        x = activate(x, act1, hopper)
    tl.store(out + offset, x.to(out.dtype.element_ty), mask)
