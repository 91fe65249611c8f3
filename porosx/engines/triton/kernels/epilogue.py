"""Pointwise programs as generated Triton functions, which end a kernel: load operands, compute and store."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from porosx.engines.triton.kernels.activations import activate
from porosx.engines.triton.kernels.generated import jit, size_loads
from porosx.engines.triton.kernels.integers import beside, to_int8
from porosx.engines.triton.symbolic import Int, source_of

_TEMPLATE = """
def {{name}}(stage: tl.constexpr, acc, early, operands, row, column, row_ok, column_ok, columns,
             hopper: tl.constexpr):
    {sizes}
    if early is None:
        loaded = (column, {loads})
    else:
        loaded = early
    if stage == "load":
        return loaded
    else:
        inside = row_ok & column_ok
        {lines}
        if stage != "compute":
            tl.store(operands[0] + ({offset}), value.to(operands[0].dtype.element_ty), {mask})
        return value
"""
_COSTLY = ("silu", "gelu", "sigmoid", "tanh", "exp", "erf")


class Epilogue(NamedTuple):
    """A program over `x0`, a kernel's float32 result, and the further operands `x1`, `x2` and so on.

    A kernel calls the function of `_TEMPLATE`, with the indices of its tile and their masks.
    The stage "store" does it all, as does "transpose" for a tile whose threads hold neighbouring rows.
    "compute" leaves the storing to the kernel. "load" only returns the operands, to be passed later as
    `early`, so that a kernel can hide their latency.
    """

    dtype: torch.dtype
    lines: tuple[str, ...] = ()
    result: str = "x0"
    also: tuple[torch.dtype, str] | None = None
    """A second result of a reduction's kernel, which goes to the last tensor."""

    def bind(
        self, tensors: Sequence[torch.Tensor], column_axes: int, tuning: bool = False
    ) -> tuple[Any, Any]:
        """A kernel's `operands` and `epilogue`, for the result and the further operands, all of one shape.

        `column` counts along the last `column_axes` axes, and `row` along the others. For `tuning` it is a
        program of like cost on dense tensors, which many layers have in common.
        """
        if not tuning:
            return self.generate(tensors, [_offset(one, column_axes) for one in tensors], fused=True)
        residual, costly = self.cost(tensors)
        value = 'activate(x0, "silu", hopper)' if costly else "x0"
        like = Epilogue(self.dtype, (), f"{value} + x1" if residual else value)
        dense = [torch.empty(tensors[0].shape, dtype=self.dtype, device="meta") for _ in range(1 + residual)]
        return like.generate(dense, ["row * columns + column"] * len(dense), fused=True)

    def cost(self, tensors: Sequence[torch.Tensor]) -> tuple[bool, bool]:
        """Whether it reads a tensor as large as its result, and whether it has a transcendental function."""
        residual = any(0 not in one.stride() for one in tensors[1:])
        return residual, any(name in line for line in self.lines for name in _COSTLY)

    def bind_alone(self, tensors: Sequence[torch.Tensor], column_axes: int, reduced: bool) -> tuple[Any, Any]:
        """As `bind`, with `x0` in memory too. A `reduced` result has one value for each row."""
        offsets = [_offset(one, column_axes) for one in tensors]
        return self.generate(
            tensors, offsets, fused=False, mask="row_ok & (column == 0)" if reduced else "inside"
        )

    def generate(
        self, tensors: Sequence[torch.Tensor], offsets: Sequence[str], *, fused: bool, mask: str = "inside"
    ) -> tuple[Any, Any]:
        loads, lines = [], ["x0 = acc"] if fused else []
        for index, offset in enumerate(offsets[1 : len(offsets) - bool(self.also)], 1):
            wanted = " & ".join(f"{axis}_ok" for axis in ("row", "column") if axis in offset)
            loads.append(
                f"tl.load(operands[{index}] + ({offset}), {wanted}, 0.0)"
                if wanted
                else f"tl.load(operands[{index}])"
            )
            as_bytes = fused and tensors[index].dtype == torch.int8
            widened = (
                f"beside(loaded[{index}], acc, hopper)" if as_bytes else f"loaded[{index}].to(tl.float32)"
            )
            lines.append(f"x{len(lines)} = {widened}")
        lines += self.lines
        if self.also:
            lines.append(
                f"tl.store(operands[{len(offsets) - 1}] + ({_whole(offsets[-1])}), {self.also[1]}, inside)"
            )
        fields = {
            "loads": ", ".join(loads),
            "lines": "\n        ".join([*lines, f"value = {self.result}"]),
            "offset": _whole(offsets[0]),
            "mask": mask,
        }
        sizes = "\n    ".join(size_loads(" ".join(fields.values()), f"operands[{len(tensors)}]"))
        source = _TEMPLATE.format(sizes=sizes, **fields)
        return list(tensors), jit("epilogue", source, activate=activate, beside=beside, to_int8=to_int8)


def _whole(offset: str) -> str:
    """An offset that has the shape of the tile, even where an axis has one element."""
    return " + ".join([offset, *(f"{axis} * 0" for axis in ("row", "column") if axis not in offset)])


def _offset(tensor: torch.Tensor, column_axes: int) -> str:
    """The source of an element's offset."""
    axes, split = list(zip(tensor.shape, tensor.stride(), strict=True)), tensor.ndim - column_axes
    return " + ".join([*_terms("row", axes[:split]), *_terms("column", axes[split:])]) or "0"


def _terms(index: str, axes: Sequence[tuple[Int, Int]]) -> list[str]:
    merged: list[tuple[Int, Int]] = []
    for size, stride in reversed(axes):
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    terms, inner = [], 1
    for place, (size, stride) in enumerate(merged, 1):
        steps = (("//", inner), ("%", size if place < len(merged) else 1), ("*", stride))
        if stride != 0:
            terms.append(index + "".join(f" {sign} {source_of(by)}" for sign, by in steps if by != 1))
        inner *= size
    return terms
