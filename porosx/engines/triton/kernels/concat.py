"""Concatenation with no copy: each part's kernel writes straight into its slice of the whole."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.common import (
    FusedOp,
    channels_last,
)
from porosx.engines.triton.kernels.gemm import Gemm
from porosx.engines.triton.kernels.pointwise import Pointwise, copy
from porosx.engines.triton.kernels.resize import Resize
from porosx.engines.triton.recorder import Recorder, empty
from porosx.engines.triton.symbolic import largest
from porosx.ir.aliasing import storage


@dataclass(eq=False)
class Concat(FusedOp):
    """It copies only the parts that are not in their place already."""

    axis: int
    shape: tuple[int, ...]
    for_images: bool = False

    def whole(self) -> torch.Tensor:
        return empty(
            self.shape, self.epilogue.dtype, channels_last(len(self.shape)) if self.for_images else None
        )

    def __call__(
        self, recorder: Recorder, *parts: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        if parts[0].dtype == self.epilogue.dtype and all(self._follows(*pair) for pair in pairwise(parts)):
            return parts[0].as_strided(self.shape, parts[0].stride())
        out = self.whole() if out is None else out
        for part, place in zip(
            parts, out.split([one.shape[self.axis] for one in parts], self.axis), strict=True
        ):
            if (storage(part), part.storage_offset(), part.stride()) != (
                storage(out),
                place.storage_offset(),
                place.stride(),
            ):
                copy(recorder, part, place)
        return out

    def _follows(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        end = first.storage_offset() + first.shape[self.axis] * first.stride(self.axis)
        return (storage(first), end, first.stride()) == (
            storage(second),
            second.storage_offset(),
            second.stride(),
        )


class Destinations:
    """Where each fused op of a graph should put its result."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._slices: dict[fx.Node, tuple[fx.Node, int]] = {}
        self._tensors: dict[fx.Node, torch.Tensor] = {}
        self._outputs = set(filter(_stores_any_layout, ir.outputs(graph)))
        # The largest comes first: in a dense block, the smaller ones are then slices of it.
        concats = (node for node in ir.calls(graph) if isinstance(node.target, Concat))
        for node in sorted(concats, key=lambda one: -largest(one.meta["val"].numel())):
            op, start = node.target, 0
            assert isinstance(op, Concat)
            for part in node.args:
                assert isinstance(part, fx.Node)
                if isinstance(part.target, FusedOp) and part.meta["val"].dtype == op.epilogue.dtype:
                    self._slices.setdefault(part, (node, start))
                start += part.meta["val"].shape[op.axis]

    def of(self, node: fx.Node) -> torch.Tensor | None:
        op, fake = node.target, node.meta["val"]
        if node not in self._tensors:
            if node in self._slices:
                concat, start = self._slices[node]
                whole, axis = self.of(concat), concat.target.axis  # type: ignore[union-attr]
                assert whole is not None
                self._tensors[node] = whole.narrow(axis, start, fake.shape[axis])
            elif isinstance(op, Concat):
                self._tensors[node] = op.whole()
            elif node in self._outputs:
                self._tensors[node] = empty(fake.shape, fake.dtype)
        return self._tensors.get(node)


def _stores_any_layout(node: fx.Node) -> bool:
    """Whether a kernel loses nothing by making an output contiguous as it stores it."""
    narrow = isinstance(node.target, Gemm) and len(node.target.weight) < 8  # It has no vector stores to lose.
    return narrow or isinstance(node.target, Pointwise | Resize)
