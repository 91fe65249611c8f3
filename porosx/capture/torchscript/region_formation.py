"""Region formation: splits a program into subgraphs at its graph breaks. Everything else is the shell.

Values cross a region's boundary through Python and through engines. That copies lists, and gives each tensor
new memory, so a node that depends on two of those being the same thing has to stay in the shell.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.alias_analysis import holds_container, is_flat_container, is_generic
from porosx.capture.torchscript.graph_breaks import GraphBreakInfo
from porosx.capture.torchscript.nodes import Block, Node, Value
from porosx.capture.torchscript.program import ScriptProgram
from porosx.ir.captured import ShellOp

_DEFAULT_THRESHOLD = 10
_HEAVY = re.compile(
    r"aten::_?(conv\w*|(bi)?linear|matmul|\w*mm|einsum|tensordot|(lstm|gru|rnn)\w*|\w*attention|transformer\w*)$"
)
_CAN_CROSS = {
    *("TensorType", "IntType", "FloatType", "BoolType", "NumberType", "StringType", "NoneType"),
    *("DeviceObjType", "OptionalType", "UnionType", "ListType", "TupleType", "DictType"),
}
_SHAPE_QUERIES = ("aten::size", "aten::len", "aten::numel", "aten::dim", "prim::shape")
_RESHAPES_IN_PLACE = re.compile(r"aten::(resize|resize_as|set|t|transpose|(un)?squeeze|as_strided|swap\w+)_$")
_NUMBERS = ("IntType", "FloatType", "BoolType")
_EFFECTS = ("prim::SetAttr", "prim::PythonOp", "prim::CallMethod")
_OBJECT = "it works on an object"
_ALIASING = "it shares memory with a value that is written elsewhere"


@dataclass
class ScriptSubgraph:
    """Successive nodes of one block."""

    nodes: list[Node]
    recomputed: list[Node] = field(default_factory=list)
    """Earlier nodes that the region recomputes: constants, weights, and arithmetic on sizes."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def key(self) -> tuple[tuple[object, ...], ...]:
        return tuple(self.nodes), tuple(self.inputs), tuple(self.outputs)


