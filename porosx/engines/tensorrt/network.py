"""`Network`: what a converter builds with. Broadcasting and type promotion are PyTorch's."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from porosx.engines.tensorrt.precision import DROPPED_BY_TF32, nearest_tf32
from porosx.engines.tensorrt.shape_ops import ShapeOps, product
from porosx.engines.tensorrt.value import HALVES, Operand, Size, Value

_ON_BOOLEANS = {"SUM": "OR", "MAX": "OR", "PROD": "AND", "MIN": "AND"}
_NEUTRAL = (("SUM", 0), ("SUB", 0), ("PROD", 1), ("DIV", 1))
_IN_TORCH: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "EQUAL": torch.eq,
    "LESS": torch.lt,
    "GREATER": torch.gt,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
}
_COMPARISONS = ("EQUAL", "LESS", "GREATER")
_ARITHMETIC = ("SUM", "SUB", "PROD", "DIV", "POW")


class Network(ShapeOps):
    """Operations are named by strings, which are the members of TensorRT's enums: `net.unary("EXP", x)`."""

    def elementwise(self, operation: str, a: Operand, b: Operand) -> Value:
        """An `ElementWiseOperation` in the operands' common type."""
        dtype = working = self.result_type(a, b)
        if isinstance(a, Value) and dtype != torch.bool and (operation, b) in _NEUTRAL:
            return a.to(dtype)
        if dtype == torch.bool:
            operation = _ON_BOOLEANS.get(operation, operation)
            working = torch.int32 if operation in _COMPARISONS else dtype
        elif dtype in HALVES and operation in _ARITHMETIC and not (_fits(a, dtype) and _fits(b, dtype)):
            working = torch.float32
        left, right = self.align(self.cast(a, working), self.cast(b, working))
        result = self._folded(operation, left, right)
        if result is None:
            result = self.add("elementwise", left, right, getattr(self.trt.ElementWiseOperation, operation))
        result.is_number = _is_number(a) and _is_number(b)
        return result if operation in _COMPARISONS else result.to(dtype)

    def _folded(self, operation: str, a: Value, b: Value) -> Value | None:
        """The result without a layer, where constants settle it."""
        constants = [x.constant for x in (a, b) if x.constant is not None]
        if len(constants) == 2 and operation in _IN_TORCH and _is_small(*constants):
            return self.constant(_IN_TORCH[operation](*(tensor.cpu() for tensor in constants)))
        # TensorRT-RTX fails to build `x & False` and `x | True`.
        for flag, other in ((a, b), (b, a)):
            if operation in ("AND", "OR") and flag.constant is not None and flag.constant.numel() == 1:
                decides = bool(flag.constant) == (operation == "OR")
                return copy.copy(self.expand(flag, other.shape) if decides else other)
        return None

    def unary(self, operation: str, x: Value) -> Value:
        """A `UnaryOperation`. Integers become float32 first."""
        if operation == "NOT" and x.constant is not None:
            return self.like(x, self.constant(~x.constant))
        x = x if operation == "NOT" else x.floating()
        kind = getattr(self.trt.UnaryOperation, operation)
        return self._pointwise("unary", x, kind)

    def activation(self, kind: str, x: Value, **parameters: float) -> Value:
        """An `ActivationType`, with its `alpha` and `beta`. Integers become float32 first."""
        return self._pointwise(
            "activation", x.floating(), getattr(self.trt.ActivationType, kind), **parameters
        )

    def _pointwise(self, layer: str, x: Value, kind: Any, **parameters: Any) -> Value:
        # These layers need at least one dimension.
        result = self.add(layer, self.with_rank(x, 1), kind, **parameters)
        return self.like(x, result if x.ndim else self.reshape(result, []))

    def where(self, condition: Value | bool, a: Operand, b: Operand) -> Value:
        operands = self.align(self.cast(condition, torch.bool), *self.promote(a, b))
        constants = [x.constant for x in operands if x.constant is not None]
        if len(constants) == 3 and _is_small(*constants):
            result = self.constant(torch.where(*(tensor.cpu() for tensor in constants)))
        else:
            result = self.add("select", *operands)
        result.is_number = all(map(_is_number, (condition, a, b)))
        return result

    def maximum(self, a: Any, b: Any) -> Any:
        """A number if both are, so that it serves for sizes too. NaN may be lost."""
        return self.elementwise("MAX", a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        """A number if both are, so that it serves for sizes too. NaN may be lost."""
        return self.elementwise("MIN", a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)

    def clamp(self, x: Any, low: Any, high: Any) -> Any:
        return self.minimum(self.maximum(x, low), high)

    def divide(self, a: Operand, b: Operand) -> Value:
        """True division: integers give float32."""
        if not self.result_type(a, b).is_floating_point:
            a, b = self.cast(a, torch.float32), self.cast(b, torch.float32)
        return self.elementwise("DIV", a, b)

    def divmod(self, a: Operand, b: Operand, floor: bool = True) -> tuple[Value, Value]:
        """The quotient rounded down, or else towards zero, and the remainder that goes with it."""
        # Layers of the result that is not used are dropped when the engine is built.
        x, y = self.promote(a, b)
        if x.is_floating_point:
            quotient, remainder = _float_divmod(self, x.widened(), y.widened(), floor)
            return quotient.to(x.dtype), remainder.to(x.dtype)
        if floor and x.is_number and y.is_number:
            quotient = x if b == 1 else self.elementwise("FLOOR_DIV", x, y)
            return quotient, x - quotient * y
        quotient = self.elementwise("DIV", x, y)
        remainder = x - quotient * y
        return _floor_adjusted(self, quotient, remainder, y) if floor else (quotient, remainder)

    def trunc(self, x: Value) -> Value:
        return self.where(x < 0, self.unary("CEIL", x), self.unary("FLOOR", x)) if x.is_floating_point else x

    def power(self, base: Operand, exponent: Operand) -> Value:
        """Integers need a static exponent of at least 0, and are multiplied, so they stay exact."""
        dtype = self.result_type(base, exponent)
        if isinstance(exponent, Value) or (dtype.is_floating_point and exponent not in range(9)):
            return self.elementwise("POW", base, exponent)
        x = self.cast(base, dtype)
        if exponent == 0:
            return self.full(x.shape, 1, dtype)
        result = x
        for bit in f"{int(exponent):b}"[1:]:
            result = result * result * x if bit == "1" else result * result
        return result

    def exp(self, x: Value) -> Value:
        return self.unary("EXP", x)

    def log(self, x: Value) -> Value:
        return self.unary("LOG", x)

    def log1p(self, x: Value) -> Value:
        """`log(1 + x)` for float32, by its series where the sum would lose the digits of `x`."""
        series = x * polynomial(-x, [1 / n for n in range(1, 8)])
        return self.where(abs(x) < 0.1, series, self.log(x + 1))

    def expm1(self, x: Value) -> Value:
        """`exp(x) - 1` for float32, by its series where the difference would lose digits."""
        series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
        return self.where(abs(x) < 0.2, series, self.exp(x) - 1)

    def sqrt(self, x: Value) -> Value:
        return self.unary("SQRT", x)

    def rsqrt(self, x: Value) -> Value:
        return self.unary("RECIP", self.sqrt(x))

    def sigmoid(self, x: Value) -> Value:
        return self.activation("SIGMOID", x)

    def tanh(self, x: Value) -> Value:
        return self.activation("TANH", x)

    def hard_sigmoid(self, x: Value, alpha: float, beta: float) -> Value:
        """`clamp(alpha * x + beta, 0, 1)`."""
        return self.activation("HARD_SIGMOID", x, alpha=alpha, beta=beta)

    def mask(self, x: Value, dims: Iterable[int]) -> int:
        """Dimensions of `x` as the bit mask that layers take."""
        return sum(1 << axis for axis in {x.axis(dim) for dim in dims})

    def reduce(self, operation: str, x: Value, dims: Iterable[int], keepdim: bool = False) -> Value:
        """A `ReduceOperation` over `dims`, in the type of `x`. With no `dims`, or 0-d, it is `x`."""
        dims = list(dims)
        axes = self.mask(x, dims)
        if not axes or not x.ndim:
            return x
        if x.constant is not None and operation == "SUM":
            return self.constant(x.constant.sum(sorted(set(map(x.axis, dims))), keepdim), x.dtype)
        kind = getattr(self.trt.ReduceOperation, operation)
        if not self.is_unrolled(x, dims):
            return self.add("reduce", x, kind, axes, keepdim)
        return self.squeeze(self.add("reduce", self.unsqueeze(x, 0), kind, axes << 1, keepdim), 0)

    def is_unrolled(self, x: Value, dims: Iterable[int]) -> bool:
        """Whether TensorRT would reduce these few elements as slices, which `can_shield` guards."""
        return x.ndim > 0 and self.can_shield(x) and product(map(x.size, dims)) in range(2, 8)

    def softmax(self, x: Value, dim: int) -> Value:
        if self.is_unrolled(x, [dim]):
            wide = x.widened()
            powers = self.exp(wide - self.reduce("MAX", wide, [dim], keepdim=True))
            return (powers / self.reduce("SUM", powers, [dim], keepdim=True)).to(x.dtype)
        rows = self.with_rank(x, 2)  # The layer needs two dimensions.
        result = self.add("softmax", rows, axes=self.mask(rows, [dim if x.ndim > 1 else -1]))
        return self.like(x, self.squeeze(result, *range(rows.ndim - x.ndim)))

    def fence(self, x: Value) -> Value:
        """`x`, behind an optimisation barrier: a cheap op that TensorRT's rewrites do not see through."""
        return self.maximum(x, -math.inf)

    def sums_too_many(self, x: Value, terms: Size | None) -> bool:
        """Whether a product of `x` must be widened. TensorRT may add up its terms in the half type."""
        return x.dtype in HALVES and isinstance(terms, int) and terms >= self.precision.long_sum

    def factors(self, x: Value, weight: Value, round_both: bool = False) -> list[tuple[Value, Value]]:
        """The operands of the layers whose sum is a product of `x` and `weight`. Mostly there is one."""
        if x.dtype != torch.float32 or not self.allows_tf32:
            return [(x, weight)]
        if not self.precision.split:
            round_both = round_both or self.precision.rounded
            return [(self._nearest_tf32(x, round_both), self._nearest_tf32(weight, round_both))]
        # TF32 holds a bfloat16 exactly. Between plain casts, TensorRT would not round at all.
        high, high_weight = (self.fence(one.to(torch.bfloat16)).to(x.dtype) for one in (x, weight))
        return [(high, high_weight), (x - high, weight), (high, weight - high_weight)]

    def _nearest_tf32(self, x: Value, even_at_run_time: bool) -> Value:
        if x.constant is not None:
            return self.constant(nearest_tf32(x.constant))
        if not even_at_run_time:
            return x
        # Beside a number so much larger, float32 has room for only TF32's bits of `x`.
        larger = x * 2.0**DROPPED_BY_TF32
        return self.like(x, self.where(abs(x) < 1e34, self.fence(x + larger) - larger, x))

    def matmul(self, a: Value, b: Value, transpose_b: bool = False) -> Value:
        """As `torch.matmul` on floating-point tensors; `transpose_b` swaps the last two dimensions of `b`."""
        a, b = self.promote(a, b)
        if a.ndim == 1:
            row = self.matmul(self.unsqueeze(a, 0), b, transpose_b)
            return self.squeeze(row, -2 if b.ndim > 1 else -1)
        if b.ndim == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), -1)
        one_row = all(size == 1 for size in a.sizes[:-1])  # That is summed in float32 already.
        if not one_row and self.sums_too_many(a, a.sizes[-1]):
            # Between plain casts, TensorRT would narrow the product again.
            return self.matmul(self.fence(a.widened()), b.widened(), transpose_b).to(a.dtype)
        a, b = self.align(a, b)
        modes = self.trt.MatrixOperation
        mode = modes.TRANSPOSE if transpose_b else modes.NONE
        pairs = [(a, b)] if one_row else self.factors(a, b)
        first, *rest = (self.add("matrix_multiply", left, modes.NONE, right, mode) for left, right in pairs)
        return sum(rest, first)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """With at least two coefficients, from the constant term up."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result


def _is_small(*constants: torch.Tensor) -> bool:
    """Whether they are worth broadcasting now. In the engine, a large broadcast takes no memory."""
    size = math.prod(map(max, *(tensor.shape for tensor in constants)))
    return size <= max(4096, *(tensor.numel() for tensor in constants))


def _is_number(x: Operand) -> bool:
    return not isinstance(x, Value) or x.is_number


def _fits(x: Operand, dtype: torch.dtype) -> bool:
    """Whether an operand keeps its magnitude in a half type. PyTorch holds numbers in float32."""
    if isinstance(x, Value):
        if x.dtype == dtype or x.ndim:
            return True
        if x.constant is None:
            return False
        x = x.constant.item()
    info = torch.finfo(dtype)
    return x in (0, float("inf"), float("-inf")) or info.tiny <= abs(x) <= info.max


def _float_divmod(net: Network, x: Value, y: Value, floor: bool) -> tuple[Value, Value]:
    # x / y is rounded, so it can be off by one, or by more where it is large: 1.0 // 0.1 is 9, not 10.
    # The remainder is exact, and a second round divides out what the first left.
    quotient, remainder = _divide_once(net, x, y)
    correction, remainder = _divide_once(net, remainder, y)
    quotient = net.where(y.eq(0), quotient, quotient + correction)
    if floor:
        return _floor_adjusted(net, quotient, remainder, y)
    over = _opposite_signs(remainder, x)
    step = net.where(_opposite_signs(x, y), -1.0, 1.0)
    return net.where(over, quotient - step, quotient), net.where(over, remainder + step * y, remainder)


def _divide_once(net: Network, x: Value, y: Value) -> tuple[Value, Value]:
    quotient = net.trunc(x / y)
    return quotient, net.where(quotient.eq(0), x, residual(x, quotient, y))  # 0 * inf is not 0.


def _floor_adjusted(net: Network, quotient: Value, remainder: Value, y: Value) -> tuple[Value, Value]:
    """With a remainder that has the sign of the divisor."""
    over = _opposite_signs(remainder, y)
    return net.where(over, quotient - 1, quotient), net.where(over, remainder + y, remainder)


def _opposite_signs(a: Value, b: Value) -> Value:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def residual(x: Value, quotient: Value, y: Value) -> Value:
    """`x - quotient * y` in float32, without the rounding of the product (Dekker's method)."""
    for one in _dekker_split(quotient):
        for other in _dekker_split(y):
            x = x - one * other
    return x


def _dekker_split(x: Value) -> tuple[Value, Value]:
    """Two parts of 12 bits each, whose products are exact."""
    shifted = x * (2**12 + 1)
    high = shifted - (shifted - x)
    return high, x - high


def rounded_quotient(net: Network, x: Value, y: Value) -> Value:
    """`x / y` in float32, to the last bit, for results that are cut to whole numbers afterwards."""
    quotient = x / y
    correction = residual(x, quotient, y) / y
    return net.where(abs(correction) < abs(quotient), quotient + correction, quotient)
