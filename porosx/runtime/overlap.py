"""Whether a tensor that a graph writes shares memory with another, by one sweep over their addresses."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch


def overlapping(
    inputs: Sequence[torch.Tensor], written: Collection[int], state: Sequence[torch.Tensor]
) -> tuple[int, int] | None:
    """Two positions in `[*inputs, *state]` that overlap: an input, and a written input or the state."""
    spans = [
        (start := tensor.data_ptr(), start + size, index)
        for index, tensor in enumerate((*inputs, *state))
        if (size := tensor.nbytes if tensor.is_contiguous() else _extent(tensor))
    ]
    spans.sort()
    count = len(inputs)
    # Of the spans that start earlier, the end that reaches furthest and its tensor.
    any_input = any_written = (0, 0)
    for start, end, index in spans:
        is_input = index < count
        if is_input and start < any_written[0]:
            return index, any_written[1]
        if not is_input or index in written:
            if start < any_input[0]:
                return any_input[1], index
            if end > any_written[0]:
                any_written = end, index
        if is_input and end > any_input[0]:
            any_input = end, index
    return None


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the last. An empty tensor is contiguous, and does not come here."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
