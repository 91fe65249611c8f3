"""From a fused graph to a launch plan: record its work, spread it over streams, and plan its memory."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.cuda import branches
from porosx.engines.triton import arena
from porosx.engines.triton.compiler import run_time_arguments
from porosx.engines.triton.kernels.cache import Update
from porosx.engines.triton.kernels.common import FusedOp, span
from porosx.engines.triton.kernels.concat import Destinations
from porosx.engines.triton.kernels.pointwise import copy, reshape
from porosx.engines.triton.kernels.sizes import read_sizes_from_table
from porosx.engines.triton.patterns import is_float
from porosx.engines.triton.plan import ARENA, START, Formula, Kernel, Plan, ShapeDomain, Step, View
from porosx.engines.triton.recorder import AtenCall, Descriptor, Launch, Recorder, Work, empty, tensors_of
from porosx.engines.triton.symbolic import MAX_ADDRESSES, RangeEnv, VariesError, always, largest, varies
from porosx.errors import EngineError
from porosx.ir.aliasing import storage
from porosx.ir.fake_tensors import as_exprs
from porosx.ir.result_cache import ResultCache
from porosx.ir.symbols import as_formula
from porosx.process.overrides import OperatorOverride
from porosx.utils.compat import enable_python_dispatcher, tree_leaves, tree_map, tree_map_only

aten = torch.ops.aten
_MAX_FORKED = 64 << 20
"""Bytes that a fork may write. Past them the rest runs in order, since such tensors fill the GPU alone."""
_MAX_SEARCHED = 1 << 16


@dataclass
class Schedule:
    inputs: list[torch.Tensor] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    addressed: list[int] = field(default_factory=list)
    """With dynamic shapes, the storages of those that are not copied to or from the arena."""
    streams: list[int] = field(default_factory=list)
    waits: list[list[int]] = field(default_factory=list)
    forks: list[range] = field(default_factory=list)
    """Steps that may run in any order, and so share no memory."""


class _CachedResults(OperatorOverride):
    """Layers repeat their views and buffers, as a layer's candidates do."""

    def __init__(self) -> None:
        super().__init__()
        self._cache = ResultCache()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._cache.call(op, args, kwargs or {}, lambda: op(*args, **kwargs or {}))


def record(graph: fx.GraphModule, recorder: Recorder) -> Schedule:
    """With dynamic shapes all runs on one stream."""
    with graph.meta.get("tape") or contextlib.nullcontext():  # Some layers lay out their weights only now.
        return _schedule(graph, recorder)


def _schedule(graph: fx.GraphModule, recorder: Recorder) -> Schedule:
    if recorder.sizes is None:
        schedule, steps = _record(graph, recorder)
        _assign_streams(graph, steps, len(recorder.work), schedule)
        return schedule
    with enable_python_dispatcher():  # Only there can meta tensors have symbolic sizes.
        with _CachedResults():
            schedule, _ = _record(graph, recorder)
        schedule.addressed = _addressed(schedule, recorder.work, bool(graph.meta.get("copies nothing")))
        read_sizes_from_table(recorder, recorder.sizes, schedule.addressed)
    schedule.streams, schedule.waits = [0] * len(recorder.work), [[] for _ in recorder.work]
    return schedule


def _addressed(schedule: Schedule, work: Sequence[Work], asked: bool) -> list[int]:
    """If asked, or if it updates an input, a plan copies only what TMA addresses, through a descriptor."""
    inputs, outputs = (list(map(storage, some)) for some in (schedule.inputs, schedule.outputs))
    if set(inputs).isdisjoint(outputs) and not asked:
        return []
    used = {storage(tensor) for one in work for tensor in tensors_of(one)}
    launches = (one for one in work if isinstance(one, Launch))
    used -= {storage(arg.tensor) for one in launches for arg in one.args if isinstance(arg, Descriptor)}
    return [key for key in dict.fromkeys([*outputs, *inputs]) if key in used][:MAX_ADDRESSES]


