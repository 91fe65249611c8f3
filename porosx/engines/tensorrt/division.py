"""Division with a remainder, which TensorRT has only in part."""

from __future__ import annotations

from typing import TYPE_CHECKING

from porosx.engines.tensorrt.value import Operand, Value

if TYPE_CHECKING:
    from porosx.engines.tensorrt.network import Network


def divmod(net: Network, a: Operand, b: Operand, floor: bool) -> tuple[Value, Value]:
    """Layers of the result that is not used are dropped when the engine is built."""
    x, y = net.promote(a, b)
    if floor and x.is_number and y.is_number and not x.is_floating_point:
        quotient = net.elementwise("FLOOR_DIV", x, y)
        return quotient, x - quotient * y
    dtype = x.dtype
    if x.is_floating_point:
        x, y = x.widened(), y.widened()
        quotient = net.trunc(x / y)
        remainder = net.where(quotient.eq(0), x, x - quotient * y)  # 0 * inf is not 0.
    else:
        quotient = net.elementwise("DIV", x, y)
        remainder = x - quotient * y
    if floor:
        behind = ((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0))
        quotient, remainder = (
            net.where(behind, quotient - 1, quotient),
            net.where(behind, remainder + y, remainder),
        )
    return quotient.to(dtype), remainder.to(dtype)
