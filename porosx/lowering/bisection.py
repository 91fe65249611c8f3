"""Build a graph's segments, and bisect each failure down to the ops that cause it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import fx

from porosx import ir
from porosx.engines import Engine
from porosx.engines.selection import backup_engine
from porosx.lowering.build import Builder, Built, Samples, prepare
from porosx.partition import Fallback, Group, Partitioner, Piece
from porosx.partition.extract import boundary
from porosx.partition.support import why_not

MAX_TRIAL_BUILDS, MAX_SECONDS = 64, 60
"""For each graph. Past either, a piece that fails stays in PyTorch whole."""
_ADVICE = "list the op in unsupport_op_list to skip this search, and report the fault"


class Bisector:
    def __init__(
        self,
        partitioner: Partitioner,
        builder: Builder,
        samples: Samples,
        stage: Callable[[str], None],
    ) -> None:
        self._partitioner = partitioner
        self._builder = builder
        self._samples = samples
        self._stage = stage
        self._budget = MAX_TRIAL_BUILDS
        self._deadline: float | None = None
        backup = backup_engine(builder.engine)
        self._backup = None if backup is None else dataclasses.replace(builder, engine=backup)
        self.notes: list[str] = []
        """Why a segment has another engine than the first choice."""
        self._cuts: set[fx.Node] = set()
        self.refused: dict[fx.Node, Fallback] = {}
        self.failures: list[str] = []
        """One line for each fault that was found."""

    def run(self) -> tuple[list[Group], list[tuple[Piece, Built]]]:
        """The final partition, and the engine of each of its lowered groups."""
        done: dict[tuple[fx.Node, ...], tuple[Piece, Built]] = {}
        while True:
            groups = self._partitioner.partition(self.refused, self._cuts)
            wanted = [tuple(group.nodes) for group in groups if group.lowered]
            done = {nodes: done[nodes] for nodes in wanted if nodes in done}
            missing = [nodes for nodes in wanted if nodes not in done]
            if not missing:
                return groups, [done[nodes] for nodes in wanted]
            for nodes, (piece, samples) in zip(missing, self._prepare(missing), strict=True):
                self._stage(f"building engine {len(done) + 1} of {len(wanted)}")
                built = self._build(piece, samples)
                if isinstance(built, Built):
                    done[nodes] = piece, built
                else:
                    self._bisect(piece.nodes, built)

    def _build(self, piece: Piece, samples: Callable[[], Samples]) -> Built | str:
        """Where the backup engine can take a whole piece, that is quicker than a search, and runs faster."""
        first, backup = self._builder, self._backup
        if backup is None or not can_take(self._partitioner, backup.engine, piece.nodes):
            return first.build(piece, samples)
        slow = first.engine.far_slower(piece.nodes)
        built = slow or first.build(piece, samples)
        if not slow and isinstance(built, str) and "does not match" not in built:
            built = first.build(piece, samples)  # Builds and loads fail now and then.
        if isinstance(built, Built):
            return built
        self._stage(f"building with {backup.engine.name}")
        if isinstance(other := backup.build(piece, samples), Built):
            (self.notes if slow else self.failures).append(
                f"a segment runs on {backup.engine.name}, since {built}"
            )
            return other
        return first.build(piece, samples) if slow else built

    def _prepare(self, runs: Sequence[Sequence[fx.Node]]) -> list[tuple[Piece, Callable[[], Samples]]]:
        return prepare(self._partitioner, runs, self._samples, self._builder.engine.device)

    def _bisect(self, nodes: list[fx.Node], failure: str) -> None:
        """Refuse or cut at least once among `nodes`, which fail together."""
        starts = [index for index, node in enumerate(nodes) if not ir.is_getitem(node)]
        self._deadline = self._deadline or time.monotonic() + MAX_SECONDS
        if len(starts) == 1:  # The same op on the same sizes, in every other layer, would fail the same way.
            kind = _kind(nodes[starts[0]])
            alike = (
                one
                for one in ir.calls(self._partitioner.graph)
                if one is not nodes[starts[0]] and _kind(one) == kind
            )
            return self._refuse([nodes[starts[0]], *alike], failure)
        if self._budget <= 0 or time.monotonic() > self._deadline:
            return self._refuse([nodes[index] for index in starts], failure)
        self._stage(f"looking for the failing op among {len(starts)}")
        middle = starts[len(starts) // 2]
        halves = [half for half in (nodes[:middle], nodes[middle:]) if boundary(self._partitioner, half)[1]]
        self._budget -= len(halves)
        results = [self._builder.build(*prepared, keep=False) for prepared in self._prepare(halves)]
        failed = [
            (half, result) for half, result in zip(halves, results, strict=True) if isinstance(result, str)
        ]
        del results
        for number, (half, reason) in enumerate(failed):
            if not number or self.refused.keys().isdisjoint(half):  # Otherwise its fault may be known by now.
                self._bisect(half, reason)
        if not failed:  # No op is at fault, only their fusion: two engines that each pass will do.
            self._cuts.add(nodes[middle])
            self.failures.append(
                f"a segment was split before {_label(nodes[middle])}, since whole, {failure}"
            )
        return None

    def _refuse(self, nodes: list[fx.Node], failure: str) -> None:
        self.refused.update(dict.fromkeys(nodes, Fallback(failure, _ADVICE)))
        more = f" and {len(nodes) - 1} more ops stay" if len(nodes) > 1 else " stays"
        self.failures.append(f"{_label(nodes[0])}{more} in PyTorch, since {failure}")


def can_take(partitioner: Partitioner, engine: Engine, nodes: Sequence[fx.Node]) -> bool:
    ops = (node for node in nodes if not ir.is_getitem(node))
    return not any(why_not(node, engine.supports, partitioner.sizes, partitioner.memory) for node in ops)


def _kind(node: fx.Node) -> Hashable:
    def form(used: fx.Node) -> Any:
        return [(tensor.dtype, tensor.shape) for tensor in ir.tensors(used)], ir.is_constant(used)

    return node.target, repr(fx.node.map_arg((node.args, node.kwargs), form))


def _label(node: fx.Node) -> str:
    origin = ir.origin(node)
    if origin is None:
        return ir.op_name(node)
    return f"{origin.op} ({origin.module})" if origin.module else origin.op
