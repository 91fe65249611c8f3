"""The activation functions, in the forms that are fastest within a 16-bit type's accuracy."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _fast_tanh(x: tl.tensor, hopper: tl.constexpr) -> tl.tensor:
    """Good to float16's last digit."""
    if hopper:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def activate(x: tl.tensor, name: tl.constexpr, hopper: tl.constexpr) -> tl.tensor:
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
