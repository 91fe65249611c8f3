"""`compiled.stats`."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field


@dataclass
class Stats:
    """Counts since `compile` or `load` returned."""

    engine_calls: int = 0
    """Runs of an engine: a call to a model of three engine segments adds three."""
    misses: int = 0
    """Calls that differed from what was compiled, and so ran the original model."""
    region_misses: int = 0
    """Runs of one region inside control flow that fell outside its engines' shapes, and so ran in PyTorch."""
    standby_calls: int = 0
    """Those engine calls that the Triton engine took, since TensorRT had not prepared their shape."""
    graph_captures: int = 0
    """CUDA graphs recorded, those made while compiling included."""
    graph_replays: int = 0
    capture_failures: set[str] = field(default_factory=set)
    """Why a CUDA graph could not be recorded, where one could not. That work runs directly."""
    in_callers_graph: bool = False
    """Whether a call has been captured in a CUDA graph of the caller's own."""

    def __getitem__(self, name: str) -> int:
        return asdict(self)[name]

    def reset_calls(self) -> None:
        self.engine_calls = self.misses = self.region_misses = self.graph_replays = self.standby_calls = 0
