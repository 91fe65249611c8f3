"""The result of capture: traces, regions, and the shell around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import fx, nn

from porosx.calls.assumptions import AutogradReads
from porosx.calls.signature import Call, Signature
from porosx.calls.structure import Structure


@dataclass
class Trace:
    """A straight-line graph (see `porosx.ir`), and the calls that it is right for."""

    graph: fx.GraphModule
    """Its placeholders are the tensors of `Call.flatten`, one for each, in order."""
    signature: Signature
    """With dimensions that the model ties together sharing a symbol, and every guard that matters."""
    outputs: Structure
    """How the graph's flat outputs nest into the result."""
    examples: list[Call]
    """Real calls inside the signature, as they were before the model could write to them."""
    views: fx.GraphModule | None = None
    """Set by lowering where results share memory. The graph may then have further outputs, which it uses."""


@dataclass
class Region:
    """A part of the model with no data-dependent control flow. A plain model is one region."""

    name: str
    traces: list[Trace]
    original: Callable[..., Any]
    """The same part for any arguments, unspecialised. It shares the model's state with the traces."""


@dataclass(frozen=True)
class ShellOp:
    """An op that stays in the shell."""

    name: str
    reason: str
    module: str = ""
    source: str = ""
    before: int = 0
    """The index of the region that follows it in program order."""


class Shell(Protocol):
    """The code around the regions: TorchScript control flow, or a Python module around its children."""

    ops: list[ShellOp]

    def bind(self, regions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """The model's `forward`, with each region replaced by a callable that stands for its `original`.

        Several bindings may live at once, all sharing the model's state. A binding is safe from many threads,
        and holds the callables no longer than it lives.
        """
        ...


@dataclass
class Capture:
    """A model as regions. Without a shell there is exactly one, and its calls are the model's."""

    route: str
    """How it was captured, for the report: `torchscript`, `export`, `script`, `trace` or `children`."""
    regions: list[Region]
    original: Callable[..., Any]
    """What a miss runs: the model for any arguments. It shares the model's state with the regions."""
    shell: Shell | None = None
    notes: list[str] = field(default_factory=list)
    """For the report, such as why an earlier route was passed over."""
    autograd: AutogradReads = field(default_factory=AutogradReads)
    """What the code in and under a shell asks. Without a shell, the traces' signatures say so."""


class ModelCopy(Protocol):
    """What the runtime needs of the private copy of the user's model."""

    module: nn.Module
    name: str

    def preserved(self) -> AbstractContextManager[Any]: ...

    def offload(self, keep: Iterable[torch.Tensor] = ()) -> None: ...

    def reload(self) -> None: ...
