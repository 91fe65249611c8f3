"""Multi-stream scheduling: a graph's independent branches become parallel branches of a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.cuda import driver
from porosx.ir import aliasing
from porosx.utils.compat import tree_leaves

MAX_STREAMS = 4
_MAX_HELD = 32 << 20
"""Bytes. Past it the rest of a fork runs in order, since such tensors fill the GPU by themselves."""

RunOp = Callable[[fx.Node, Any, Any], Any]
Predicate = Callable[[fx.Node], bool]
Fork = dict[fx.Node, int]
"""Consecutive ops, and the stream id of each. Stream 0 is the caller's."""


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    return node.target(*args, **kwargs)  # type: ignore[operator]


def is_kernel(node: fx.Node) -> bool:
    """Whether an op is likely to launch a kernel."""
    if not isinstance(node.target, ir.OpOverload) or node.target.is_view:
        return False
    return any("Tensor" in str(one.type) for one in node.target._schema.returns)


def forks(
    graph: fx.GraphModule, has_kernel: Predicate = is_kernel, pinned: Predicate = lambda node: False
) -> list[Fork]:
    """The spans of ops whose kernels can overlap. `pinned` ops keep to stream 0, and so to their order."""
    nodes = list(ir.calls(graph))
    place = {node: index for index, node in enumerate(nodes)}
    first_user = [min((place[u] for u in n.users if u in place), default=len(nodes)) for n in nodes]
    last_input = [max((place[u] for u in n.all_input_nodes if u in place), default=-1) for n in nodes]
    # A barrier depends on every op before it, and every op after it depends on the barrier.
    needed_by = [0, *accumulate(first_user, max)]
    needs = [len(nodes), *accumulate(reversed(last_input), min)][::-1]
    barriers = [
        index
        for index, node in enumerate(nodes)
        if needed_by[index] <= index <= needs[index + 1] or aliasing.has_effect(node)
    ]
    spans = (nodes[start + 1 : end] for start, end in pairwise([-1, *barriers, len(nodes)]))
    return [fork for span in spans if (fork := _assign_streams(span, has_kernel, pinned))]


def _assign_streams(nodes: list[fx.Node], has_kernel: Predicate, pinned: Predicate) -> Fork:
    """Each op follows one that it waits for anyway, or else starts a stream. Empty if nothing overlaps."""
    assigned: Fork = {}
    ends = [-1] * MAX_STREAMS
    awaited: dict[fx.Node, list[int]] = {}  # The last position on each stream that an op waits for.
    allowed = range(any(map(pinned, nodes)), MAX_STREAMS)
    last_work, overlaps = None, False
    for place, node in enumerate(nodes):
        before = [awaited[used] for used in node.all_input_nodes if used in assigned]
        after = [max(places) for places in zip([-1] * MAX_STREAMS, *before, strict=True)]
        free = [stream_id for stream_id in allowed if after[stream_id] == ends[stream_id]]
        stream_id = max(free, key=ends.__getitem__) if free else min(allowed, key=ends.__getitem__)
        stream_id = assigned[node] = 0 if pinned(node) else stream_id
        if has_kernel(node):
            overlaps |= (
                last_work is not None and last_work[0] != stream_id and after[last_work[0]] < last_work[1]
            )
            last_work = stream_id, place
        ends[stream_id] = after[stream_id] = place
        awaited[node] = after
    return assigned if overlaps else {}


def execute(graph: fx.GraphModule, plan: Sequence[Fork], inputs: Any, step: RunOp = _call) -> list[Any]:
    """As `ir.execute`. The forks overlap on the streams that graphs are recorded on, and nowhere else."""
    if not plan or not torch.cuda.is_initialized():
        return ir.execute(graph, inputs, step)
    with driver.side_streams(MAX_STREAMS - 1) as sides:
        if not sides:
            return ir.execute(graph, inputs, step)
        run = _ForkedRun(plan, [torch.cuda.current_stream(), *sides], step)
        try:
            return ir.execute(graph, inputs, run.step)
        finally:
            run.join()


class _ForkedRun:
    def __init__(self, plan: Sequence[Fork], streams: list[torch.cuda.Stream], step: RunOp) -> None:
        self._starts = {next(iter(fork)): fork for fork in plan}
        self._streams, self._step = streams, step
        self._fork: Fork = {}
        self._done: dict[fx.Node, torch.cuda.Event] = {}
        self._held: dict[fx.Node, Any] = {}
        """What streams share. Once freed it would be reused on one, while another still reads it."""

    def step(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node not in self._fork:
            self.join()
            self._fork = self._starts.get(node, {})
            for stream in self._sides():
                stream.wait_stream(self._streams[0])
        fork, stream_id = self._fork, self._fork.get(node)
        operands = _operands([*node.args, *node.kwargs.values()], [*args, *kwargs.values()])
        shared = {used: value for used, value in operands if fork.get(used) != stream_id}
        self._held |= shared
        if stream_id is None or (shared and _bytes(self._held) > _MAX_HELD):
            self.join()
            return self._step(node, args, kwargs)
        stream = self._streams[stream_id]
        for used in shared:
            if used in fork:
                stream.wait_event(self._done[used])
        with torch.cuda.stream(stream):
            result = self._step(node, args, kwargs)
        if any(fork.get(user, stream_id) != stream_id for user in node.users):
            self._done[node] = stream.record_event()
        return result

    def join(self) -> None:
        for stream in self._sides():
            self._streams[0].wait_stream(stream)
        self._fork = {}
        self._held.clear()

    def _sides(self) -> list[torch.cuda.Stream]:
        return [self._streams[stream_id] for stream_id in set(self._fork.values()) if stream_id]


def _operands(symbolic: Any, real: Any) -> Iterator[tuple[fx.Node, Any]]:
    """Each node among an op's arguments, with its value."""
    if isinstance(symbolic, fx.Node):
        yield symbolic, real
    elif isinstance(symbolic, tuple | list):
        for parts in zip(symbolic, real, strict=True):
            yield from _operands(*parts)


def _bytes(values: dict[fx.Node, Any]) -> int:
    leaves = tree_leaves([value for node, value in values.items() if node.op == "call_function"])
    return sum(one.numel() * one.element_size() for one in leaves if isinstance(one, torch.Tensor))
