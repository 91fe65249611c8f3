"""The interface of an engine: say what it supports, build a segment into bytes, and load those bytes."""

from __future__ import annotations

import contextlib
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch
from torch import fx

from porosx.calls.signature import ShapeRange
from porosx.ir.quantization import Kernels
from porosx.options import PorosOptions

Session = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
"""Runs a segment on the current stream, for one thread at a time.

It takes tensors of any strides, writes to none, and returns new contiguous tensors that the caller owns.
A shape outside the built range raises `OutOfProfileError`.
"""
Allocator = Callable[[Sequence[int], torch.dtype], torch.Tensor]
result_allocator = contextvars.ContextVar[Allocator | None]("result_allocator", default=None)


@contextlib.contextmanager
def results_from(allocator: Allocator | None) -> Iterator[None]:
    """In this thread, a session that can write its results anywhere takes their memory from `allocator`."""
    token = result_allocator.set(allocator)
    try:
        yield
    finally:
        result_allocator.reset(token)


class Executable(ABC):
    """A loaded plan. It holds the weights, and any number of sessions share it."""

    capturable: ClassVar[bool] = False
    """Whether a session's work can be recorded in a CUDA graph."""

    scratch_bytes: int = 0
    """The activation memory that a session needs during a call."""

    fused_share = 0.0
    """How much of its work is in hand-tuned kernels, where it knows."""

    summary = ""
    """What the report should say of how the segment runs."""

    @abstractmethod
    def session(self, scratch: torch.Tensor | None = None) -> Session:
        """A new session. `scratch` has at least `scratch_bytes`; without it the session finds its own."""

    def prepared_session(self, scratch: torch.Tensor | None, shapes: Sequence[torch.Size]) -> Session:
        """A new session that will not compile for these shapes. Making it leaves `scratch` alone."""
        return self.session(scratch)

    def growing_session(self, shared: torch.Tensor) -> Session:
        """A session that takes turns with others, and may enlarge `shared` as its activation memory."""
        return self.session()

    def session_in_place(self, donated: Mapping[int, int]) -> Session | None:
        """A session that may write each of these outputs over that input (see `ir/donation.py`)."""
        return None

    def release_idle(self) -> None:  # noqa: B027
        """Free what it keeps of sessions that have ended, so that other executables can reuse the memory."""

    def kernel_cache(self) -> bytes | None:
        """Kernels compiled since loading, for `Engine.load` to reuse."""
        return None

    def whole_plan(self, plan: bytes) -> bytes:
        """Its plan, with any weights that `Engine.refit` has left out of it."""
        return plan


Loaded = tuple[bytes, Executable]
"""A plan that may lack its weights, and an executable that has them."""