def _record(graph: fx.GraphModule, recorder: Recorder) -> tuple[Schedule, dict[fx.Node, range]]:
    schedule = Schedule([empty(one.shape, one.dtype) for one in ir.value(ir.placeholders(graph))])
    values: dict[fx.Node, Any] = dict(zip(ir.placeholders(graph), schedule.inputs, strict=True))
    values |= {node: recorder.constant(ir.attribute(node)) for node in graph.graph.find_nodes(op="get_attr")}
    destinations, steps = Destinations(graph), dict[fx.Node, range]()
    addressable = functools.partial(_addressable, recorder, {})
    outputs, returned = set(ir.outputs(graph)), dict[fx.Node, torch.Tensor]()
    for node in ir.calls(graph):
        start = len(recorder.work)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if isinstance(node.target, FusedOp):
            args, kwargs = tree_map_only(torch.Tensor, addressable, (args, kwargs))
            values[node] = node.target(recorder, *args, **kwargs, out=destinations.of(node))
        else:
            values[node] = _unfused(recorder, node, args, kwargs, addressable)
        steps[node] = range(start, len(recorder.work))
        if recorder.sizes and isinstance(values[node], torch.Tensor):
            pairs = zip(values[node].shape, node.meta["val"].shape, strict=True)
            if not all(always(found == captured) for found, captured in pairs):
                raise VariesError(f"the shape of {node.name} has no one formula over the range")
            if node in outputs and not _is_whole(value := values[node]):  # Its buffer is then free sooner.
                returned[node] = copy(recorder, addressable(value), empty(value.shape, value.dtype))
    taken = {*map(storage, schedule.inputs), *recorder.constants}
    for node in ir.outputs(graph):
        result = returned.get(node, values[node])
        if (storage(result) in taken and not isinstance(node.target, Update)) or not _is_whole(result):
            result = copy(recorder, addressable(result), empty(result.shape, result.dtype))
        schedule.outputs.append(result)
        taken.add(storage(result))
    return schedule, steps


def _is_whole(tensor: torch.Tensor) -> bool:
    """Whether its buffer's bytes are its values in order."""
    plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return plain and tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes()


def _addressable(recorder: Recorder, spans: dict[Hashable, int], tensor: torch.Tensor) -> torch.Tensor:
    """The kernels' offsets have 32 bits, which a small view of a large tensor can pass."""
    if (layout := as_exprs((tensor.shape, tensor.stride()))) not in spans:
        spans[layout] = largest(span(tensor))
    if spans[layout] < 2**31:
        return tensor
    dense = empty(tensor.shape, tensor.dtype)
    recorder.call(aten.clone.default, [tensor], {"memory_format": torch.contiguous_format}, dense)
    return dense


def _unfused(
    recorder: Recorder, node: fx.Node, args: Any, kwargs: Any, addressable: Callable[..., Any]
) -> Any:
    op: Any = node.target
    if not isinstance(op, ir.OpOverload) or not ir.tensors(node):
        return op(*args, **kwargs)
    if op is aten.reshape.default and is_float(node):
        return reshape(recorder, addressable(args[0]), args[1])
    if "attention" in ir.op_name(node):  # Some of its kernels fault on a view that starts off 16 bytes.
        args = tree_map_only(
            torch.Tensor,
            lambda x: copy(recorder, x, empty(x.shape, x.dtype)) if x.storage_offset() % 8 else x,
            args,
        )
    found = None
    with contextlib.suppress(RuntimeError, NotImplementedError):  # Not every op has a meta kernel.
        meta_args, meta_kwargs = tree_map_only(
            torch.device, lambda _: torch.device("meta"), (args, dict(kwargs))
        )
        asks_device = any(one.name == "device" and one.kwarg_only for one in op._schema.arguments)
        found = op(*meta_args, **meta_kwargs | ({"device": "meta"} if asks_device else {}))
    given = {storage(one) for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)}
    tensors = [one for one in tree_leaves(found) if isinstance(one, torch.Tensor)]
    if tensors and all(storage(one) in given and not (one.is_conj() or one.is_neg()) for one in tensors):
        return found
    layouts = iter(tensors if len(tensors) == len(ir.tensors(node)) else ir.tensors(node))

    def new(fake: Any) -> Any:
        if not isinstance(fake, torch.Tensor):
            return fake
        like = next(layouts)
        alike = like.shape == fake.shape and 0 not in like.stride()
        return empty(
            fake.shape,
            fake.dtype,
            sorted(range(fake.ndim), key=lambda axis: -largest(like.stride()[axis])) if alike else None,
        )

    results = tree_map(new, node.meta["val"])
    read = {user.args[1] for user in node.users if ir.is_getitem(user)}
    kept = (
        [one if index in read else None for index, one in enumerate(results)]
        if len(read) == len(node.users)
        else results
    )
    recorder.call(op, args, dict(kwargs), kept)
    return results


