"""A model's weights, told apart by their memory and known by their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from porosx.ir.aliasing import storage
from porosx.ir.fake_tensors import TensorMetadata


class Weight(NamedTuple):
    """What a file says of one of the model's tensors."""

    name: str
    """Tied weights have one name: the first of their keys."""
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    digest: str | None
    """None for state, which calls change."""
    tensor: torch.Tensor | None
    """None where the file holds it only folded, or inside a plan."""


def view_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for tensors that are the same elements of the same memory."""
    if not TensorMetadata.of(tensor.detach()):
        return (storage(tensor), id(tensor))
    return storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def first_names(named: Mapping[str, torch.Tensor]) -> dict[tuple[object, ...], str]:
    return {view_of(tensor): name for name, tensor in reversed(list(named.items()))}
