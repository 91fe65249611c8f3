"""The arguments of an ONNX model: tensors or NumPy arrays, by position or by the names in the file."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from porosx.calls.binding import Binder
from porosx.calls.signature import Call
from porosx.errors import InputError


class _NamedInput(inspect.Parameter):
    """An input's name may be any text, where Python would insist on an identifier."""

    def __init__(self, label: str) -> None:
        super().__init__("input", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self._label = label

    @property
    def name(self) -> str:
        return self._label


class OnnxBinder(Binder):
    """Makes every call positional, with arrays turned into tensors on `device`."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        super().__init__(inspect.Signature(list(map(_NamedInput, names))))
        self._device = device

    def canonical(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        values = in_order(self.names, args, kwargs)
        return Call(tuple(from_numpy(one).to(self._device) if is_numpy(one) else one for one in values), {})

    def accepts(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            in_order(self.names, args, kwargs)
        except TypeError:
            return False
        return True

    def to_json(self) -> list[Any]:
        """With identifiers for names, which `Binder.from_json` needs."""
        return [[f"input_{index}", *rest] for index, (_, *rest) in enumerate(super().to_json())]

    def __str__(self) -> str:
        return f"forward({', '.join(self.names)})"


class ArgumentError(InputError, TypeError):
    """The arguments are not the model's inputs."""


def in_order(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """One value for each input. A single mapping stands for keywords."""
    if len(args) == 1 and not kwargs and isinstance(args[0], Mapping):
        return in_order(names, (), args[0])
    given = dict(zip(names, args, strict=False))
    problems = [
        *([f"{len(args)} arguments are given"] if len(args) > len(names) else []),
        *(f"there is no input {name!r}" for name in kwargs if name not in names),
        *(f"{name!r} is given twice" for name in kwargs if name in given),
        *(f"{name!r} is missing" for name in names if name not in given and name not in kwargs),
    ]
    if problems:
        raise ArgumentError(f"{problems[0]}; the model's inputs are {', '.join(map(repr, names)) or 'none'}")
    return [given[name] if name in given else kwargs[name] for name in names]


def is_numpy(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def from_numpy(value: Any) -> torch.Tensor:
    """It shares the array's memory where torch can."""
    try:
        return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W", "A"]))
    except TypeError:
        raise InputError(f"an array of {value.dtype} cannot be an input; pass numbers or booleans") from None