def _assign_streams(
    graph: fx.GraphModule, steps: dict[fx.Node, range], count: int, schedule: Schedule
) -> None:
    schedule.streams, schedule.waits = [0] * count, [[] for _ in range(count)]
    for fork in branches.forks(graph, lambda node: bool(steps[node])):
        start = end = steps[next(iter(fork))].start
        follows: dict[fx.Node, dict[int, int]] = {}  # The last step on each stream that a value depends on.
        ends, written = dict[int, int](), 0
        for node, stream in fork.items():
            written += sum(one.nbytes for one in ir.tensors(node)) if steps[node] else 0
            if written > _MAX_FORKED:
                break
            before = (item for used in node.all_input_nodes for item in follows.get(used, {}).items())
            follows[node] = dict(sorted(before))
            if own := steps[node]:
                waits = [step for other, step in follows[node].items() if other != stream]
                # The step before a fork may itself be on a side stream.
                schedule.waits[own[0]] += waits + (_before(schedule, start) if stream not in ends else [])
                schedule.streams[own.start : own.stop] = [stream] * len(own)
                follows[node][stream] = ends[stream] = own[-1]
                end = own.stop
        if end < count:
            schedule.waits[end] += _before(schedule, end)
        schedule.forks.append(range(start, end))
    for index, stream in enumerate(schedule.streams):
        others = {
            step
            for step in schedule.waits[index]
            if (schedule.streams[step] if step != START else 0) != stream
        }
        schedule.waits[index] = sorted(others)


def _before(schedule: Schedule, step: int) -> list[int]:
    """The last step before `step` on each stream, but for those that the first stream has joined since."""
    last = {0: START} | {stream: index for index, stream in enumerate(schedule.streams[:step])}
    joined = {
        earlier
        for index in range(last[0] + 1)
        if not schedule.streams[index]
        for earlier in schedule.waits[index]
    }
    return [index for stream, index in last.items() if not stream or index not in joined]


def assemble_alone(recorder: Recorder, work: list[Work], kernels: dict[Launch, Kernel]) -> Plan:
    """Some work as a plan of its own, with all that it reads in the arena."""
    schedule = Schedule(streams=[0] * len(work), waits=[[] for _ in work], forks=[range(len(work))])
    return assemble(recorder, schedule, kernels, work)


