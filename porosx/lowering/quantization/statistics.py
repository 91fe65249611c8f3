"""What calibration keeps of a tensor's values, in memory that does not grow with the data."""

from __future__ import annotations

import torch
from torch import Tensor

from porosx.ir.quantization import Rounding

_ROWS = 256
_DROPPED_BITS = 18
"""A bin of the histogram is a float32 without so many bits: 3% wide, at any magnitude."""
_COUNTED = 1 << 18
_CLIPS = 48


class Statistics:
    """Of the values along one channel axis. A linear layer's has a sample of rows, others a histogram."""

    def __init__(self, axis: int) -> None:
        self._axis, self._generator = axis, torch.Generator().manual_seed(0)
        self.count = 0
        self.low = self.high = self._sum = self.rows = torch.zeros(0)
        self._ranks = torch.zeros(0)
        self._bins = torch.zeros(0 if axis == -1 else 1 << (32 - _DROPPED_BITS), dtype=torch.float64)

    def add(self, tensor: Tensor) -> None:
        if not tensor.numel():
            return
        if self._axis == -1:
            x, others = tensor.float().reshape(-1, tensor.shape[-1]), [0]
            self._sample(x)
        else:
            x, others = tensor.float().flatten(2), [0, 2]
            self._count(x)
        low, high, total = x.amin(others), x.amax(others), x.sum(others).double()
        if self.count:
            low, high, total = low.minimum(self.low), high.maximum(self.high), total + self._sum
        self.low, self.high, self._sum, self.count = low, high, total, self.count + x.numel() // len(low)

    @property
    def mean(self) -> Tensor:
        return (self._sum / self.count).float()

    @property
    def peaks(self) -> Tensor:
        return self.high.maximum(-self.low)

    def best_rounding(self, format: str) -> Rounding:
        """The range with the least squared error, which may leave out rare large values."""
        low, high = float(self.low.min()), float(self.high.max())
        used = self._bins.nonzero().flatten()
        half = 1 << (_DROPPED_BITS - 1)
        values = (
            ((used << _DROPPED_BITS) + half).to(torch.int32).view(torch.float32).double().clamp(low, high)
        )

        def error(rounding: Rounding) -> float:
            least, most = (rounding.scale * (end - rounding.zero_point) for end in (0, rounding.top))
            clipped = (values - values.clamp(least, most)).square()
            inside = values.square().clamp(max=rounding.scale**2 / 12)
            return float(((clipped + inside) * self._bins[used]).sum())

        limits = [max(-low, high) * 0.95**step for step in range(_CLIPS if format == "int8" else 1)]
        return min((spanning(format, max(low, -one), min(high, one)) for one in limits), key=error)

    def _sample(self, x: Tensor) -> None:
        """Each row draws a rank, and the lowest ranks stay, so that all rows have the same chance."""
        drawn = torch.rand(len(x), generator=self._generator).topk(min(len(x), _ROWS), largest=False)
        ranks = torch.cat([self._ranks, drawn.values])
        rows = torch.cat([self.rows, x[drawn.indices]]) if self.count else x[drawn.indices]
        self._ranks, kept = ranks.topk(min(len(ranks), _ROWS), largest=False)
        self.rows = rows[kept]

    def _count(self, x: Tensor) -> None:
        step = x.numel() // _COUNTED * 2 + 1  # Odd, so that it does not keep to a few columns.
        codes = (x.flatten()[::step].contiguous().view(torch.int32) >> _DROPPED_BITS) & (len(self._bins) - 1)
        self._bins += step * torch.bincount(codes, minlength=len(self._bins)).cpu()


def spanning(format: str, low: float, high: float) -> Rounding:
    """The static rounding that covers a range, and has 0 exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max(-low, high) / 448 if format == "fp8" else (high - low) / 255
    scale = float(torch.tensor(max(scale, 1e-20) if scale else 1.0, dtype=torch.float32))
    return Rounding(format, "static", scale, 0 if format == "fp8" else round(-low / scale))
