"""Division with a remainder, which TensorRT has only in part."""

from __future__ import annotations

from typing import TYPE_CHECKING

from porosx.engines.tensorrt.value import Operand, Value

if TYPE_CHECKING:
    from porosx.engines.tensorrt.network import Network


def divmod(net: Network, a: Operand, b: Operand, floor: bool) -> tuple[Value, Value]:
    """Layers of the result that is not used are dropped when the engine is built."""
    x, y = net.promote(a, b)
    if x.is_floating_point:
        quotient, remainder = _of_floats(net, x.widened(), y.widened(), floor)
        return quotient.to(x.dtype), remainder.to(x.dtype)
    if floor and x.is_number and y.is_number:
        quotient = x if b == 1 else net.elementwise("FLOOR_DIV", x, y)
        return quotient, x - quotient * y
    quotient = net.elementwise("DIV", x, y)
    remainder = x - quotient * y
    return _stepped_back(net, quotient, remainder, y) if floor else (quotient, remainder)


def _of_floats(net: Network, x: Value, y: Value, floor: bool) -> tuple[Value, Value]:
    # x / y is rounded, so it can be off by one, or by more where it is large: 1.0 // 0.1 is 9, not 10.
    # The remainder is exact, and a second round divides out what the first left.
    quotient, remainder = _reduced(net, x, y)
    correction, remainder = _reduced(net, remainder, y)
    quotient = net.where(y.eq(0), quotient, quotient + correction)
    if floor:
        return _stepped_back(net, quotient, remainder, y)
    over = _opposite(remainder, x)
    step = net.where(_opposite(x, y), -1.0, 1.0)
    return net.where(over, quotient - step, quotient), net.where(over, remainder + step * y, remainder)


def _reduced(net: Network, x: Value, y: Value) -> tuple[Value, Value]:
    quotient = net.trunc(x / y)
    return quotient, net.where(quotient.eq(0), x, residual(x, quotient, y))  # 0 * inf is not 0.


def _stepped_back(net: Network, quotient: Value, remainder: Value, y: Value) -> tuple[Value, Value]:
    """With a remainder that has the sign of the divisor."""
    over = _opposite(remainder, y)
    return net.where(over, quotient - 1, quotient), net.where(over, remainder + y, remainder)


def _opposite(a: Value, b: Value) -> Value:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def residual(x: Value, quotient: Value, y: Value) -> Value:
    """`x - quotient * y` in float32, without the rounding of the product (Dekker's method)."""
    for one in _halves(quotient):
        for other in _halves(y):
            x = x - one * other
    return x


def _halves(x: Value) -> tuple[Value, Value]:
    """Two parts of 12 bits each, whose products are exact."""
    shifted = x * (2**12 + 1)
    high = shifted - (shifted - x)
    return high, x - high


def rounded_quotient(net: Network, x: Value, y: Value) -> Value:
    """`x / y` in float32, to the last bit, for results that are cut to whole numbers afterwards."""
    quotient = x / y
    correction = residual(x, quotient, y) / y
    return net.where(abs(correction) < abs(quotient), quotient + correction, quotient)
