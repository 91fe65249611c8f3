"""Cuts a program into the stretches that become regions. Everything else is the shell.

Values cross a region's border through Python and through engines. That copies lists, and gives each tensor
new memory, so a node that depends on two of those being the same thing has to stay in the shell.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.aliases import holds_container, is_flat_container, is_generic
from porosx.capture.torchscript.nodes import Block, Node, Value
from porosx.capture.torchscript.program import Program
from porosx.capture.torchscript.survey import Findings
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
_ALIASING = "it shares memory with a value that is written elsewhere"


@dataclass
class Stretch:
    """Successive nodes of one block."""

    nodes: list[Node]
    borrowed: list[Node] = field(default_factory=list)
    """Earlier nodes that the region repeats: constants, weights, and arithmetic on sizes."""
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    @property
    def key(self) -> tuple[tuple[object, ...], ...]:
        return tuple(self.nodes), tuple(self.inputs), tuple(self.outputs)


class Splitter:
    def __init__(self, program: Program, findings: Findings, threshold: int) -> None:
        self.program, self.findings, self.threshold = program, findings, threshold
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
                findings.stuck.setdefault(node, "it is part of a `with` block")

    def split(self) -> list[Stretch]:
        """The stretches, in program order. Nodes are reordered where that makes them longer."""
        stuck = self.findings.stuck
        while True:
            stretches = [Stretch(run) for run in self._runs(self.program.graph.block()) if self._pays(run)]
            self._order = {node: index for index, node in enumerate(nodes.walk(self.program.graph.nodes()))}
            self._find_borders(stretches)
            obstacles = {node: why for stretch in stretches for node, why in self._obstacles(stretch)}
            if not obstacles:
                return sorted(stretches, key=lambda stretch: self._order[stretch.nodes[0]])
            stuck.update(obstacles)

    def shell_ops(self, stretches: list[Stretch]) -> list[ShellOp]:
        """The control flow and the ops on tensors that are in no stretch."""
        firsts = {stretch.nodes[0] for stretch in stretches}
        covered = {inner for stretch in stretches for inner in nodes.walk(stretch.nodes)}
        ops, before = [], 0
        for node in self._order:
            before += node in firsts
            if node not in covered and (reason := self._reason(node)):
                origin = nodes.origin(node)
                ops.append(ShellOp(origin.op, reason, origin.module, origin.source, before))
        return ops

    def _reason(self, node: Node) -> str | None:
        stuck = self.findings.stuck.get(node)
        if not self.findings.runs[node]:
            owner = node.owningBlock().owningNode()
            reachable = owner is None or owner in self.findings.dynamic
            return (stuck or self.findings.unreached) if reachable and _is_work(node) else None
        if _is_work(node):
            return stuck or "it is one of a few small ops between control flow, which PyTorch runs faster"
        reads_tensor = node.kind().startswith("aten::") and any(map(nodes.is_tensor, node.inputs()))
        is_query = node.kind() in _SHAPE_QUERIES or node in self._edits
        notable = node in self.findings.dynamic or node.kind() in _EFFECTS or (reads_tensor and not is_query)
        return stuck if notable else None

    def _is_stuck(self, node: Node) -> bool:
        return not self.findings.runs[node] or any(
            inner in self.findings.stuck for inner in self._inside(node)
        )

    def _runs(self, block: Block) -> Iterator[list[Node]]:
        run: list[Node] = []
        made: set[Value] = set()
        deferred: list[Node] = []
        for node in [node for node in block.nodes() if not self.program.is_free(node)]:
            is_stuck = self._is_stuck(node)
            follows = self._follows(node, deferred)
            if run and is_stuck and self._can_move(node, run):
                if _only_stores(node):
                    deferred.append(node)
                    continue
                if not follows and made.isdisjoint(node.inputs()):
                    node.moveBefore(run[0])
                    continue
            if run and (is_stuck or follows):
                yield _closed(run, deferred)
                run, made, deferred = [], set(), []
            if is_stuck:
                yield from (found for inner in node.blocks() for found in self._runs(inner))
            else:
                run.append(node)
                made.update(node.outputs())
        if run:
            yield _closed(run, deferred)

    def _can_move(self, node: Node, run: list[Node]) -> bool:
        """Bookkeeping such as `step += 1` or `outputs.append(y)` need not cut a stretch in two."""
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
        edited = {self.aliases.family(self._edits[edit]) for edit in deferred if edit in self._edits}
        touched = {self.aliases.family(value) for value in self._reads(node) if holds_container(value)}
        return bool(edited & touched) or self._has_effects(node)

    def _pays(self, run: list[Node]) -> bool:
        """Whether an engine could win back what calling it from the shell costs."""
        runs = self.findings.runs
        work = [inner for node in run for inner in self._inside(node) if runs[inner] and _is_work(inner)]
        count = sum(runs[node] for node in work) / max(runs[run[0]], 1)
        if any(_HEAVY.match(node.kind()) for node in work):
            return True
        if self.threshold >= 0:
            return count > self.threshold
        data_sized = any(value in self.findings.data_sized for node in work for value in node.outputs())
        return count > _DEFAULT_THRESHOLD and not data_sized

    def _find_borders(self, stretches: list[Stretch]) -> None:
        root = next(self.program.graph.inputs())
        for stretch in stretches:
            seen = nodes.defines(stretch.nodes) | {root}
            pending = [value for node in stretch.nodes for value in self._reads(node)]
            for value in pending:
                if value in seen:
                    continue
                if self._can_repeat(value):
                    stretch.borrowed.append(value.node())
                    seen.update(value.node().outputs())
                    pending += value.node().inputs()
                else:
                    stretch.inputs.append(value)
                    seen.add(value)
            stretch.borrowed.sort(key=self._order.__getitem__)
        covered = {inner for stretch in stretches for node in stretch.nodes for inner in self._inside(node)}
        needed = {value for stretch in stretches for value in stretch.inputs} | set(
            self.program.graph.outputs()
        )
        for node in self._order.keys() - covered:
            needed.update(node.inputs(), *(block.outputs() for block in node.blocks()))
        for stretch in stretches:
            stretch.outputs = [value for node in stretch.nodes for value in node.outputs() if value in needed]

    def _can_repeat(self, value: Value) -> bool:
        """A size that varies cannot be a constant of a signature, so the region works it out again."""
        node = value.node()
        if self.program.is_free(node):
            return True
        if node.kind() == "prim::NumToTensor":
            return not any(value in self._sources(written) for _, written in self.aliases.tensor_writes)
        if value not in self.findings.symbolic or node in self.findings.stuck:
            return False
        edited = {self.aliases.family(container) for container in self._edits.values()}
        values = [*node.inputs(), *node.outputs()]
        if any(self.aliases.family(one) in edited for one in values if holds_container(one)):
            return False
        if node.kind() in _SHAPE_QUERIES:
            return self._shapes_are_stable
        is_simple = self._inside(node) == [node] and node.kind() not in ("prim::Param", "prim::GetAttr")
        return is_simple and not any("TensorType" in nodes.kinds(one.type()) for one in values)

    def _obstacles(self, stretch: Stretch) -> Iterator[tuple[Node, str]]:
        """The nodes that have to leave a stretch, and why."""
        inside = [inner for node in stretch.nodes for inner in self._inside(node)]
        for value in stretch.inputs:
            if value in self.findings.symbolic or not _can_cross(value):
                why = (
                    "it takes a size that only the shell knows"
                    if _can_cross(value)
                    else "it works on an object"
                )
                yield from ((node, why) for node in self._users(value, stretch, inside))
        for value in stretch.outputs:
            if not _can_cross(value):
                yield value.node(), "it works on an object"
        yield from self._container_obstacles(stretch, set(inside))
        yield from self._tensor_obstacles(stretch, set(inside))

    def _users(self, value: Value, stretch: Stretch, inside: list[Node]) -> list[Node]:
        derived = {value}
        for node in stretch.borrowed:
            if not derived.isdisjoint(node.inputs()):
                derived.update(node.outputs())
        return [
            node
            for node in inside
            if not all(
                map(derived.isdisjoint, [node.inputs(), *(block.outputs() for block in node.blocks())])
            )
        ]

    def _container_obstacles(self, stretch: Stretch, inside: set[Node]) -> Iterator[tuple[Node, str]]:
        family = self.aliases.family
        given = [family(value) for value in stretch.inputs if holds_container(value)]
        made = [value for value in stretch.outputs if holds_container(value)]
        for node, container in self._edits.items():
            if node in inside and family(container) in given:
                yield node, "it edits a list or dict from outside its region"
        edited_outside = {family(container) for node, container in self._edits.items() if node not in inside}
        crossing = [*given, *map(family, made)]
        for value in made:
            if family(value) in edited_outside and (
                crossing.count(family(value)) > 1 or not is_flat_container(value)
            ):
                yield value.node(), _ALIASING

    def _tensor_obstacles(self, stretch: Stretch, inside: set[Node]) -> Iterator[tuple[Node, str]]:
        own = nodes.defines(stretch.nodes)
        near = functools.partial(self.aliases.sources, through=own)
        outer = [*stretch.inputs, *(value for node in stretch.borrowed for value in node.outputs())]
        outer = [value for value in outer if "TensorType" in nodes.kinds(value.type())]
        for node, written in self.aliases.tensor_writes:
            if node in inside:
                for target in near(written).intersection(outer):
                    twins = [
                        other for other in outer if other is not target and self._may_alias(other, target)
                    ]
                    if twins and not {target, *twins}.isdisjoint(stretch.inputs):
                        yield node, _ALIASING
        later = [
            written
            for node, written in self.aliases.tensor_writes
            if self._may_follow(node, written, stretch)
        ]
        outputs = {
            value: near(value) for value in stretch.outputs if "TensorType" in nodes.kinds(value.type())
        }
        for value, sources in outputs.items():
            shared = any(other is not value and sources & theirs for other, theirs in outputs.items())
            shared |= not nodes.is_tensor(value) or not sources.isdisjoint(outer)
            if shared and any(self._may_alias(value, written) for written in later):
                yield value.node(), _ALIASING

    def _may_alias(self, a: Value, b: Value) -> bool:
        return not self._sources(a).isdisjoint(self._sources(b))

    def _may_follow(self, writer: Node, written: Value, stretch: Stretch) -> bool:
        """Whether a write may come after the stretch: further down, in a later round, or in a later call."""
        last = stretch.nodes[-1]
        is_state = any(isinstance(source, tuple) for source in self._sources(written))
        further_down = self._order[writer] > self._order[self._inside(last)[-1]]
        return is_state or further_down or not set(_loops_around(writer)).isdisjoint(_loops_around(last))


def _closed(run: list[Node], deferred: Iterable[Node]) -> list[Node]:
    for node in reversed(list(deferred)):
        node.moveAfter(run[-1])
    return run


def _only_stores(node: Node) -> bool:
    return node.kind() in ("aten::append", "prim::SetAttr")


def _loops_around(node: Node) -> Iterator[Node]:
    while (node := node.owningBlock().owningNode()) is not None:
        if node.kind() == "prim::Loop":
            yield node


def _can_cross(value: Value) -> bool:
    return nodes.kinds(value.type()) <= _CAN_CROSS


def _is_work(node: Node) -> bool:
    """Whether a node computes a tensor, rather than passing one along."""
    if node.kind().startswith("prim::") or not any(
        "TensorType" in nodes.kinds(v.type()) for v in node.outputs()
    ):
        return False
    return not is_generic(node)
