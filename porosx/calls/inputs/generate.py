"""Tensors to verify with: like the user's examples, but with other values or another shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

INDEX_LIMITS = (64, 2, 1, 0)
"""Bounds to try for integers that no example guides, until the model accepts them as indices.

At 0 they are zeros, as at 1, and floats lie between 0 and 1, as probabilities do.
"""
_MOST_DRAWN = 4_194_319
"""A larger input repeats so many values. It is prime, so that no two rows are alike."""


def is_garbage(tensor: torch.Tensor) -> bool:
    """Whether the values look like uninitialised memory."""
    if tensor.dtype == torch.int64:
        return bool((tensor.abs() > 1 << 40).any())
    if not tensor.is_floating_point():
        return False
    wide = tensor if tensor.itemsize >= 4 else tensor.float()
    denormal = (wide != 0) & (wide.abs() < 1e-30)
    return bool((wide.isnan() | denormal | (wide > 1e20)).any())  # Hugely negative values are a mask's.


def fresh(
    shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator, index_limit: int = 2
) -> torch.Tensor:
    """Values on the CPU for an input of which only the shape and type are known."""
    if dtype.is_floating_point or dtype.is_complex:
        draw = torch.randn if index_limit else torch.rand
        return draw(tuple(shape), generator=generator).to(dtype)
    if dtype == torch.bool or index_limit == 2:
        return _padded_mask(shape, generator).to(dtype)
    return torch.randint(max(index_limit, 1), tuple(shape), generator=generator).to(dtype)


def like(
    example: torch.Tensor, shape: Sequence[int], generator: torch.Generator, index_limit: int
) -> torch.Tensor:
    """Other values of the example's kind. They are drawn from its own, so that they stay in its domain."""
    values = example.detach().cpu().reshape(-1)
    if values.numel() == 0 or values.is_complex() or is_garbage(values):
        made = fresh(shape, example.dtype, generator, index_limit)
    elif (
        not values.is_floating_point() and bool(((values == 0) | (values == 1)).all()) and bool(values.any())
    ):
        made = _padded_mask(shape, generator).to(example.dtype)
    elif values.numel() == 1 and values.is_floating_point() and values.item() != 0:
        made = (values[0] * (0.5 + torch.rand(tuple(shape), generator=generator) / 2)).to(example.dtype)
    elif bool((values == values[0]).all()):
        made = fresh(shape, example.dtype, generator, index_limit)
        if values.is_floating_point() and values[0] > 0:
            made = made.abs()
    elif (count := math.prod(shape)) > _MOST_DRAWN and example.ndim > 1:
        drawn = values[torch.randint(values.numel(), (_MOST_DRAWN,), generator=generator)].to(example.device)
        made = torch.cat([*[drawn] * (count // _MOST_DRAWN), drawn[: count % _MOST_DRAWN]]).view(tuple(shape))
    else:
        made = values[torch.randint(values.numel(), tuple(shape), generator=generator)]
        made = _in_order(made, values) if example.ndim == 1 and made.numel() else made
    return made.to(example.device)


def _in_order(made: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Sorted, with the same ends, if the example is: offsets, lengths and boundaries are valid only so."""
    rising, falling = (
        bool(pairs.all()) for pairs in (example[1:] >= example[:-1], example[1:] <= example[:-1])
    )
    if not rising and not falling:
        return made
    made = made.sort(descending=falling).values
    made[0] = example[0]
    if len(made) > 3:  # A shorter one would too often equal the example.
        made[-1] = example[-1]
    return made


def resized(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The example, cropped or repeated to another shape."""
    if example.numel() == 0:
        return example.new_zeros(tuple(shape))
    for axis, size in enumerate(shape):
        example = example.index_select(axis, torch.arange(size, device=example.device) % example.shape[axis])
    return example.clone()


def _padded_mask(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Rows of at least one True, then at least one False where there is room."""
    if not shape:
        return torch.rand((), generator=generator) < 0.5
    lengths = torch.randint(1, max(shape[-1], 2), (*shape[:-1], 1), generator=generator)
    return torch.arange(shape[-1]) < lengths
