"""`Program`: one straight-line graph, ready to run, with its engines loaded."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.assumptions import Assumptions
from porosx.calls.signature import Signature
from porosx.calls.structure import Structure
from porosx.cuda import branches
from porosx.engines import Executable, Session
from porosx.errors import OutOfProfileError
from porosx.ir import donation, engine_call
from porosx.runtime import analysis
from porosx.runtime.bindings import use_bindings
from porosx.runtime.replay import Replayer
from porosx.runtime.slots import Run, Workspace
from porosx.runtime.standby import Standby
from porosx.runtime.stored_trace import StoredTrace
from porosx.runtime.views import unread_outputs
from porosx.utils.compat import LazyGraphModule


@dataclass(eq=False)
class Part(Executable):
    """A lowered segment: its plan, and the graph that the plan was built from."""

    engine: str
    version: str
    packed: bytes
    """The plan, which after a refit may lack the weights that `executable` holds."""
    executable: Executable | None
    """None where no engine is to be had, so that `graph` runs in PyTorch."""
    graph: fx.GraphModule | None
    """With its constants on the host, since the engine has its own. None for a whole ONNX model."""
    device: torch.device
    standby: Part | None = None
    """The same graph on an engine that never compiles while it serves."""

    @property
    def plan(self) -> bytes:
        return self.executable.whole_plan(self.packed) if self.executable else self.packed

    @plan.setter
    def plan(self, plan: bytes) -> None:
        self.packed = plan

    @property
    def most_scratch_bytes(self) -> int:
        return max(
            (one.executable.scratch_bytes for one in (self, self.standby) if one and one.executable),
            default=0,
        )

    def standby_session(self, scratch: torch.Tensor) -> Session:
        return self._guarded(self.standby.session(scratch)) if self.standby else self.session(scratch)

    def prepared_session(self, scratch: torch.Tensor | None, shapes: Sequence[torch.Size]) -> Session:
        if self.executable is None:
            return self._run_in_torch
        return self._guarded(self.executable.prepared_session(scratch, shapes))

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        return (
            self._run_in_torch if self.executable is None else self._guarded(self.executable.session(scratch))
        )

    def growing_session(self, shared: torch.Tensor) -> Session:
        return self._guarded(self.executable.growing_session(shared)) if self.executable else self.session()

    def session_in_place(self, donated: Mapping[int, int]) -> Session | None:
        session = self.executable.session_in_place(donated) if self.executable else None
        return session and self._guarded(session)

    def _guarded(self, session: Session) -> Session:
        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            try:
                return session(inputs)
            except OutOfProfileError:  # A size that depends on data has left its range.
                if self.graph is None:
                    raise
                return self._run_in_torch(inputs)

        return run

    def _run_in_torch(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with plain_inference(self.device):
            results = self._torch_graph(*inputs)
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    @functools.cached_property
    def _torch_graph(self) -> fx.GraphModule:
        assert self.graph is not None
        return with_constants_on(self.graph, lambda node: node.meta["val"].device)


def with_constants_on(graph: fx.GraphModule, device_of: Callable[[fx.Node], torch.device]) -> fx.GraphModule:
    """A copy of a graph with each constant moved."""
    return with_tensors(graph, (ir.attribute(n).to(device_of(n)) for n in _attributes(graph)))


def with_tensors(graph: fx.GraphModule, tensors: Iterable[torch.Tensor]) -> fx.GraphModule:
    """A copy of a graph that takes the next of `tensors` for each `get_attr` node."""
    moved = {str(node.target): tensor for node, tensor in zip(_attributes(graph), tensors, strict=False)}
    nodes = fx.Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    copy = LazyGraphModule(moved, nodes)
    copy.meta.update(graph.meta)
    return copy


def _attributes(graph: fx.GraphModule) -> list[fx.Node]:
    return [node for node in graph.graph.nodes if node.op == "get_attr"]


@contextlib.contextmanager
def plain_inference(device: torch.device) -> Iterator[None]:
    """Types were settled when the graph was captured, so the caller's autocast must not change them."""
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class Program:
    """`graph` runs PyTorch's ops, and calls `parts[i]` wherever it has `engine_call(i, inputs)`."""

    def __init__(
        self,
        graph: fx.GraphModule,
        parts: Sequence[Part],
        signature: Signature,
        outputs: Structure,
        device: torch.device,
        *,
        use_cuda_graph: bool = True,
        needs_dense: Sequence[int] = (),
        props: analysis.GraphProperties | None = None,
        views: fx.GraphModule | None = None,
    ) -> None:
        self.graph = graph
        self.parts = list(parts)
        self.signature = signature
        self.outputs = outputs
        self.device = device
        self.use_cuda_graph = use_cuda_graph and device.type == "cuda"
        self.needs_dense = tuple(needs_dense)
        """The inputs whose strides decide the result. Other strides than the traced ones are a miss."""
        self.dense = Assumptions(contiguous=self.needs_dense, offset=self.needs_dense)
        self.views = views
        """Where results share memory, makes them from the graph's inputs and outputs (`runtime/views.py`)."""
        self.engines = sum(part.executable is not None for part in self.parts)
        self.scratch_bytes = max((part.most_scratch_bytes for part in self.parts), default=0)
        self.props = props or analysis.GraphProperties(
            analysis.written_inputs(graph), analysis.why_not_capturable(graph, device)
        )
        self.written = frozenset(self.props.written)
        self.state = ir.state(graph)
        self.capture_blocker = self.props.capture_blocker or next(
            (f"{p.engine} cannot be recorded" for p in self.parts if not _capturable(p)), None
        )
        """Why the program cannot replay as one CUDA graph."""
        self._donated = donation.donations(graph, [part.graph for part in self.parts])
        self.partition: dict[str, Any] = {}
        """For a refit: how its graph was cut into segments (`lowering/refit.py`)."""
        self.trace: StoredTrace | None = None
        """For a refit: the graph that it was captured as, where it is the whole model."""
        self.recording: Any = None
        """For a refit: how its constants follow from that graph's (`lowering/replay.py`). No file has it."""
        self._code = _with_sessions(graph)

    def with_graphs(
        self, graph: fx.GraphModule, parts: Sequence[Part], views: fx.GraphModule | None
    ) -> Program:
        """The same program on other weights or other state."""
        kept: Any = {name: getattr(self, name) for name in ("use_cuda_graph", "needs_dense", "props")}
        other = Program(graph, parts, self.signature, self.outputs, self.device, views=views, **kept)
        other.partition, other.trace = self.partition, self.trace
        return other

    def bind(self, session: Callable[[Executable], Session], *, forked: bool = False) -> Run:
        """The program as a function of its inputs, on the sessions that `session` makes.

        `forked` is for recording: it is slower on the host, and puts independent ops side by side.
        """
        in_place = {
            index: self.parts[index].session_in_place(pairs) for index, pairs in self._donated.items()
        }
        sessions = [in_place.get(index) or session(part) for index, part in enumerate(self.parts)]
        forward, device = self._run_forked if forked and self._forks else self._code.forward, self.device

        def run(inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            if not torch.is_autocast_enabled(device.type):
                return forward(sessions, *inputs)
            with plain_inference(device):
                return forward(sessions, *inputs)

        return run

    @functools.cached_property
    def _forks(self) -> list[branches.Fork]:
        def is_engine(node: fx.Node) -> bool:
            return node.target is engine_call

        # Engines share their activation memory, so they take turns.
        return branches.forks(self.graph, lambda node: is_engine(node) or branches.is_kernel(node), is_engine)

    def _run_forked(self, sessions: Sequence[Session], *inputs: torch.Tensor) -> Sequence[Any]:
        def step(node: fx.Node, args: Any, kwargs: Any) -> Any:
            target: Any = node.target
            return sessions[args[0]](args[1]) if target is engine_call else target(*args, **kwargs)

        return branches.execute(self.graph, self._forks, inputs, step)

    def bind_to(self, workspace: Workspace) -> Run:
        """As one CUDA graph if that is safe, else with a graph for each engine."""

        def direct(part: Executable) -> Session:
            return part.session(workspace.scratch)

        def replayed(part: Any) -> Any:
            inputs = ir.placeholders(part.graph or self.graph)
            static = all(ir.is_static(node.meta["val"]) for node in inputs) and not self.signature.symbols
            record = self.use_cuda_graph and _capturable(part)
            make, standby = functools.partial(direct, part), None
            if part.standby and record:
                standby = Standby(workspace, lambda session, forked: session(part))
            return Replayer(make, workspace, static=static, record=record, standby=standby).run

        if self.capture_blocker or not self.use_cuda_graph:
            return self.bind(replayed)
        static = not self.signature.symbols
        make = functools.partial(self.bind, direct, forked=True)
        standby = Standby(workspace, self.bind) if any(part.standby for part in self.parts) else None
        written, unread = self.props.written, unread_outputs(self.views, len(self.signature.tensors))
        return Replayer(make, workspace, static=static, written=written, unread=unread, standby=standby).run

    def describe_replay(self) -> str:
        if not self.use_cuda_graph:
            return "off" if self.device.type == "cuda" else ""
        if self.capture_blocker is None:
            return "one graph"
        return f"{'one graph for each engine' if self.engines else 'none'}, because {self.capture_blocker}"


def _capturable(part: Part) -> bool:
    return part.executable is not None and part.executable.capturable


def _with_sessions(graph: fx.GraphModule) -> fx.GraphModule:
    """Code that takes the sessions as its first argument, and calls them."""
    code = fx.Graph()
    sessions = code.placeholder("sessions")
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.graph.nodes:
        if node.target is engine_call:
            session = code.call_function(operator.getitem, (sessions, node.args[0]))
            copies[node] = code.call_method(
                "__call__", (session, fx.map_arg(node.args[1], copies.__getitem__))
            )
        else:
            copies[node] = code.node_copy(node, copies.__getitem__)
    return fx.GraphModule(graph, use_bindings(code))
