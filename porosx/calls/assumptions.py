"""What a model has observed about its call besides shapes and values, and which a graph therefore assumes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from porosx.calls.attributes import ANY, has_attribute, is_among, lost_attributes
from porosx.calls.structure import flatten, unflatten
from porosx.utils.compat import disabled_torch_dispatch, disabled_torch_function

_DEFAULT_TORCH_FUNCTION = vars(torch.Tensor)["__torch_function__"].__func__


class Assumptions(NamedTuple):
    """A graph is traced without gradients, on distinct dense tensors. Tensors go by their place in a call."""

    contiguous: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    """Those of a new tensor, also on axes of size 1."""
    offset: tuple[int, ...] = ()
    """These start where their storage does."""
    detached: tuple[int, ...] = ()
    distinct: tuple[int, ...] = ()
    """No two of these are the same object."""
    same: tuple[int, ...] = ()
    """For a graph that was traced with one tensor given twice: the `repeats` of its calls."""
    no_grad: bool = False
    no_inference: bool = False
    """Neither inference mode, nor a tensor that was made in it."""
    keyword_order: bool = False
    """Whether the order of `**kwargs` matters. That order is in the call's structure."""
    plain: bool = False
    """No tensor is a `Parameter`, nor of another subclass."""
    attributes: tuple[str, ...] = ()
    """No tensor has one of these."""
    container_attributes: tuple[str, ...] = ()
    """No mapping or list has been given one of these."""

    def __or__(self, other: Assumptions) -> Assumptions:
        both: list[Any] = [
            tuple(sorted({*ours, *theirs})) if isinstance(ours, tuple) else ours or theirs  # type: ignore[misc]
            for ours, theirs in zip(self, other, strict=True)
        ]
        return Assumptions(*both)._replace(same=self.same or other.same)

    @property
    def vary(self) -> bool:
        """Whether a call can break one that an earlier call of the same structure and shapes kept."""
        return any(self._replace(keyword_order=False, plain=False))

    def broken(self, tensors: Sequence[torch.Tensor], names: Sequence[str]) -> str | None:
        """How a call differs from what is assumed, or None."""
        for index in self.contiguous:
            if not tensors[index].is_contiguous():
                return f"the model depends on the strides of {names[index]}, which is not contiguous"
        for index in self.strides:
            if tensors[index].stride() != dense_strides(tensors[index].shape):
                return f"the model depends on the strides of {names[index]}, which are not a new tensor's"
        for index in self.offset:
            if tensors[index].storage_offset():
                return f"the model depends on the storage offset of {names[index]}, which is not 0"
        for index in self.detached:
            if tensors[index].requires_grad:
                return f"the model reads requires_grad, which is set on {names[index]}"
            if tensors[index].grad is not None:
                return f"the model may read grad, which is set on {names[index]}"
        seen: dict[int, int] = {}
        for index in self.distinct:
            if (first := seen.setdefault(id(tensors[index]), index)) != index:
                return f"the model may ask whether {names[first]} is {names[index]}, and they are one tensor"
        for name in self.attributes:
            for index, tensor in enumerate(tensors):
                if vars(tensor) if name == ANY else hasattr(tensor, name):
                    found = next(iter(vars(tensor))) if name == ANY else name
                    return f"the model looks for the attribute {found}, which is set on {names[index]}"
        if self.plain and (kinds := set(map(type, tensors)) - {torch.Tensor}):
            return f"the model may ask for the class of an argument, and one is a {kinds.pop().__name__}"
        if self.same and repeats(tensors) != self.same:
            return "the model asks which of its arguments are one tensor, and others are than when compiled"
        if self.no_grad and torch.is_grad_enabled():
            return "the model reads torch.is_grad_enabled(), and this call is outside torch.no_grad()"
        if self.no_inference and (torch.is_inference_mode_enabled() or any(map(torch.is_inference, tensors))):
            return "the model asks about inference mode, and this call or one of its tensors is in it"
        return None

    def broken_by_containers(self, given: Any) -> str | None:
        """As `broken`, for what holds the tensors."""
        names = self.container_attributes
        if names and has_attribute(given, names):  # The class's own constructor may have set it.
            for name in lost_attributes(given, unflatten(*flatten(given)), names):
                if is_among(name, names):
                    return f"the model may read the attribute {name}, which is set on an argument"
        return None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Assumptions:
        fields: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in data.items()}
        return Assumptions(**fields)


class AutogradReads(NamedTuple):
    """What code asks about gradients, where it is not known of which tensors."""

    grad_mode: bool = False
    requires_grad: bool = False

    def assumptions(self, tensors: int) -> Assumptions:
        return Assumptions(detached=tuple(range(tensors * self.requires_grad)), no_grad=self.grad_mode)


def repeats(tensors: Sequence[Any]) -> tuple[int, ...]:
    """For each tensor, the first place that has the same object. Empty if none is repeated."""
    first: dict[int, int] = {}
    places = tuple(first.setdefault(id(tensor), place) for place, tensor in enumerate(tensors))
    return places if len(first) < len(places) else ()


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def intercepts_ops(kind: type[torch.Tensor]) -> bool:
    """Whether ops on a tensor of this class run the class's code, if only to give results that class."""
    if kind is torch.Tensor:
        return False
    return kind.__torch_function__ is not disabled_torch_function or wraps_tensors(kind)


def overrides_functions(kind: type[torch.Tensor]) -> bool:
    """Whether a class changes ops above the dispatcher only, so that a graph of ops would lose the change."""
    own = getattr(kind.__torch_function__, "__func__", None) is not _DEFAULT_TORCH_FUNCTION
    return issubclass(kind, torch.Tensor) and own and intercepts_ops(kind) and not wraps_tensors(kind)


def wraps_tensors(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not disabled_torch_dispatch
