"""The pointwise kernel: elementwise ops, and sums and means over the last axis, in one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from porosx.engines.triton.kernels.common import (
    Block,
    Blocks,
    FusedOp,
    Pointer,
    activate,
    kernel,
    wait_for_inputs,
)
from porosx.engines.triton.tuning import Launch, Tile

Instruction = tuple[str, int, int]
"""An op, and its operands' indices among the values: the tensors, the numbers, then earlier results."""
_LARGE_NUMEL = 2**19


@triton.constexpr_function
def _name(names: str, index: int) -> str:
    """Triton takes no strings inside a tuple."""
    return names.split(",")[index]


@triton.jit
def _apply(name: tl.constexpr, a: Block, b: Block, hopper: tl.constexpr) -> Block:
    if name == "add":
        a = a + b
    elif name == "sub":
        a = a - b
    elif name == "mul":
        a = a * b
    elif name == "div":
        a = a / b
    elif name == "maximum":
        a = tl.maximum(a, b, tl.PropagateNan.ALL)
    elif name == "minimum":
        a = tl.minimum(a, b, tl.PropagateNan.ALL)
    elif name == "leaky_relu":
        a = tl.where(a > 0, a, a * b)
    elif name == "abs":
        a = tl.abs(a)
    elif name == "exp":
        a = tl.exp(a)
    elif name == "sqrt":
        a = tl.sqrt(a)
    elif name == "rsqrt":
        a = tl.rsqrt(a)
    elif name == "erf":
        a = tl.erf(a)
    elif name == "float16":
        a = a.to(tl.float16).to(tl.float32)
    elif name == "bfloat16":
        a = a.to(tl.bfloat16).to(tl.float32)
    else:
        a = activate(a, name, hopper)
    return a


@kernel
def _pointwise(
    tensors: Blocks, numbers: Blocks, out: Pointer,
    sizes: tl.constexpr, strides: tl.constexpr, names: tl.constexpr, places: tl.constexpr,
    rows: tl.constexpr, length: tl.constexpr, tile_r: tl.constexpr, tile_c: tl.constexpr,
    hopper: tl.constexpr,
) -> None:  # fmt: skip
    """`sizes` are the axes outside a row, from the innermost. A tensor's `strides` begin with the row's."""
    row, column = tl.program_id(0) * tile_r + tl.arange(0, tile_r)[:, None], tl.arange(0, tile_c)[None, :]
    valid = (row < rows) & (column < length)
    wait_for_inputs(hopper)
    values: Blocks = ()
    for index in tl.static_range(len(tensors)):
        offset, rest = column * strides[index][0] + row * 0, row
        for axis in tl.static_range(len(sizes)):
            offset += rest % sizes[axis] * strides[index][axis + 1]
            rest //= sizes[axis]
        values += (tl.load(tensors[index] + offset, valid, 0.0).to(tl.float32),)
    for index in tl.static_range(len(numbers)):
        values += (tl.zeros((tile_r, tile_c), tl.float32) + numbers[index],)
    for index in tl.static_range(len(places)):
        a, b = values[places[index][0]], values[places[index][1]]
        if _name(names, index) == "sum":
            values += (tl.broadcast_to(tl.sum(tl.where(valid, a, 0.0), 1)[:, None], (tile_r, tile_c)),)
        else:
            values += (_apply(_name(names, index), a, b, hopper),)
    tl.store(out + (row * length + column), values[len(values) - 1].to(out.dtype.element_ty), valid)


@dataclass(eq=False)
class Pointwise(FusedOp):
    code: tuple[Instruction, ...]
    numbers: tuple[float, ...]

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        tensors = torch.broadcast_tensors(*operands)
        shape, sums = tensors[0].shape, any(name == "sum" for name, _, _ in self.code)
        # The result is laid out like the largest operand, so that channels stay last.
        leader = tensors[max(range(len(operands)), key=lambda index: operands[index].numel())]
        order = sorted(range(len(shape)), key=lambda axis: axis if sums else -leader.stride(axis))
        out = torch.empty_permuted(shape, order, dtype=self.epilogue.dtype, device=leader.device)
        axes = [(shape[axis], [one.stride(axis) for one in tensors]) for axis in reversed(order)]
        if not sums:
            (size, steps), *outer = _coalesced(axes) or [(1, [0] * len(tensors))]
            vec = math.gcd(8, size)
            axes = [(vec, steps), (size // vec, [step * vec for step in steps]), *outer]
        axes[1:] = _coalesced(axes[1:])
        length, *sizes = (size for size, _ in axes)
        strides = zip(*(steps for _, steps in axes), strict=True)
        rows, padded = out.numel() // length, triton.next_power_of_2(length)
        names, places = ",".join(one[0] for one in self.code), tuple(one[1:] for one in self.code)
        constants = (tuple(sizes), tuple(strides), names, places, rows, length)

        def launch(tile: Tile) -> Launch:
            arguments = (tuple(tensors), self.numbers, out, *constants, tile[0], padded)
            return Launch(_pointwise, math.ceil(rows / tile[0]), arguments, {"num_warps": tile[1]})

        def tiles() -> list[Tile]:
            elements, warps = (2048, 4) if out.numel() > _LARGE_NUMEL else (512, 2)
            return [(max(1, elements // padded), min(16, max(warps, padded // 512)))]

        self.tuner.run(("formula", rows, length), tiles, launch)
        return out


def _coalesced(axes: Sequence[tuple[int, list[int]]]) -> list[tuple[int, list[int]]]:
    """Sizes and each tensor's strides, innermost first, with axes coalesced where all tensors allow."""
    merged: list[tuple[int, list[int]]] = []
    for size, steps in axes:
        if merged and steps == [step * merged[-1][0] for step in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, steps))
    return merged