class RegionSplitter:
    def __init__(self, program: ScriptProgram, info: GraphBreakInfo, threshold: int) -> None:
        self.program, self.info, self.threshold = program, info, threshold
        self.aliases = program.aliases
        self._inside = functools.cache(lambda node: list(nodes.walk([node])))
        self._reads = functools.cache(nodes.reads)
        self._sources = functools.cache(self.aliases.sources)
        self._edits = dict(self.aliases.container_writes)
        self._order: dict[Node, int] = {}
        every = list(nodes.walk(program.graph.nodes()))
        self._shapes_are_stable = not any(_RESHAPES_IN_PLACE.match(node.kind()) for node in every)
        depth = 0
        for node in every:  # A `with` block, such as autocast, changes what the ops in it do.
            depth += (node.kind() == "prim::Enter") - (node.kind() == "prim::Exit")
            if depth:
                info.breaks.setdefault(node, "it is part of a `with` block")

    def split(self) -> list[ScriptSubgraph]:
        """The subgraphs, in program order. Nodes are reordered where that makes them longer."""
        breaks = self.info.breaks
        while True:
            runs = filter(self._is_profitable, self._runs(self.program.graph.block()))
            subgraphs = list(map(ScriptSubgraph, runs))
            self._order = {node: index for index, node in enumerate(nodes.walk(self.program.graph.nodes()))}
            self._find_live_values(subgraphs)
            obstacles = {node: why for subgraph in subgraphs for node, why in self._obstacles(subgraph)}
            if not obstacles:
                return sorted(subgraphs, key=lambda subgraph: self._order[subgraph.nodes[0]])
            breaks.update(obstacles)

    def shell_ops(self, subgraphs: list[ScriptSubgraph]) -> list[ShellOp]:
        """The control flow and the ops on tensors that are in no subgraph."""
        firsts = {subgraph.nodes[0] for subgraph in subgraphs}
        covered = {inner for subgraph in subgraphs for inner in nodes.walk(subgraph.nodes)}
        ops, before = [], 0
        for node in self._order:
            before += node in firsts
            if node not in covered and (reason := self._reason(node)):
                origin = nodes.origin(node)
                ops.append(ShellOp(origin.op, reason, origin.module, origin.source, before))
        return ops

    def _reason(self, node: Node) -> str | None:
        breaks = self.info.breaks.get(node)
        if not self.info.runs[node]:
            owner = node.owningBlock().owningNode()
            reachable = owner is None or owner in self.info.dynamic
            return (breaks or self.info.unreached) if reachable and _is_compute(node) else None
        if _is_compute(node):
            return breaks or "it is one of a few small ops between control flow, which PyTorch runs faster"
        reads_tensor = node.kind().startswith("aten::") and any(map(nodes.is_tensor, node.inputs()))
        is_query = node.kind() in _SHAPE_QUERIES or node in self._edits
        notable = node in self.info.dynamic or node.kind() in _EFFECTS or (reads_tensor and not is_query)
        return breaks if notable else None

    def _is_break(self, node: Node) -> bool:
        return not self.info.runs[node] or any(inner in self.info.breaks for inner in self._inside(node))

    def _runs(self, block: Block) -> Iterator[list[Node]]:
        run: list[Node] = []
        made: set[Value] = set()
        deferred: list[Node] = []
        for node in [node for node in block.nodes() if not self.program.is_invariant(node)]:
            is_break = self._is_break(node)
            follows = self._follows(node, deferred)
            if run and is_break and self._can_move(node, run):
                if _only_stores(node):
                    deferred.append(node)
                    continue
                if not follows and made.isdisjoint(node.inputs()):
                    node.moveBefore(run[0])
                    continue
            if run and (is_break or follows):
                yield _closed(run, deferred)
                run, made, deferred = [], set(), []
            if is_break:
                yield from (found for inner in node.blocks() for found in self._runs(inner))
            else:
                run.append(node)
                made.update(node.outputs())
        if run:
            yield _closed(run, deferred)

    def _can_move(self, node: Node, run: list[Node]) -> bool:
        """Bookkeeping such as `step += 1` or `outputs.append(y)` need not cut a subgraph in two."""
        if self._inside(node) != [node] or any(map(self._has_effects, run)):
            return False
        if _only_stores(node):
            return True
        is_attribute = node.kind() == "prim::GetAttr"
        is_arithmetic = node.kind().startswith("aten::") and node.inputsSize() and node.outputsSize()
        values = [*node.inputs(), *node.outputs()][1 if is_attribute else 0 :]
        return bool(is_attribute or is_arithmetic) and all(v.type().kind() in _NUMBERS for v in values)

    def _has_effects(self, node: Node) -> bool:
        return any(
            inner.kind() in _EFFECTS or (inner.kind() == "prim::GetAttr" and self.program.changes(inner))
            for inner in self._inside(node)
        )

    def _follows(self, node: Node, deferred: list[Node]) -> bool:
        """Whether a node has to come after the stores that were put off."""
        if not deferred:
            return False
        edited = {self.aliases.alias_set(self._edits[edit]) for edit in deferred if edit in self._edits}
        touched = {self.aliases.alias_set(value) for value in self._reads(node) if holds_container(value)}
        return bool(edited & touched) or self._has_effects(node)

    def _is_profitable(self, run: list[Node]) -> bool:
        """Whether an engine could win back what calling it from the shell costs."""
        runs = self.info.runs
        work = [inner for node in run for inner in self._inside(node) if runs[inner] and _is_compute(inner)]
        count = sum(runs[node] for node in work) / max(runs[run[0]], 1)
        if any(_HEAVY.match(node.kind()) for node in work):
            return True
        if self.threshold >= 0:
            return count > self.threshold
        data_sized = any(value in self.info.data_sized for node in work for value in node.outputs())
        return count > _DEFAULT_THRESHOLD and not data_sized

    def _find_live_values(self, subgraphs: list[ScriptSubgraph]) -> None:
        root = next(self.program.graph.inputs())
        for subgraph in subgraphs:
            seen = nodes.defines(subgraph.nodes) | {root}
            pending = [value for node in subgraph.nodes for value in self._reads(node)]
            for value in pending:
                if value in seen:
                    continue
                if self._can_recompute(value):
                    subgraph.recomputed.append(value.node())
                    seen.update(value.node().outputs())
                    pending += value.node().inputs()
                else:
                    subgraph.inputs.append(value)
                    seen.add(value)
            subgraph.recomputed.sort(key=self._order.__getitem__)
        covered = {inner for subgraph in subgraphs for node in subgraph.nodes for inner in self._inside(node)}
        needed = set(self.program.graph.outputs()).union(*(subgraph.inputs for subgraph in subgraphs))
        for node in self._order.keys() - covered:
            needed.update(_operands(node))
        for subgraph in subgraphs:
            subgraph.outputs = [v for node in subgraph.nodes for v in node.outputs() if v in needed]

    def _can_recompute(self, value: Value) -> bool:
        """A size that varies cannot be a constant of a signature, so the region works it out again."""
        node = value.node()
        if self.program.is_invariant(node):
            return True
        if node.kind() == "prim::NumToTensor":
            return not any(value in self._sources(written) for _, written in self.aliases.tensor_writes)
        if value not in self.info.symbolic or node in self.info.breaks:
            return False
        edited = {self.aliases.alias_set(container) for container in self._edits.values()}
        values = [*node.inputs(), *node.outputs()]
        if any(self.aliases.alias_set(one) in edited for one in values if holds_container(one)):
            return False
        if node.kind() in _SHAPE_QUERIES:
            return self._shapes_are_stable
        is_simple = self._inside(node) == [node] and node.kind() not in ("prim::Param", "prim::GetAttr")
        return is_simple and not any(nodes.holds_tensor(one) for one in values)

    def _obstacles(self, subgraph: ScriptSubgraph) -> Iterator[tuple[Node, str]]:
        """The nodes that have to leave a subgraph, and why."""
        inside = [inner for node in subgraph.nodes for inner in self._inside(node)]
        for value in subgraph.inputs:
            if value in self.info.symbolic or not _can_cross(value):
                why = "it takes a size that only the shell knows" if _can_cross(value) else _OBJECT
                yield from ((node, why) for node in self._users(value, subgraph, inside))
        for value in subgraph.outputs:
            if not _can_cross(value):
                yield value.node(), _OBJECT
        yield from self._container_obstacles(subgraph, set(inside))
        yield from self._tensor_obstacles(subgraph, set(inside))

    def _users(self, value: Value, subgraph: ScriptSubgraph, inside: list[Node]) -> list[Node]:
        derived = {value}
        for node in subgraph.recomputed:
            if not derived.isdisjoint(node.inputs()):
                derived.update(node.outputs())
        return [node for node in inside if not derived.isdisjoint(_operands(node))]

    def _container_obstacles(self, subgraph: ScriptSubgraph, inside: set[Node]) -> Iterator[tuple[Node, str]]:
        alias_set = self.aliases.alias_set
        given = [alias_set(value) for value in subgraph.inputs if holds_container(value)]
        made = [value for value in subgraph.outputs if holds_container(value)]
        for node, container in self._edits.items():
            if node in inside and alias_set(container) in given:
                yield node, "it edits a list or dict from outside its region"
        edited_outside = {alias_set(edited) for node, edited in self._edits.items() if node not in inside}
        crossing = [*given, *map(alias_set, made)]
        for value in made:
            if alias_set(value) in edited_outside and (
                crossing.count(alias_set(value)) > 1 or not is_flat_container(value)
            ):
                yield value.node(), _ALIASING

    def _tensor_obstacles(self, subgraph: ScriptSubgraph, inside: set[Node]) -> Iterator[tuple[Node, str]]:
        own = nodes.defines(subgraph.nodes)
        near = functools.partial(self.aliases.sources, through=own)
        outer = [*subgraph.inputs, *(value for node in subgraph.recomputed for value in node.outputs())]
        outer = [value for value in outer if nodes.holds_tensor(value)]
        for node, written in self.aliases.tensor_writes:
            if node in inside:
                for target in near(written).intersection(outer):
                    sharers = [v for v in outer if v is not target and self._may_alias(v, target)]
                    if sharers and not {target, *sharers}.isdisjoint(subgraph.inputs):
                        yield node, _ALIASING
        later = [v for node, v in self.aliases.tensor_writes if self._may_follow(node, v, subgraph)]
        outputs = {value: near(value) for value in subgraph.outputs if nodes.holds_tensor(value)}
        for value, sources in outputs.items():
            shared = any(other is not value and sources & theirs for other, theirs in outputs.items())
            shared |= not nodes.is_tensor(value) or not sources.isdisjoint(outer)
            if shared and any(self._may_alias(value, written) for written in later):
                yield value.node(), _ALIASING

    def _may_alias(self, a: Value, b: Value) -> bool:
        return not self._sources(a).isdisjoint(self._sources(b))

    def _may_follow(self, writer: Node, written: Value, subgraph: ScriptSubgraph) -> bool:
        """Whether a write may come after the subgraph: further down, or in a later iteration or call."""
        last = subgraph.nodes[-1]
        is_state = any(isinstance(source, tuple) for source in self._sources(written))
        further_down = self._order[writer] > self._order[self._inside(last)[-1]]
        return is_state or further_down or not set(_loops_around(writer)).isdisjoint(_loops_around(last))


def _closed(run: list[Node], deferred: Iterable[Node]) -> list[Node]:
    for node in reversed(list(deferred)):
        node.moveAfter(run[-1])
    return run


def _operands(node: Node) -> list[Value]:
    return [*node.inputs(), *(value for block in node.blocks() for value in block.outputs())]


def _only_stores(node: Node) -> bool:
    return node.kind() in ("aten::append", "prim::SetAttr")


def _loops_around(node: Node) -> Iterator[Node]:
    while (node := node.owningBlock().owningNode()) is not None:
        if node.kind() == "prim::Loop":
            yield node


def _can_cross(value: Value) -> bool:
    return nodes.kinds(value.type()) <= _CAN_CROSS


def _is_compute(node: Node) -> bool:
    """Whether a node computes a tensor, rather than passing one along."""
    makes_tensor = any(map(nodes.holds_tensor, node.outputs()))
    return makes_tensor and not node.kind().startswith("prim::") and not is_generic(node)
