"""Converting and comparing 8-bit integers, on which a shallow 8-bit layer spends most of its time."""

from __future__ import annotations

import triton
import triton.language as tl

NO_FRACTION = 3 * 2**22
"""A float32 near it is a whole number, so adding it rounds, with ties to even."""
_NO_FRACTION = tl.constexpr(NO_FRACTION)
_PACK = tl.constexpr("""{
    .reg .s32 a, b, both;
    cvt.rni.s32.f32 a, $1;
    cvt.rni.s32.f32 b, $2;
    cvt.pack.sat.s8.s32.b32 both, b, a, 0;
    cvt.u16.u32 $0, both;
}""")
"""ptxas makes one instruction of it."""
_MAXIMA = tl.constexpr("""{
    .reg .b32 a, b, odd, even;
    max.s16x2 odd, $1, $2;
    shl.b32 a, $1, 8;
    shl.b32 b, $2, 8;
    max.s16x2 even, a, b;
    prmt.b32 $0, odd, even, 0x3715;
}""")
"""Of four pairs of bytes. The upper byte of the larger half is the larger upper byte."""


@triton.jit
def beside(integers: tl.tensor, acc: tl.tensor, hopper: tl.constexpr) -> tl.tensor:
    """As float32. An op that takes `acc` too has Triton move them to its layout as bytes, not as floats."""
    if hopper:
        operands = [integers.to(tl.int32), acc]
        return tl.inline_asm_elementwise("cvt.rn.f32.s32 $0, $1;", "=f,r,f", operands, tl.float32, True, 1)
    else:
        return integers.to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor, hopper: tl.constexpr) -> tl.tensor:
    """It keeps NaN, and takes bytes four at a time."""
    if hopper and a.dtype == tl.int8:
        return tl.inline_asm_elementwise(_MAXIMA, "=r,r,r", [a, b], tl.int8, True, 4)
    else:
        return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def to_int8(
    x: tl.tensor, low: tl.constexpr, high: tl.constexpr, shift: tl.constexpr, in_pairs: tl.constexpr
) -> tl.tensor:
    """The nearest whole number from `low` to `high`, plus `shift`.

    Hopper converts `in_pairs`, which gains only where the two are stored side by side.
    """
    odd: tl.constexpr = shift & 1  # Added before rounding, it would move the ties.
    if in_pairs and odd == 0:
        if shift != 0:
            x += shift
        if low + shift > -128:
            x = tl.maximum(x, (low + shift) * 1.0)
        if high + shift < 127:
            x = tl.minimum(x, (high + shift) * 1.0)
        return tl.inline_asm_elementwise(_PACK, "=h,f,f", [x], tl.int8, True, 2)
    else:
        zero: tl.constexpr = (_NO_FRACTION + shift - odd) * 1.0
        whole = tl.minimum(tl.maximum(x + zero, zero + low), zero + high)
        return (whole.to(tl.int32, bitcast=True) + odd).to(tl.int8)
