"""The pass contract, and the manager that runs passes and checks the graph after each."""

from __future__ import annotations

import contextlib
import itertools
import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from porosx import ir
from porosx.calls.signature import dtype_name
from porosx.errors import PassError, summary
from porosx.ir.quantization import Kernels
from porosx.options import PorosOptions
from porosx.report.records import PassRecord
from porosx.utils import outputs
from porosx.utils.compat import DisableAutocast, LazyGraphModule, size_oblivious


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
    speed_passes: bool = False
    """Whether the engine gains from `SPEED_PASSES`."""
    kernels: Callable[[str], Kernels | str] = lambda format: "there is no engine"
    """How the engine runs a format of `quantize`, or why it cannot."""
    updates_in_place: bool = False
    """Whether it can write a result over an input, and so gains from `CACHE_PASSES`."""
    repacks_weights: bool = False
    """Whether it copies each weight into a layout of its own, in the memory that holds the graph's."""


Pass = Callable[[fx.GraphModule, PassContext], None]
"""Edits a graph in place and keeps the conventions of `porosx.ir`. Its `__name__` names it."""


def run_passes(
    graph: fx.GraphModule,
    passes: Sequence[Pass],
    context: PassContext,
    dump_dir: Path | None = None,
    on_pass: Callable[[str], None] | None = None,
) -> tuple[fx.GraphModule, list[PassRecord]]:
    """A copy of the graph after the passes, and what each changed. `on_pass` hears a name before it runs."""
    graph = copy_graph(graph)
    expected, before, records = ir.value(ir.outputs(graph)), _count_ops(graph), []
    _dump(graph, dump_dir, "00_captured")
    linted: list[Any] = []
    for number, one in enumerate(passes, start=1):
        name, start = one.__name__, time.perf_counter()
        if on_pass is not None:
            on_pass(name)
        try:
            with plain_arithmetic(), size_oblivious(), ir.caching_results(graph):
                one(graph, context)
            wiring = _wiring(graph)  # Most passes change nothing, and linting takes longer than they do.
            if len(wiring) != len(linted) or any(map(operator.is_not, wiring, linted)):
                graph.graph.lint()
            linted = wiring
            _check(graph, expected)
        except Exception as error:
            raise PassError(f"pass {name!r} failed: {summary(error)}") from error
        after, seconds = _count_ops(graph), time.perf_counter() - start
        removed, added = dict(before - after), dict(after - before)
        records.append(PassRecord(name, before.total(), after.total(), removed, added, seconds))
        _dump(graph, dump_dir, f"{number:02}_{name}")
        before = after
    _drop_unused_tensors(graph)
    graph.recompile()
    return graph, records


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Turn off this thread's gradients and autocast, so that ops compute in the types that they are given."""
    with torch.no_grad(), DisableAutocast():
        yield


def copy_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """A graph that can be edited apart. It shares the tensors and the fake mode."""
    copy = LazyGraphModule(torch.nn.Module(), fx.Graph())
    copy.meta.update(graph.meta, fake_mode=ir.fake_mode(graph))
    for node in graph.graph.find_nodes(op="get_attr"):
        copy.register_buffer(str(node.target), ir.attribute(node))
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.graph.nodes:
        copies[node] = copy.graph.node_copy(node, copies.__getitem__)
    return copy


def _drop_unused_tensors(graph: fx.GraphModule) -> None:
    used = {node.target for node in graph.graph.find_nodes(op="get_attr")}
    for name in graph._buffers.keys() - used:
        delattr(graph, name)


def _wiring(graph: fx.GraphModule) -> list[Any]:
    """All that `lint` looks at. An edit replaces a node's arguments, which cannot change in place."""
    parts = ((node, node.op, node.name, node.target, node.args, node.kwargs) for node in graph.graph.nodes)
    return [*itertools.chain(*parts), *graph._buffers]


def _check(graph: fx.GraphModule, expected: list[Any]) -> None:
    for node in graph.graph.nodes:
        if node.op != "output" and "val" not in node.meta:
            raise ValueError(f"it left node {node.name} without a fake value")
    found = ir.value(ir.outputs(graph))
    if len(found) != len(expected):
        raise ValueError(f"it changed the number of outputs from {len(expected)} to {len(found)}")
    for index, (old, new) in enumerate(zip(expected, found, strict=True)):
        if not _alike(old, new):
            raise ValueError(f"it changed output {index} from {_describe(old)} to {_describe(new)}")


def _alike(old: Any, new: Any) -> bool:
    if not isinstance(old, torch.Tensor) or not isinstance(new, torch.Tensor):
        return isinstance(old, torch.Tensor) == isinstance(new, torch.Tensor)
    if (old.dtype, old.device, old.ndim) != (new.dtype, new.device, new.ndim):
        return False
    # One size can have two expressions, so sizes are compared at the example. Data-dependent ones have none.
    return all(
        has_free_unbacked_symbols((a, b)) or _example(a) == _example(b)
        for a, b in zip(old.shape, new.shape, strict=True)
    )


def _example(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.hint


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        place = "" if value.device.type == "cpu" else f" on {value.device}"
        return f"{dtype_name(value.dtype)}{list(value.shape)}{place}"
    return f"({', '.join(map(_describe, value))})" if isinstance(value, list | tuple) else str(value)


def _count_ops(graph: fx.GraphModule) -> Counter[str]:
    targets = Counter(node.target for node in ir.calls(graph))
    counts: Counter[str] = Counter()
    for target, count in targets.items():
        if isinstance(target, ir.OpOverload):
            counts[target._schema.name] += count
    return counts


def _dump(graph: fx.GraphModule, folder: Path | None, name: str) -> None:
    if folder is None:
        return
    lines = []
    for node in graph.graph.nodes:
        arguments = [*map(repr, node.args), *(f"{key}={item!r}" for key, item in node.kwargs.items())]
        if node.op == "output":
            lines.append(f"return {arguments[0]}")
            continue
        callee = node.target if isinstance(node.target, ir.OpOverload) else ir.op_name(node)
        kind = "input" if node.op == "placeholder" else "constant" if ir.is_constant(node) else "state"
        text = f"{callee}({', '.join(arguments)})" if node.op == "call_function" else kind
        origin = ir.origin(node) or ir.Origin("")
        notes = filter(None, (origin.module, origin.source, node.meta.get("keep")))
        lines.append("  # ".join([f"{node.name}: {_describe(node.meta['val'])} = {text}", *notes]))
    outputs.write(folder / f"{name}.txt", ("\n".join(lines) + "\n").encode(), parents=True)