def assemble(
    recorder: Recorder, schedule: Schedule, kernels: dict[Launch, Kernel], work: Sequence[Work] | None = None
) -> Plan:
    work = recorder.work if work is None else work
    extent = {step: (fork[0], fork[-1]) for fork in schedule.forks for step in fork}
    lifetimes: dict[int, arena.Lifetime] = {}
    nbytes: dict[int, Any] = {}
    uses = [(*extent.get(index, (index, index)), tensors_of(one)) for index, one in enumerate(work)]
    formulas = _Formulas(recorder.sizes) if recorder.sizes and work is recorder.work else None
    if formulas:  # A graph's launches cannot follow the caller's tensors, so those are copied or addressed.
        read = {storage(tensor) for *_, tensors in uses for tensor in tensors}
        inputs = [one for one in schedule.inputs if storage(one) in read]
        uses = [(0, 0, inputs), *uses, (len(work), len(work), schedule.outputs)]
    for first, last, tensors in uses:
        for tensor in tensors:
            nbytes[storage(tensor)] = tensor.untyped_storage().nbytes()
            new = arena.Lifetime(first, last, largest(nbytes[storage(tensor)]))
            lifetimes[storage(tensor)] = lifetimes.get(storage(tensor), new)._replace(last=last)
    constants = [key for key in recorder.constants if key in lifetimes]
    results = [storage(r) for one in work if isinstance(one, AtenCall) for r in one.results if r is not None]
    results = [] if formulas else [key for key in results if key not in set(map(storage, schedule.outputs))]
    keys = [*map(storage, schedule.inputs), *constants, *map(storage, schedule.outputs), *results]
    keys = [*constants, *schedule.addressed] if formulas else keys
    numbers = {key: number for number, key in reversed(list(enumerate(keys, ARENA + 1)))}
    offsets, size = arena.place({key: one for key, one in lifetimes.items() if key not in numbers})
    blocks = {key: place for place, key in enumerate(offsets)}
    frees: dict[int, list[int]] = {}
    for key in results:
        frees.setdefault(lifetimes[key].last, []).append(numbers[key])

    def view(value: Any) -> Any:
        tensor = value.tensor if isinstance(value, Descriptor) else value
        if not isinstance(tensor, torch.Tensor):
            return formulas.of(value) if formulas else value
        offset = view(offsets.get(storage(tensor), 0) + tensor.storage_offset() * tensor.itemsize)
        shape = list(map(view if tensor is value else largest, tensor.shape))
        layout = (shape, list(map(view, tensor.stride())), tensor.dtype, tensor is not value)
        if formulas and storage(tensor) in blocks:
            extents = () if tensor is value else map(formulas.extent, tensor.shape)
            return View(ARENA, offset, *layout, [blocks[storage(tensor)], *extents])
        return View(numbers.get(storage(tensor), ARENA), offset, *layout)

    distinct: dict[int, tuple[int, Kernel]] = {}
    steps = []
    for index, one in enumerate(work):
        if isinstance(one, Launch):
            number, _ = distinct.setdefault(id(kernels[one]), (len(distinct), kernels[one]))
            args = list(map(view, run_time_arguments(one)))
            step = Step(number, args, programs=view(one.programs), tiers=one.tiers)
        else:
            args, kwargs = tree_map(view, (list(one.args), one.kwargs))
            step = Step(one.op, args, kwargs, results=list(map(view, one.results)))
        step.stream, step.waits, step.frees = (
            schedule.streams[index],
            schedule.waits[index],
            frees.get(index, []),
        )
        steps.append(step)
    tensors, outputs = [recorder.constants[key] for key in constants], list(map(view, schedule.outputs))
    used = [kernel for _, kernel in distinct.values()]
    unfused = [one.op._schema.name for one in work if isinstance(one, AtenCall) and one.choice is None]
    plan = Plan(recorder.target, used, tensors, outputs, steps, size, unfused)
    if formulas:
        shapes = [list(map(view, one.shape)) for one in schedule.inputs]
        places = [view(one) if storage(one) in {*lifetimes, *numbers} else None for one in schedule.inputs]
        measured = [] if formulas.sizes.rows is None else list(map(str, formulas.sizes.measured))
        volumes = [formulas.sizes.volume(point) for point in recorder.points]
        placed = [[offsets[key], *lifetimes[key][:2], formulas.extent(nbytes[key])] for key in blocks]
        domain = (formulas.symbols(schedule.inputs), list(formulas.places), shapes, places, volumes, measured)
        plan.range = ShapeDomain(*domain, placed, list(formulas.extents))
    return plan


class _Formulas:
    """The distinct formulas of a plan, which the host evaluates for each call."""

    def __init__(self, sizes: RangeEnv) -> None:
        self.sizes = sizes
        self._texts = functools.cache(as_formula)
        self.places: dict[str, int] = {}
        self.extents: dict[str, int] = {}

    def of(self, value: Any) -> Any:
        if not isinstance(value, ir.SYMBOLIC):
            return value
        if not varies(value):
            return value.node.hint
        return Formula(self.places.setdefault(self._text(value), len(self.places)))

    def extent(self, size: Any) -> int:
        text = self._text(size) if varies(size) else str(largest(size))
        return self.extents.setdefault(text, len(self.extents))

    def _text(self, value: Any) -> str:
        return self._texts(value.node.expr.xreplace(self.sizes.bounds))

    def symbols(self, inputs: Sequence[torch.Tensor]) -> dict[str, Sequence[int]]:
        """Each must be found again from the axes that depend on it alone."""
        sizes: list[Any] = [size for one in inputs for size in one.shape]
        axes = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
        for symbol, (low, _, high) in self.sizes.given.items():
            alone = any(axis.free_symbols == {symbol} for axis in axes)
            if symbol not in axes and not (alone and high - low < _MAX_SEARCHED):
                raise EngineError("one of its dynamic sizes cannot be told from the shapes of its inputs")
        return {str(symbol): (low, high) for symbol, (low, _, high) in self.sizes.given.items()}
