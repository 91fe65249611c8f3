"""The kernel that computes each element from its index: integer and boolean ops, and gathers of any size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl

from porosx.engines.triton.kernels.common import Blocks, FusedOp, Size, channels_last, kernel, wait_for_inputs
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.recorder import Recorder
from porosx.engines.triton.symbolic import Int, source_of


@kernel
def _index_map(
    sources: Blocks, element: tl.constexpr, operands: Blocks, epilogue: tl.constexpr,
    count: Size, tile: tl.constexpr, hopper: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    real = index < count
    wait_for_inputs(hopper)
    value = element("compute", None, None, sources, 0, index, real, real, count, hopper)
    epilogue("store", value, None, operands, 0, index, real, real, count, hopper)


class Element(NamedTuple):
    """Source that computes `result` from the indices `i0`, `i1` and so on, of which it needs `axes`."""

    lines: Sequence[str]
    result: str
    axes: set[int]


def unravelled(flat: str, sizes: Sequence[Int]) -> list[str]:
    """The source of each axis's index, from that of the element's place in a dense tensor."""
    indices, inner = [], 1
    for place, size in enumerate(reversed(sizes), 1):
        quotient = flat if inner == 1 else f"{flat} // {source_of(inner)}"
        indices.append("0" if size == 1 else quotient + f" % {source_of(size)}" * (place < len(sizes)))
        inner *= size
    return indices[::-1]


@dataclass(eq=False)
class IndexMap(FusedOp):
    shape: tuple[Int, ...]
    element: Callable[[Sequence[torch.Tensor]], Element]
    """For sources of any layout."""
    for_images: bool = False

    def __call__(
        self,
        recorder: Recorder,
        *sources: torch.Tensor,
        extras: Sequence[torch.Tensor] = (),
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        (lines, result, axes), shape = self.element(sources), list(self.shape)
        if out is None and not extras:  # A padding mask is then one row for all queries.
            shape = [size if axis in axes else 1 for axis, size in enumerate(shape)]
        order = channels_last(len(shape)) if self.for_images else list(range(len(shape)))
        tensors, count = self.operands(shape, order, extras, out), math.prod(shape)
        indices = zip(order, unravelled("column", [shape[axis] for axis in order]), strict=True)
        program = Epilogue(self.epilogue.dtype, (*(f"i{a} = {text}" for a, text in indices), *lines), result)
        bound = self.epilogue.bind([one.permute(order) for one in tensors], len(order))
        tile = 1024 if recorder.expected(count) > 2**17 else 256
        element = program.generate(sources, ["0"], fused=False)
        recorder.launch(_index_map, math.ceil(count / tile), *element, *bound, count, tile, warps=tile // 256)
        return tensors[0].expand(self.shape)
