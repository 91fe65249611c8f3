"""The parts of a report, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field

TORCH = "torch"


@dataclass
class Op:
    """One op of the user's model."""

    name: str
    module: str = ""
    source: str = ""
    reason: str | None = None
    """Why it stays in PyTorch."""
    advice: str | None = None
    """What to change so that it need not."""
    flops: int = 0


@dataclass
class TensorInfo:
    """A tensor at a boundary."""

    name: str
    dtype: str
    shape: list[str]
    """Each dimension as `224`, as `1..32`, or as `?` where it has no bound."""


Value = TensorInfo  # The name that pickles of format 1 hold.


@dataclass
class Check:
    """The outcome of a comparison with PyTorch."""

    verdict: str = "unchecked"
    """`verified`, `inconclusive`, `mismatch` or `unchecked`."""
    error: float | None = None
    bound: float | None = None
    detail: str = ""


@dataclass
class Segment:
    """Ops that run together, in one engine or in PyTorch."""

    engine: str
    details: list[Op]
    inputs: list[TensorInfo] = field(default_factory=list)
    outputs: list[TensorInfo] = field(default_factory=list)
    after: list[int] = field(default_factory=list)
    """The indices, in `Report.segments`, of the segments whose results it reads."""
    region: str = ""
    """Which region and shape it belongs to, where there are several."""
    check: Check = field(default_factory=Check)
    build_seconds: float | None = None
    cached: bool = False
    milliseconds: float | None = None
    """Its time in a call, once `PorosModule.profile` has measured it."""
    reached: bool = True
    """False in a branch that no example takes."""

    @property
    def ops(self) -> list[str]:
        return [op.name for op in self.details]

    @property
    def reason(self) -> str | None:
        """Why it stays in PyTorch, else None."""
        if self.engine != TORCH:
            return None
        return "; ".join(dict.fromkeys(op.reason for op in self.details if op.reason))

    @property
    def flops(self) -> int:
        return sum(op.flops for op in self.details)

    @property
    def error(self) -> float | None:
        return self.check.error


@dataclass
class PassRecord:
    """What one pass changed."""

    name: str
    nodes_before: int
    nodes_after: int
    removed: dict[str, int] = field(default_factory=dict)
    added: dict[str, int] = field(default_factory=dict)
    seconds: float = 0.0
    region: str = ""

    @property
    def changed(self) -> bool:
        return bool(self.removed or self.added) or self.nodes_before != self.nodes_after


@dataclass
class LayerFormat:
    """What one convolution or linear layer computes in, and why."""

    name: str
    format: str
    """`int8`, `int8_weights` or `fp8`; or the wider type that it stays in, such as `fp32`."""
    reason: str


@dataclass(repr=False)
class ReportData:
    """How a model was partitioned."""

    model: str
    device: str
    engine: str
    precision: str
    """`fp32`, `fp16` or `bf16`; or the format of a quantised model, such as `int8`."""
    route: str = ""
    inputs: list[TensorInfo] = field(default_factory=list)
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
    speedup: float | None = None
    """The baseline's time over the compiled model's on the last example, from a brief timing."""
    original_milliseconds: float | None = None
    """The baseline's time in that timing."""
    quantization: list[LayerFormat] = field(default_factory=list)
    """Each convolution and linear layer, where `quantize` is set or the model is quantised already."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"quantization": []} | state)  # A released pickle has no such field.

    @property
    def baseline(self) -> str:
        """What `speedup` is measured against."""
        return "plain ONNX Runtime" if self.route == "onnx" else "eager"

    @property
    def coverage(self) -> float:
        """The share of non-constant ops that run inside engines, of the segments that are reached."""
        reached = [segment for segment in self.segments if segment.reached]
        total = sum(len(segment.details) for segment in reached)
        lowered = sum(len(segment.details) for segment in reached if segment.engine != TORCH)
        return lowered / total if total else 0.0

    @property
    def error(self) -> float | None:
        """The whole model's relative error against PyTorch, if it was checked."""
        return self.check.error

    @property
    def flops(self) -> int:
        """An estimate for the optimum shapes, summed over every segment."""
        return sum(segment.flops for segment in self.segments)
