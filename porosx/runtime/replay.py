"""Replay a session as a CUDA graph, one for each shape that recurs."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import Future
from itertools import starmap
from typing import Any, NamedTuple

import torch

from porosx.cuda import driver
from porosx.cuda.copies import Copies, PlainTensors, is_plain, load_kernels, with_kernels_only
from porosx.cuda.driver import gpu_setup
from porosx.errors import EngineError, summary
from porosx.runtime.slots import NOT_WARM, Run, Workspace
from porosx.runtime.standby import Standby, may_wait
from porosx.utils.compat import empty_strided_cuda

MAX_GRAPHS = 8
"""For each slot and program; the one used longest ago goes first."""
_MAX_SHAPES_COUNTED = 4096
_RECURS, _RECURS_WHEN_FULL = 2, 16
_IDLE = 16 * MAX_GRAPHS  # calls
_address = torch.Tensor.data_ptr


class _CapturedCall:
    """A graph, the sessions that it was recorded from, and the buffers that it reads and writes."""

    def __init__(
        self, run: Run, inputs: Sequence[torch.Tensor], written: Sequence[int], unread: Collection[int]
    ) -> None:
        self.run = run
        self._unread = unread
        self._written = written
        self._written_on_gpu = [index for index in written if inputs[index].is_cuda]
        self.used = 0
        with torch.inference_mode(False):
            self._inputs = [torch.empty(t.shape, dtype=t.dtype, device=t.device) for t in inputs]
        self._on_gpu = [index for index, tensor in enumerate(inputs) if tensor.is_cuda]
        self._on_host = [index for index, tensor in enumerate(inputs) if not tensor.is_cuda]

    def warm_up(self, inputs: Sequence[torch.Tensor], stream: torch.cuda.Stream) -> list[Any]:
        """The run that must precede a capture. It is a real call, so state advances only once."""
        caller = torch.cuda.current_stream()
        for buffer, tensor in zip(self._inputs, inputs, strict=True):
            buffer.copy_(tensor)
        stream.wait_stream(caller)
        try:
            with torch.cuda.stream(stream):
                outputs = self.run(self._inputs)
        finally:
            caller.wait_stream(stream)
        given = {id(tensor): index for index, tensor in enumerate(self._inputs)}
        self._copied = [
            at
            for at, one in enumerate(outputs)
            if isinstance(one, torch.Tensor) and id(one) not in given and at not in self._unread
        ]
        # Where each result is among the inputs, the outputs and their copies, put end to end.
        self._places = [given.get(id(one), at) for at, one in enumerate(outputs, len(inputs))]
        for place, at in enumerate(self._copied, len(inputs) + len(outputs)):
            self._places[at] = place
        results = self._results(inputs, outputs, [outputs[at].clone() for at in self._copied], self._written)
        stream.wait_stream(caller)  # `outputs` goes back to the allocator, which may reuse it on `stream`.
        return results

    def capture(self, workspace: Workspace) -> None:
        def record() -> Sequence[Any]:
            self._copy_in = Copies([self._inputs[index] for index in self._on_gpu], inward=True)
            outputs = self.run(self._inputs)
            self._outputs = [_dense(outputs[at]) for at in self._copied]
            self._copy_out = Copies(self._outputs, inward=False)
            self._copy_back = Copies([self._inputs[index] for index in self._written_on_gpu], inward=False)
            return outputs

        load_kernels(workspace.stream.device.index)
        with torch.cuda.stream(workspace.stream), gpu_setup:
            self._graph = with_kernels_only(driver.Graph(record, workspace.pool)).instantiate()
        self._layouts = [(tuple(one.shape), one.stride(), one.dtype) for one in self._outputs]

    def replay(self, inputs: Sequence[torch.Tensor], stream: int) -> list[Any]:
        graph = self._graph
        sources = inputs if type(inputs) is PlainTensors and not self._on_host else self._staged(inputs)
        self._copy_in.set_addresses(graph, [*map(_address, sources)])
        copies = [*starmap(empty_strided_cuda, self._layouts)]
        self._copy_out.set_addresses(graph, [*map(_address, copies)])
        left = self._written and self._write_back_in_graph(inputs)
        graph.launch(stream)
        if not left and len(copies) == len(graph.result):
            return copies
        return self._results(inputs, graph.result, copies, left)

    def _staged(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What the graph is to copy in. An input that it cannot read goes to its buffer now."""
        for index in self._on_host:
            self._inputs[index].copy_(inputs[index])
        return [
            tensor if is_plain(tensor := inputs[index]) else self._inputs[index].copy_(tensor)
            for index in self._on_gpu
        ]

    def _write_back_in_graph(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        """Returns the written inputs that the graph cannot copy to."""
        plain = {index: inputs[index] for index in self._written_on_gpu if is_plain(inputs[index])}
        targets = [plain.get(index, self._inputs[index]).data_ptr() for index in self._written_on_gpu]
        self._copy_back.set_addresses(self._graph, targets)
        torch.autograd.graph.increment_version(plain.values())
        return [index for index in self._written if index not in plain]

    def _results(
        self,
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[Any],
        copies: list[Any],
        written: Sequence[int],
    ) -> list[Any]:
        for index in written:
            inputs[index].copy_(self._inputs[index])
        return [*map((*inputs, *outputs, *copies).__getitem__, self._places)]


def _dense(output: torch.Tensor) -> torch.Tensor:
    """The output with no gap or overlap, so that a tensor of its strides has room for just its bytes."""
    if not output.is_cuda or output.layout != torch.strided:
        raise EngineError(f"a graph cannot return a {output.layout} tensor on {output.device}")
    return output if is_plain(output) else output.clone()


class _Pending(NamedTuple):
    key: Hashable
    run: Future[Run]
    since: int


class Replayer:
    """`run` is like what `make` returns. Each graph has its own, as a context must keep its shape.

    The caller must not use the outputs in `unread`, which are not copied out of the graph's memory.
    """

    def __init__(
        self,
        make: Callable[[], Run],
        workspace: Workspace,
        *,
        static: bool,
        record: bool = True,
        written: Sequence[int] = (),
        unread: Collection[int] = (),
        standby: Standby | None = None,
    ) -> None:
        self._make = make
        self._standby = standby
        self._pending: _Pending | None = None
        self._workspace = workspace
        self._static = static
        self._recordable = record
        self._written, self._unread = written, unread
        self._direct: Run | None = None
        self._claimed: list[Hashable] = []
        self._recordings: OrderedDict[Hashable, _CapturedCall] = OrderedDict()
        self._seen: dict[Hashable, int] = {}
        self._calls = 0

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        key = None if self._static else tuple([tensor.shape for tensor in inputs])
        recording = self._recordings.get(key)
        if self._workspace.in_callers_graph:
            return (recording.run if recording else self._claim_direct(key))(inputs)
        self._calls += 1
        if recording is not None:
            if key is not None:
                recording.used = self._calls
                self._recordings.move_to_end(key)
            self._workspace.stats.graph_replays += 1
            return recording.replay(inputs, self._workspace.caller)
        if not (self._recordable and self._recurs(key)):
            return self._run_directly(inputs)
        if self._standby is None or may_wait.get():
            return self._record(key, inputs, self._make)
        return self._record_once_prepared(key, inputs, self._standby)

    def _run_directly(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        if self._direct is None:
            with gpu_setup:
                self._direct = (self._standby.make if self._standby else self._make)()
                return self._direct(inputs)
        return self._direct(inputs)

    def _record_once_prepared(
        self, key: Hashable, inputs: Sequence[torch.Tensor], standby: Standby
    ) -> Sequence[Any]:
        """One shape is prepared at a time. One that does not come back gives way as an idle graph would."""
        pending = self._pending
        if pending and pending.run.done():
            with driver.gpu_setup_if_free() as free:
                if free and (error := pending.run.exception()):
                    self._give_up(error)
                elif free and pending.key == key:
                    self._pending = None
                    return self._record(key, inputs, pending.run.result)
                elif free and self._seen[key] >= _RECURS_WHEN_FULL and self._calls - pending.since >= _IDLE:
                    self._seen.clear()
                    self._pending = pending = None
        results = self._run_directly(inputs)
        if pending is None:
            self._pending = _Pending(key, standby.prepare(), self._calls)
        return results

    def _give_up(self, error: BaseException) -> None:
        self._recordable = False
        self._workspace.stats.capture_failures.add(summary(error))

    def _claim_direct(self, key: Hashable) -> Run:
        """The sessions that have no graph yet can serve the caller's, for one shape."""
        if self._direct is None or self._claimed not in ([], [key]):
            raise EngineError(NOT_WARM)
        self._claimed = [key]
        return self._direct

    def _recurs(self, key: Hashable) -> bool:
        if self._static:
            return True
        if len(self._seen) >= _MAX_SHAPES_COUNTED:
            self._seen.clear()
        self._seen[key] = self._seen.get(key, 0) + 1
        if len(self._recordings) < MAX_GRAPHS:
            return self._seen[key] >= _RECURS
        # A recording costs as much as thousands of replays save, so shapes in use must not evict each other.
        oldest = next(iter(self._recordings.values()))
        return self._seen[key] >= _RECURS_WHEN_FULL and self._calls - oldest.used >= _IDLE

    def _record(
        self, key: Hashable, inputs: Sequence[torch.Tensor], make: Callable[[], Run]
    ) -> Sequence[Any]:
        if len(self._recordings) >= MAX_GRAPHS:
            self._seen.clear()
            torch.cuda.current_stream().synchronize()  # The graph that goes may still be running.
            with gpu_setup:
                self._recordings.popitem(last=False)
        with gpu_setup:  # A first run loads kernels.
            run = make()
            with driver.allocating_on(self._workspace.stream):  # Or they could pin the caller's blocks.
                recording = _CapturedCall(run, inputs, self._written, self._unread)
            results = recording.warm_up(inputs, self._workspace.stream)
        try:
            recording.capture(self._workspace)
        except Exception as error:
            self._give_up(error)
            if self._standby is None:
                self._direct = recording.run
            return results
        recording.used = self._calls
        self._recordings[key] = recording
        self._workspace.stats.graph_captures += 1
        return results
