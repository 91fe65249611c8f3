"""Shape propagation: runs ops on fake tensors, to learn the shapes of their results."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from porosx import ir
from porosx.calls.signature import Signature
from porosx.ir.aliasing import storage
from porosx.ir.fake_tensors import FastFakeMode, TensorMetadata, fake_of, undispatched
from porosx.ir.shape_functions import shape_function, traceable
from porosx.ir.symbols import SymbolicSizes
from porosx.utils.compat import (
    DisableTorchFunction,
    FakeTensor,
    disable_current_modes,
    enable_python_dispatcher,
)

PACKED = -1
"""In `FakeEvaluator.read`, it stands for weights that are inside objects, and have no storage to go by."""


class FakeEvaluator:
    """Fake tensors of one mode, and ops on them."""

    def __init__(self, sizes: SymbolicSizes | None = None) -> None:
        self.sizes = sizes or SymbolicSizes()
        self.mode = FastFakeMode(shape_env=self.sizes.env, allow_fallback_kernels=False)
        self._constants: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.read: set[int] = set()
        """The storages of the model's tensors whose values have been looked at."""

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        with self.mode:
            return torch.empty(shape, dtype=dtype, device=device)

    def inputs(self, signature: Signature, hints: Mapping[str, int]) -> list[torch.Tensor]:
        """A dense tensor for each of the signature's, with a symbol for each dimension that varies."""
        symbols: dict[int | str, Any] = {
            name: self.sizes.new(name, span, hints[name]) if span.min < span.max else span.min
            for name, span in signature.symbols.items()
        }
        return [
            self.empty([symbols.get(d, d) for d in t.shape], t.dtype, t.device) for t in signature.tensors
        ]

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """The fake that stands for one of the model's own tensors."""
        if isinstance(tensor, FakeTensor):
            return tensor
        if id(tensor) not in self._constants:
            with undispatched():
                is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and TensorMetadata.of(tensor.detach())
            with undispatched() if is_plain else self.suspended():
                fake = fake_of(self.mode, tensor.detach())
                self._constants[id(tensor)] = tensor, fake
                self._lifted(tensor, fake)
        return self._constants[id(tensor)][1]

    def real(self, tensor: torch.Tensor, state: set[int]) -> torch.Tensor | None:
        """The model's own tensor behind a value, which now counts as read; None for `state` or any other."""
        found = (real for real, fake in self._constants.values() if fake is tensor)
        real = next(found, None) if isinstance(tensor, FakeTensor) else tensor
        with self.suspended():
            if real is None or storage(real) in state:
                return None
            self.read.add(storage(real))
        return real

    def lift(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call's arguments, with fakes for the model's own tensors."""
        return fx.node.map_aggregate((tuple(args), dict(kwargs)), self._lift)

    def call(self, op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = self.lift(args, kwargs)
        return self._run(traceable(op, args), args, kwargs)

    def mark(self, origin: ir.Origin | None) -> None:
        """Attribute the ops run since the last mark. Only a `Tracer` keeps them."""

    @staticmethod
    @contextlib.contextmanager
    def suspended() -> Iterator[None]:
        """Inside, ops run on real tensors and are not recorded."""
        with disable_current_modes(), DisableTorchFunction():
            yield

    def _lift(self, arg: Any) -> Any:
        return self.constant(arg) if isinstance(arg, torch.Tensor) else arg

    def _lifted(self, tensor: torch.Tensor, fake: torch.Tensor) -> None:
        """Called once for each new constant, while ops are suspended."""

    def _run(self, op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.mode, enable_python_dispatcher():
            return (shape_function(op, args) or op)(*args, **kwargs)
