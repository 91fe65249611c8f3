"""Run a launch plan. Nothing here compiles, or needs Triton."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from porosx.cuda import driver, kernels
from porosx.engines.base import Executable, Session
from porosx.engines.triton import dynamic
from porosx.engines.triton.growing import GrowingSession
from porosx.engines.triton.plan import ALIGNMENT, START, Plan, Step, View
from porosx.ir import aliasing
from porosx.utils.compat import is_capturing, raw_stream, tree_leaves

Memory = dict[int, torch.Tensor]


class TritonExecutable(Executable):
    capturable = True

    def __init__(self, plan: Plan, device: torch.device, *, use_cuda_graph: bool = True) -> None:
        self.use_cuda_graph, self._sizes = use_cuda_graph, plan.range and dynamic.Sizes(plan)
        self.plan, self.device, self.scratch_bytes, self.summary = (
            plan,
            device,
            plan.arena_bytes,
            plan.summary,
        )
        self._grows = bool(plan.range and plan.range.blocks)
        if (
            plan.range
            and self._grows
            and any(one and one.buffer > len(plan.constants) for one in plan.range.inputs)
        ):
            self.scratch_bytes = 0  # It keeps a cache, whose range is far wider than any call.
        self.fused_share = 1 - len(plan.unfused) / max(1, len(plan.usual_steps))
        self.functions = [
            kernels.load(device.index, one.cubin, one.name, one.shared_bytes) for one in plan.kernels
        ]

    def session_in_place(self, donated: Mapping[int, int]) -> Session:
        return self.session(None, set(donated.values()))

    def growing_session(self, shared: torch.Tensor, donated: Container[int] = ()) -> Session:
        if not (self._sizes and self._grows):
            return self.session()
        return GrowingSession(
            self.plan, self._sizes, lambda plan: self._fitted_session(plan, shared, donated)
        )

    def session(self, scratch: torch.Tensor | None = None, donated: Container[int] = ()) -> Session:
        """`donated` has the inputs that it may write to."""
        if self._sizes and self._grows and (scratch is None or not self.scratch_bytes):
            return self.growing_session(torch.empty(0, dtype=torch.uint8, device=self.device), donated)
        if self._sizes:
            return self._dynamic_session(self._sizes, scratch, donated)
        bound: dict[int, tuple[list[int], kernels.BoundKernel]] = {}

        def launch(step: Step, memory: Memory) -> None:
            values = _addresses(step, memory)
            if id(step) not in bound or bound[id(step)][0] != values:
                bound[id(step)] = values, self.bind(step, values, step.programs)
            bound[id(step)][1](raw_stream(self.device.index))

        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with torch.cuda.device(self.device):
                return execute(self.plan, self.device, inputs, scratch, launch, donated)

        return run

    def _fitted_session(self, plan: Plan, shared: torch.Tensor, donated: Container[int]) -> Session:
        """Its arena starts as NaN, so that verification shows a read of what was never written."""
        fitted = copy.copy(self)
        fitted.plan = plan
        with torch.inference_mode(shared.is_inference()):
            if len(shared) < plan.arena_bytes:  # Other sessions keep the memory that they have.
                shared.data = shared.new_empty(0)
                shared.data = shared.new_full((plan.arena_bytes,), 0xFF)
            arena = shared[: plan.arena_bytes].detach()
        return fitted._dynamic_session(dynamic.Sizes(plan), arena, donated)

    def _dynamic_session(
        self, sizes: dynamic.Sizes, arena: torch.Tensor | None, donated: Container[int]
    ) -> Session:
        if arena is None:
            arena = torch.empty(self.plan.arena_bytes, dtype=torch.uint8, device=self.device)
        memory = dict(enumerate([arena, *self.plan.constants]))
        session = dynamic.DynamicSession(self.plan, sizes, memory, _GraphLauncher(self, memory), donated)

        def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with torch.cuda.device(self.device):
                return session(inputs)

        return run

    def bind(self, step: Step, values: list[int], programs: int, overlap: bool = True) -> kernels.BoundKernel:
        assert isinstance(step.work, int)
        kernel, arguments = self.plan.kernels[step.work], list[int | kernels.TensorMap]()
        boxes = iter(kernel.boxes)
        for one, value in zip(step.args, values, strict=True):
            if isinstance(one, View) and one.mapped:
                layout = (one.shape, one.strides, one.dtype.itemsize, *next(boxes))
                arguments += [kernels.TensorMap(value, *layout), *one.shape, *one.strides]
            else:
                arguments.append(value)
        arguments += [0] * (kernel.parameters - len(arguments))
        grid = (programs, kernel.threads, kernel.shared_bytes)
        return kernels.BoundKernel(
            self.functions[step.work], *grid, overlap and self.plan.target.is_hopper, arguments
        )


def _addresses(step: Step, memory: Memory) -> list[Any]:
    return [memory[one.buffer].data_ptr() + one.offset if isinstance(one, View) else one for one in step.args]


class _GraphLauncher:
    """A kernel reads the size table before it waits for its inputs. So neither the kernel that writes the
    table, nor the first of a run, may start early.
    """

    def __init__(self, executable: TritonExecutable, memory: Memory) -> None:
        self._executable, self._memory, self._index = executable, memory, executable.device.index
        self._bound: dict[int, kernels.BoundKernel] = {}
        first = executable.plan.steps[0]
        self._writer = executable.bind(
            first, _addresses(first, memory)[:1] + [0] * len(first.args[1:]), 1, False
        )
        self._calls = 0

    def write_sizes(self, terms: list[Any]) -> None:
        self._calls += 1
        self._writer.numbers[1 : 1 + len(terms)] = terms
        self._writer(raw_stream(self._index))

    def launch(self, steps: Sequence[Step], grids: Sequence[int]) -> None:
        stream = raw_stream(self._index)
        for step, programs in zip(steps, grids, strict=True):
            if id(step) not in self._bound:
                values = _addresses(step, self._memory)
                self._bound[id(step)] = self._executable.bind(step, values, programs, step is not steps[0])
            self._bound[id(step)](stream, programs)

    def replays(self) -> bool:
        """A session that is recorded in an outer graph is called only once before."""
        return self._executable.use_cuda_graph and self._calls > 1 and not is_capturing()

    def record(self, steps: Sequence[Step], grids: Sequence[int]) -> Callable[[], None] | None:
        stream, index = driver.take_stream(self._index), self._index
        try:
            with driver.gpu_setup_if_free() as free, torch.cuda.stream(stream):
                if not free:
                    return None
                graph = driver.Graph(lambda: self.launch(steps, grids)).instantiate()
        finally:
            driver.return_stream(stream)
        return lambda: graph.launch(raw_stream(index))


@torch.no_grad()
def execute(
    plan: Plan,
    device: torch.device,
    inputs: Sequence[torch.Tensor],
    arena: torch.Tensor | None,
    launch: Callable[[Step, Memory], None],
    donated: Container[int] = (),
) -> list[torch.Tensor]:
    """Branches overlap on the streams that CUDA graphs are recorded on, and run in order anywhere else."""
    if arena is None:
        arena = torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device)
    updated = {one.buffer - 1 for one in plan.outputs if one.buffer <= len(inputs)}
    aligned = [dynamic.usable(one, at in updated and at not in donated) for at, one in enumerate(inputs)]
    outputs = [
        aligned[one.buffer - 1]
        if one.buffer - 1 in updated
        else torch.empty(one.shape, dtype=one.dtype, device=device)
        for one in plan.outputs
    ]
    memory = dict(enumerate([arena, *aligned, *plan.constants, *outputs]))

    def run(step: Step) -> None:
        (launch if isinstance(step.work, int) else _call)(step, memory)
        for buffer in step.frees:
            del memory[buffer]

    count = max((step.stream for step in plan.steps), default=0) if device.type == "cuda" else 0
    with contextlib.ExitStack() as stack:
        sides = stack.enter_context(driver.side_streams(count)) if count else []
        if sides:
            _run_on_streams(plan.steps, [torch.cuda.current_stream(), *sides], run)
        else:
            for step in plan.steps:
                run(step)
    # A call's result takes the place of its buffer.
    return [
        memory[one.buffer] if one.buffer - 1 in updated else tensor_of(one, memory) for one in plan.outputs
    ]


def _run_on_streams(
    steps: Sequence[Step], streams: list[torch.cuda.Stream], run: Callable[[Step], None]
) -> None:
    awaited = {earlier for step in steps for earlier in step.waits}
    done, used = {START: streams[0].record_event()}, set()
    try:
        for index, step in enumerate(steps):
            stream = streams[step.stream]
            for earlier in step.waits:
                stream.wait_event(done[earlier])
            used.add(step.stream)
            with torch.cuda.stream(stream):
                run(step)
            if index in awaited:
                done[index] = stream.record_event()
    finally:
        for side in used - {0}:
            streams[0].wait_stream(streams[side])


def tensor_of(view: View, memory: Memory) -> torch.Tensor:
    buffer = memory[view.buffer]
    start = (buffer.storage_offset() * buffer.itemsize + view.offset) // view.dtype.itemsize
    empty = torch.empty(0, dtype=view.dtype, device=buffer.device)
    return empty.set_(buffer.untyped_storage(), start, view.shape, view.strides)


def _call(step: Step, memory: Memory) -> None:
    def real(arg: Any) -> Any:
        return tensor_of(arg, memory) if isinstance(arg, View) else arg

    op: Any = step.work
    args, kwargs = fx.node.map_aggregate((tuple(step.args), step.kwargs), real)  # type: ignore[misc]
    taken = {aliasing.storage(one) for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)}
    for view, result in zip(step.results, tree_leaves(op(*args, **kwargs)), strict=False):
        if view is None:
            continue
        # Later steps were compiled for the layout that was foreseen, and the arena under a view is reused.
        axes = zip(view.shape, view.strides, result.stride(), strict=True)
        foreseen = all(a == b for size, a, b in axes if size > 1) and not (
            result.is_conj() or result.is_neg()
        )
        if (
            not foreseen
            or result.dtype != view.dtype
            or result.data_ptr() % ALIGNMENT
            or aliasing.storage(result) in taken
        ):
            result = result.new_empty_strided(view.shape, view.strides, dtype=view.dtype).copy_(result)
        memory[view.buffer] = result
