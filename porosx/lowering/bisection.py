"""Build a graph's segments, and bisect each failure down to the ops that cause it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import fx

from porosx import ir
from porosx.lowering.build import Builder, Built, Samples, prepare
from porosx.partition import Fallback, Group, Partitioner, Piece
from porosx.partition.extract import boundary

MAX_TRIAL_BUILDS = 64
"""For each graph. Past it, a piece that fails stays in PyTorch whole."""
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
                built = self._builder.build(piece, samples)
                if isinstance(built, Built):
                    done[nodes] = piece, built
                else:
                    self._bisect(piece.nodes, built)

    def _prepare(self, runs: Sequence[Sequence[fx.Node]]) -> list[tuple[Piece, Callable[[], Samples]]]:
        return prepare(self._partitioner, runs, self._samples, self._builder.engine.device)

    def _bisect(self, nodes: list[fx.Node], failure: str) -> None:
        """Refuse or cut at least once among `nodes`, which fail together."""
        starts = [index for index, node in enumerate(nodes) if not ir.is_getitem(node)]
        if len(starts) == 1 or self._budget <= 0:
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
        for half, reason in failed:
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


def _label(node: fx.Node) -> str:
    origin = ir.origin(node)
    if origin is None:
        return ir.op_name(node)
    return f"{origin.op} ({origin.module})" if origin.module else origin.op
