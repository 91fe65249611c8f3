"""What calibration keeps of a tensor's values, in memory that does not grow with the data."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from porosx.ir.quantization import Rounding
from porosx.passes.quantizable import Quantizable

_LINEAR_BLOCK, _CONVOLUTION_BLOCK = 128, 576
"""Inputs are correlated in blocks of so many. Those of a window have more in common."""
_KEPT_ROWS, _ROWS_A_CALL = 256, 512
_TAIL = 64
"""So many of each channel's largest magnitudes are kept."""
_CLIPS = 48
_LEAST_SAMPLES = 16
_FP8_PEAK = 448 / 8
"""Room for larger values than calibration has seen costs FP8 only the precision of its very smallest."""
UNSTEADY = 0.4
"""Below this `steadiness` a channel fires for few inputs, and the next may make any other fire as high."""


class Ranges:
    """Of each channel, and for a convolution its largest values."""

    def __init__(self, is_convolution: bool) -> None:
        self.is_convolution, self.calls, self._samples = is_convolution, 0, 0
        self.low = self.high = self._tails = torch.zeros(0)
        self._sum_of_peaks = self._nonzero = torch.zeros((), device="cpu")

    def add(self, tensor: Tensor) -> None:
        x = (
            tensor.float().flatten(2)
            if self.is_convolution
            else tensor.float().reshape(-1, tensor.shape[-1], 1)
        )
        low, high = x.amin([0, 2]), x.amax([0, 2])
        self.low, self.high = (low.minimum(self.low), high.maximum(self.high)) if self.calls else (low, high)
        if self.is_convolution:
            tails = _largest(x.abs()).transpose(0, 1)
            self._sum_of_peaks = self._sum_of_peaks + tails.amax(2).sum(1)
            self._nonzero, self._samples = self._nonzero + x.count_nonzero(), self._samples + len(x)
            self._tails = _largest(torch.cat([tails.flatten(1), *[self._tails] * bool(self.calls)], 1))
        self.calls += 1

    @property
    def peaks(self) -> Tensor:
        return self.high.abs().maximum(self.low.abs())  # Never -0.0, which a quotient would turn into -inf.

    @property
    def steadiness(self) -> float:
        """The share of a usual channel's peak that a usual sample reaches. Few samples cannot tell."""
        shares = self._sum_of_peaks / self.peaks.clamp(min=1e-30)
        return float(shares.median()) / self._samples if self._samples >= _LEAST_SAMPLES else 0.0

    def rescale(self, factor: Tensor) -> None:
        """As if each channel of a convolution had been multiplied by a positive factor."""
        self.low, self.high = self.low * factor, self.high * factor
        self._tails, self._sum_of_peaks = self._tails * factor.unsqueeze(1), self._sum_of_peaks * factor

    def best_rounding(self, format: str, signed: bool) -> Rounding:
        """The range with the least squared error, which may leave out rare large values."""
        low, high = float(self.low.min()), float(self.high.max())
        if format != "int8" or self.steadiness < UNSTEADY:
            return spanning(format, low, high, signed)
        tails = self._tails.double()
        limits = max(-low, high) * 0.97 ** torch.arange(_CLIPS, dtype=tails.dtype, device=tails.device)
        limits = limits.clamp(min=tails.amin(1).max())  # What lies below has not been kept.
        clipped = (tails[tails > limits[-1]] - limits.unsqueeze(1)).relu().square().sum(1).tolist()
        found = (spanning(format, max(low, -one), min(high, one), signed) for one in limits.tolist())
        count = float(self._nonzero)
        errors = {one: lost + count * one.scale**2 / 12 for one, lost in zip(found, clipped, strict=True)}
        return min(errors, key=errors.__getitem__)


def _largest(x: Tensor) -> Tensor:
    return x.topk(min(x.shape[-1], _TAIL), sorted=False).values


