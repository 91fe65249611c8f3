"""`Report`: what was lowered, what was not, and why."""

from __future__ import annotations

from dataclasses import dataclass, field

from porosx.report.records import TORCH, Check, PassRecord, Segment, Value


@dataclass
class Report:
    model: str
    device: str
    engine: str
    precision: str
    """`fp32`, `fp16` or `bf16`."""
    route: str = ""
    inputs: list[Value] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    """In execution order."""
    passes: list[PassRecord] = field(default_factory=list)
    check: Check = field(default_factory=Check)
    """Of the whole model."""
    cuda_graph: str = ""
    """Whether calls replay as a CUDA graph and, if not, why."""
    notes: list[str] = field(default_factory=list)
    compile_seconds: float | None = None
    """None where nothing was built, as in `explain`."""

    @property
    def coverage(self) -> float:
        """The share of non-constant ops that run inside engines."""
        total = sum(len(segment.details) for segment in self.segments)
        lowered = sum(len(segment.details) for segment in self.segments if segment.engine != TORCH)
        return lowered / total if total else 0.0

    @property
    def error(self) -> float | None:
        """The whole model's relative error against PyTorch, if it was checked."""
        return self.check.error
