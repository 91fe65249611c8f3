"""The pass contract, and the manager that runs passes and checks the graph after each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from porosx.options import PorosOptions


@dataclass(frozen=True)
class PassContext:
    """What a pass may know besides its graph."""

    options: PorosOptions
    device: torch.device
    engine: str = "torch"
    """The name of the engine that the graph is headed for."""
    supports: Callable[[fx.Node], str | None] = lambda node: None
    """Why that engine cannot run an op, or None if it can."""
    samples: Sequence[Sequence[torch.Tensor]] = field(default_factory=list)
    """Real inputs of the graph. A pass that runs them leaves them, the state and the RNG as they were."""