class Engine(ABC):
    """One back end, set up for one device and one set of options."""

    name: ClassVar[str]
    suffix: ClassVar[str]
    """Of a plan written to a file of its own."""
    devices: ClassVar[tuple[str, ...]]
    """The types of device that it runs on."""
    speed_passes: ClassVar[bool] = False
    """Whether it gains from the passes that only rearrange arithmetic for tensor cores."""
    updates_in_place: ClassVar[bool] = False
    """Whether its executables have `session_in_place`."""
    repacks_weights: ClassVar[bool] = False
    """Whether it holds a second copy of each weight on the host, so that a folded one is a third."""
    compiles_at_load: ClassVar[bool] = False
    """Whether its plan is only a graph, and so of no use to another program."""
    external_weights: ClassVar[bool] = False
    """Whether its plan refers to the segment's constants instead of holding them. See `load_with`."""
    refittable: ClassVar[bool] = False
    """Whether it has `refit`. Otherwise new weights mean a new build."""
    builds_aside: ClassVar[bool] = False
    """Whether its library may build as one long `awaited`, in which there is time to build its rivals."""
    reads_onnx: ClassVar[bool] = False
    """Whether it has `build_onnx`."""
    backup: ClassVar[str | None] = None
    """The engine behind it under `engine="auto"`."""
    care = ""
    """How an engine from `more_exact` raises precision, in words for the report and the cache key."""

    standalone_plans = True
    """Whether TorchScript or C++ may load its plans. If not, they may leave out their weights."""
    times_kernels = True
    """Whether choosing kernels by timing them is worth its while."""

    def __init__(self, options: PorosOptions, device: torch.device) -> None:
        self.options = options
        self.device = device

    @abstractmethod
    def unavailable(self) -> str | None:
        """Why this engine cannot run on this device here, with the command that installs it."""

    @abstractmethod
    def version(self) -> str:
        """The library and hardware that a plan is tied to. Equal versions can share plans."""

    @abstractmethod
    def supports(self, node: fx.Node) -> str | None:
        """Why an op cannot run in this engine, or None if it can.

        It is asked about ops that produce tensors, never about `getitem` or arithmetic on sizes.
        """

    @abstractmethod
    def build(self, segment: fx.GraphModule) -> bytes:
        """The plan for a graph from tensors to distinct tensors, with no side effect. Raises `EngineError`.

        Sizes are computed inside the graph, from `aten.sym_size` of its own tensors. `ir.shape_range` of each
        placeholder gives the range to build for. A placeholder may serve for its size alone.
        """

    def refit(self, plan: bytes, old: fx.GraphModule, new: fx.GraphModule) -> bytes | Loaded:
        """The plan for `new`, which is `old` with other constants. An `EngineError` says why to build it."""
        raise NotImplementedError

    def describe_refit(self) -> str:
        """What `refit` does, to follow "engines" in the report."""
        return "took the new weights"

    def rebuild(self, plan: bytes, segment: fx.GraphModule) -> bytes:
        """`build`, after `refit` has refused. It may reuse parts of `plan`, and prepare for more refits."""
        return self.build(segment)

    def build_onnx(self, model: bytes, ranges: dict[str, ShapeRange]) -> bytes:
        """The plan for an ONNX model. `ranges` has its dynamic inputs by name. Raises `EngineError`."""
        raise NotImplementedError

    def parse_onnx(self, model: Callable[[], bytes]) -> str | None:
        """Raise the `EngineError` that shows without a build. Returns what could not be checked here."""
        return None

    def kernels(self, format: str) -> Kernels | str:
        """How it runs a value of `PorosOptions.quantize` on this hardware, or why it cannot.

        With `Kernels`, `supports` and `build` meet the ops of `porosx.ir.quantization`.
        """
        return f"the {self.name} engine has no 8-bit kernels"

    def forces_tf32(self) -> str | None:
        """The name of the library, if it computes float32 products in TF32 whatever the options say."""
        return None

    def far_slower(self, nodes: Sequence[fx.Node]) -> str | None:
        """Why this engine is known to be far slower on these ops than the one behind it, if it is."""
        return None

    def cannot_beat(self, rival: Executable, nodes: Sequence[fx.Node]) -> str | None:
        """Why building these ops to time them against `rival` would be a waste, if it would."""
        return None

    def recompiles(self, nodes: Sequence[fx.Node]) -> bool:
        """Whether a segment of these ops would compile again while it serves."""
        return False

    def fingerprint(self) -> str:
        """A digest of the user's code that takes part in a build, for the engine cache."""
        return ""

    def more_exact(self, segment: fx.GraphModule) -> Iterator[Engine]:
        """Slower ways to build a segment whose rounding error was too large, the fastest first."""
        return iter(())

    @abstractmethod
    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        """Raises `EngineError`."""

    def load_with(
        self, plan: bytes, weights: Sequence[torch.Tensor], kernel_cache: bytes | None = None
    ) -> Executable:
        """`load` for a segment's plan. It may keep `weights`, the `ir.constants`, but not write them."""
        return self.load(plan, kernel_cache)

    @classmethod
    def standalone(cls, plan: bytes, weights: Sequence[torch.Tensor]) -> bytes:
        """The plan with its weights inside, for another program."""
        return plan
