"""Arguments that come from another device than the one a model is compiled for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from porosx.calls.attributes import Substitution
from porosx.calls.signature import Call
from porosx.calls.structure import flatten
from porosx.ir.aliasing import storage
from porosx.runtime.dispatch import active_tracer

_ALIGNMENT = 16


def transferring(
    forward: Callable[..., Any], home: torch.device, device: torch.device, keeps_layout: bool = False
) -> Callable[..., Any]:
    """`forward`, with arguments moved from `home`. Results, and changes to the arguments, go back there.

    With `keeps_layout` the copies have the arguments' strides, and share memory where those do.
    """

    def back(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(home) if tensor.device == device else tensor

    def transfer(*args: Any, **kwargs: Any) -> Any:
        if active_tracer():  # It must see the moves, and nothing may cut its gradients.
            given = Substitution(lambda t: t.to(device) if t.device == home else t)((args, kwargs))
            return Substitution(back)(Call(*given).run(forward))
        moved: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        views = _views_on(device, home, flatten((args, kwargs))[0]) if keeps_layout else {}

        def there(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.device != home:
                return tensor
            with torch.inference_mode(False):  # Only then does the copy count the writes to it.
                copy = views[id(tensor)] if id(tensor) in views else tensor.detach().to(device)
                copy.requires_grad_(tensor.requires_grad)
            moved.append((tensor, copy, copy._version))
            return copy

        moving = Substitution(there)
        result = forward(*map(moving, args), **{name: moving(value) for name, value in kwargs.items()})
        for tensor, copy, version in moved:
            if copy._version != version:
                tensor.detach().copy_(copy)
        return moving.undoing(back)(result) if moved else result

    return transfer


def _views_on(device: torch.device, home: torch.device, tensors: Sequence[Any]) -> dict[int, torch.Tensor]:
    """By id, a copy of each tensor that `to` would give another layout, or memory of its own."""
    sharing: dict[int, dict[int, torch.Tensor]] = {}
    for one in tensors:
        is_dense = isinstance(one, torch.Tensor) and one.layout == torch.strided and not one.is_nested
        if is_dense and one.device == home and one.numel() and not (one.is_quantized or one.is_conj()):
            sharing.setdefault(storage(one), {})[id(one)] = one
    views = {}
    for group in (list(group.values()) for group in sharing.values()):
        if len(group) > 1 or group[0].storage_offset() or not group[0].is_contiguous():
            # An offset stays more than 0, without a copy of all that lies before it.
            start = max(min(one.storage_offset() * one.itemsize for one in group) - 1, 0)
            start -= start % _ALIGNMENT
            with torch.inference_mode(False):
                whole = torch.empty(0, dtype=torch.uint8, device=home).set_(group[0].untyped_storage())
                memory = whole[start : max(map(_end, group))].to(device, copy=True).untyped_storage()
                for one in group:
                    place = one.storage_offset() - start // one.itemsize, one.shape, one.stride()
                    views[id(one)] = torch.empty(0, dtype=one.dtype, device=device).set_(memory, *place)
    return views


def _end(tensor: torch.Tensor) -> int:
    """The byte after its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (int(tensor.storage_offset()) + last + 1) * tensor.itemsize