class Inputs(Ranges):
    """Also the moments of the rows that the weights multiply. A convolution's rows are its windows."""

    def __init__(self, layer: Quantizable) -> None:
        super().__init__(layer.is_convolution)
        self._kernel, self._window = layer.weight.shape[2:], layer.window
        self.groups = self._window[-1] if self._window else 1
        self._generator = torch.Generator().manual_seed(0)
        self.count = 0
        self.sums = self.products = self.sample = torch.zeros(0)
        """`[blocks, size]` and `[blocks, size, size]` over `count` rows; some rows of a linear layer."""
        self._ranks = torch.zeros(0, device="cpu")

    def add(self, tensor: Tensor) -> None:
        super().add(tensor)
        rows = self._windows(tensor) if self.is_convolution else tensor.reshape(-1, 1, tensor.shape[-1])
        places = rows.shape[: len(self._kernel) + 1]
        ranks = torch.rand(places.numel(), generator=self._generator, device="cpu")
        ranks, chosen = ranks.topk(min(len(ranks), _ROWS_A_CALL), largest=False)
        rows = rows[torch.unravel_index(chosen, places)].float().reshape(len(chosen), self.groups, -1)
        if not self.is_convolution:  # The lowest ranks stay, so all rows have the same chance.
            both = torch.cat([self.sample, rows[:, 0]]) if self.count else rows[:, 0]
            ranks = torch.cat([self._ranks, ranks])
            self._ranks, kept = ranks.topk(min(len(ranks), _KEPT_ROWS), largest=False)
            self.sample = both[kept]
        blocks = self.in_blocks(rows.transpose(0, 1))
        sums, products = blocks.sum(2), blocks @ blocks.mT
        self.sums, self.products = (
            (sums + self.sums, products + self.products) if self.count else (sums, products)
        )
        self.count += len(rows)

    def rescale(self, factor: Tensor) -> None:
        super().rescale(factor)
        self.sums, self.products = self.moments(factor)

    def moments(self, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        """`sums` and `products`, had each channel been multiplied by a factor."""
        if factor is None:
            return self.sums, self.products
        by = self.in_blocks(factor.repeat_interleave(self._kernel.numel()).reshape(self.groups, 1, -1))
        return self.sums * by[..., 0], self.products * by * by.mT

    def in_blocks(self, rows: Tensor) -> Tensor:
        """From `[groups, rows, width]` to `[blocks, size, rows]`. Zeros fill up each group's last block."""
        size = min(rows.shape[2], _CONVOLUTION_BLOCK if self.is_convolution else _LINEAR_BLOCK)
        return functional.pad(rows.mT, [0, 0, 0, -rows.shape[2] % size]).reshape(-1, size, rows.shape[1])

    def _windows(self, x: Tensor) -> Tensor:
        """A view, as `[batch, *positions, channels, *kernel]`."""
        stride, padding, dilation, _ = self._window
        x = functional.pad(x, [pad for pad in reversed(padding) for _ in "lr"])
        for axis, (size, step, gap) in enumerate(zip(self._kernel, stride, dilation, strict=True)):
            x = x.unfold(2 + axis, gap * (size - 1) + 1, step)[..., ::gap]
        return x.movedim(1, len(self._kernel) + 1)


def spanning(format: str, low: float, high: float, signed: bool = False) -> Rounding:
    """The static rounding that covers a range, and has 0 exactly. See `Kernels.signed`."""
    low, high = min(low, 0.0), max(high, 0.0)
    peak = max(-low, high)
    scale = peak / _FP8_PEAK if format == "fp8" else peak / 127 if signed else (high - low) / 255
    scale = float(torch.tensor(max(scale, 1e-20) if scale else 1.0, dtype=torch.float32))
    if signed and format == "int8":
        return Rounding(format, "static", scale, *((128, 255) if low else (0, 127)))
    return Rounding(format, "static", scale, 0 if format == "fp8" else round(-low / scale))
