"""Runs a model on real values and their shadows side by side, to find the nodes that end a region.

What it concludes only steers the split. Each call of a region is checked against the region's signatures,
so a wrong conclusion costs speed and never changes a result.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from porosx import ir
from porosx.capture.state import is_dense
from porosx.capture.torchscript import interpreter, nodes
from porosx.capture.torchscript.aliases import attribute_key, holds_container
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Block, Node, Stuck, Value
from porosx.capture.torchscript.primitives import plain
from porosx.capture.torchscript.program import UNSET
from porosx.capture.torchscript.shadows import Shadows, copied, leaves, tensors_in
from porosx.capture.torchscript.sightings import Watcher
from porosx.capture.torchscript.symbolic import DataDependentShape, SymbolicWorld
from porosx.errors import summary

_SHADOWED_ROUNDS = 2
_ROUNDS_WITH_OWN_TRACES = 8
_VARYING_INPUT = "it takes a value that varies from call to call, and is not a tensor"


@dataclass
class Findings:
    stuck: dict[Node, str] = field(default_factory=dict)
    """Why each of these nodes stays in the shell."""
    dynamic: set[Node] = field(default_factory=set)
    """The branches and loops whose course is known only when the model runs."""
    symbolic: set[Value] = field(default_factory=set)
    """Numbers, and containers of them, that vary with the shapes."""
    data_sized: set[Value] = field(default_factory=set)
    runs: collections.Counter[Node] = field(default_factory=collections.Counter)
    unreached: str = "no example reaches it"
    """Why a node that never ran stays in the shell."""

    def stop_at(self, node: Node, reason: str) -> None:
        self.stuck.setdefault(node, reason)
        if nodes.blocks(node):
            self.dynamic.add(node)


class Survey:
    def __init__(self, watcher: Watcher, shadows: Shadows, findings: Findings) -> None:
        self.real, self.findings = watcher, findings
        self.program = watcher.world.program
        self.shadows = shadows
        self.world = SymbolicWorld(self.program, self.shadows.fakes, exact_values=True)
        self.fake = Interpreter(self.world, {})
        self._varying: set[Hashable] = set()
        self._edits = dict(self.program.aliases.container_writes)
        self._standby: dict[Value, tuple[Any, Any]] = {}
        self._wants_later_call = self._trial_failed = False
        self.complete = True
        """Whether every branch that was forced ran to its end."""

    def run(self) -> None:
        fakes = self.shadows.fakes
        shadow = self.shadows.start()
        for _ in range(2):
            self.real.values = self.program.arguments(self.shadows.call.clone())
            self.fake.values = self.program.arguments(shadow)
            try:
                with fakes.sizes.env.suppress_guards():
                    self._run(self.program.graph.block())
            except Exception as error:  # What cannot be run here is left to TorchScript, with all after it.
                self.findings.unreached = f"the model cannot be followed up to it: {summary(error, 200)}"
            if not self._wants_later_call:
                break

    def _run(self, block: Block) -> None:
        for node in block.nodes():
            self.real.visit(node, self.fake.values, self.shadows)
            if node.kind() == "prim::If":
                self._branch(node)
            elif node.kind() == "prim::Loop":
                self._loop(node)
            else:
                self._simple(node)
            self.findings.runs[node] += 1
            self._note(node.outputs())
            self.real.release(node)

    def _note(self, values: Any) -> None:
        for value in values:
            for leaf in leaves(self.fake.values[value]):
                if isinstance(leaf, ir.SYMBOLIC):
                    self.findings.symbolic.add(value)
                elif isinstance(leaf, torch.Tensor) and self.shadows.is_data_sized(leaf):
                    self.findings.data_sized.add(value)

    def _varies(self, value: Value) -> bool:
        return self._name(value) in self._varying

    def _name(self, value: Value) -> Hashable:
        return self.program.aliases.family(value) if holds_container(value) else value

    def _stop(self, node: Node, reason: str) -> None:
        self.findings.stop_at(node, reason)
        self.world.known.forget_derived()  # The next region gets these tensors as inputs.

    def _simple(self, node: Node) -> None:
        outputs = list(node.outputs())
        try:
            self.real.execute(node)
        except Exception as error:
            if self.program.is_free(node):  # An attribute that Python cannot receive may never be needed.
                self.real.values[outputs[0]] = self.fake.values[outputs[0]] = None
                self._varying.add(self._name(outputs[0]))
                return
            if not self.real.world.on_trial:
                self._stop(node, nodes.reason(error))
            raise
        real, args = self.real.read(outputs), self.fake.read(node.inputs())
        varies = any(map(self._varies, node.inputs()))
        if varies:
            self._stop(node, _VARYING_INPUT)
        try:
            results = self._shadow(node, args, real)
        except Exception as error:
            self._stop(node, nodes.reason(error))
            results, varies = self._guess(node, args, real), varies or not self._is_steady(node)
        if varies and node in self._edits:
            self._varying.add(self._name(self._edits[node]))
        for value, result, actual in zip(outputs, results, real, strict=True):
            if not all(map(is_dense, tensors_in(actual))):
                self._stop(node, "it gives a sparse, nested or quantised tensor")
                self._varying.add(self._name(value))
            elif varies and not nodes.kinds(value.type()) <= {"TensorType", "TupleType"}:
                self._varying.add(self._name(value))
                result = result if node in self._edits else self.shadows.loosened(result)
            elif isinstance(actual, torch.Tensor):
                result = self.shadows.caught_up(result, actual)
            self.fake.values[value] = result

    def _is_steady(self, node: Node) -> bool:
        """A list of tensors that the model only ever assigns as a whole is expected to keep its length."""
        if node.kind() != "prim::GetAttr" or not nodes.kinds(node.output().type()) <= {
            "ListType",
            "TensorType",
        }:
            return False
        edited = (container.node() for container in self._edits.values())
        return attribute_key(node) not in (
            attribute_key(one) for one in edited if one.kind() == "prim::GetAttr"
        )

    def _shadow(self, node: Node, args: list[Any], real: list[Any]) -> list[Any]:
        try:
            results = self.world.apply(node, args)
        except DataDependentShape as error:
            self._stop(node, str(error))
            result = self.shadows.bounded(error.result, real, args)
            return [result] if len(real) == 1 else list(result)
        if node.kind() in ("aten::cat", "aten::stack") and self._varies(node.inputsAt(0)):
            return [self.shadows.varying_along(results[0], args[1])]
        return results

    def _guess(self, node: Node, args: list[Any], real: list[Any]) -> list[Any]:
        assigned = self.world.attributes
        if node.kind() == "prim::SetAttr" and args[0] is not None:
            assigned[args[0], node.s("name")] = args[1]
        elif node.kind() == "prim::GetAttr" and (args[0], node.s("name")) in assigned:
            return [self.shadows.caught_up(assigned[args[0], node.s("name")], real[0])]
        return self.shadows.of(real, args)

    def _branch(self, node: Node) -> None:
        blocks, condition = list(node.blocks()), node.input()
        taken, other = blocks if self.real.values[condition] else reversed(blocks)
        if self._varies(condition):
            self._stop(node, "it branches on data")
        elif node not in self.findings.dynamic:
            symbolic = self.fake.values[condition]
            try:
                if self.fake.merges(node, symbolic) and not any(map(self._varies, self._free_values(node))):
                    self.fake.step(node)
                    return self.real.execute(node)
                self.fake.choose(node, symbolic)
            except Exception as error:
                self._stop(node, nodes.reason(error))
        alternatives, real_alternatives = [], []
        is_dynamic = node in self.findings.dynamic and not interpreter.raises(other)
        if is_dynamic:
            with self._trial(node):
                self._run(other)
                alternatives, real_alternatives = (
                    one.read(other.outputs()) for one in (self.fake, self.real)
                )
            # `if self.hidden is None` takes its other branch only on a later call.
            self._wants_later_call |= self._trial_failed and condition.node().kind().startswith("aten::__is")
        self._run(taken)
        self.real.bind(node.outputs(), self.real.read(taken.outputs()))
        for index, (value, source) in enumerate(zip(node.outputs(), taken.outputs(), strict=True)):
            result, varies = self.fake.values[source], is_dynamic and not nodes.is_tensor(value)
            if alternatives and self.real.values[value] is UNSET:  # Of use only to a branch forced later.
                result, self.real.values[value] = alternatives[index], real_alternatives[index]
            elif alternatives and real_alternatives[index] is not UNSET:
                result, varies = self.shadows.joined(result, alternatives[index])
                varies |= self._varies(list(other.outputs())[index])
            if alternatives and result is None:  # For `if value is not None`, further down.
                self._standby[value] = real_alternatives[index], alternatives[index]
            if varies or self._varies(source):
                self._varying.add(self._name(value))
            self.fake.values[value] = (
                self.shadows.loosened(result) if varies and not holds_container(value) else result
            )
        if node in self.findings.dynamic:
            self._vary_edited(node)
            self.world.known.forget_derived()

    def _loop(self, node: Node) -> None:
        (body,) = node.blocks()
        count, *sources = node.inputs()
        rounds, real, fake = self.real.values[count], self.real.read(sources), self.fake.read(sources)
        index = 0
        while self._is_static_round(node, index, sources, fake[0]) and real[0] and index < rounds:
            real, fake = self._round(body, index, index, sources, real, fake)
            index, sources = index + 1, list(body.outputs())
        if node in self.findings.dynamic:
            real, fake = self._dynamic_rounds(node, index, sources, real, fake)
        self.real.bind(node.outputs(), real[1:])
        self.fake.bind(node.outputs(), fake[1:])
        for value, source in zip(node.outputs(), sources[1:], strict=True):
            if self._varies(source) or (node in self.findings.dynamic and not nodes.is_tensor(value)):
                self._varying.add(self._name(value))

    def _is_static_round(self, node: Node, index: int, sources: list[Value], again: Any) -> bool:
        if node in self.findings.dynamic:
            return False
        rounds = self.fake.values[node.inputsAt(0)]
        try:
            if self._varies(node.inputsAt(0)) or self._varies(sources[0]):
                raise Stuck("the number of rounds depends on data")
            if self.world.decide(again) and self.world.decide(plain(index < rounds)):
                interpreter.check_unrollable(node, index, rounds)
                many = index == _ROUNDS_WITH_OWN_TRACES or _ROUNDS_WITH_OWN_TRACES < plain(rounds) < 2**62
                if index and many and any(inner in self.findings.stuck for inner in nodes.walk([node])):
                    raise Stuck("the loop holds control flow, and has too many rounds to compile each")
        except Stuck as error:
            self._stop(node, str(error))
        return node not in self.findings.dynamic

    def _dynamic_rounds(
        self, node: Node, first: int, sources: list[Value], real: list[Any], fake: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Shadow two rounds, the second with symbols for the sizes that the first changed. Run the rest."""
        (body,) = node.blocks()
        rounds = self.real.values[node.inputsAt(0)]
        self._varying.update(self._name(value) for value in body.inputs() if not nodes.is_tensor(value))
        self._vary_edited(node)

        def advance(index: int, real: list[Any], old: list[Any]) -> tuple[list[Any], list[Any]]:
            self.world.known.forget_derived()
            old = [self.shadows.loosened(part) if type(part) is int else part for part in old]
            real, new = self._round(body, index, self.shadows.unbounded(index), sources, real, old)
            pairs = zip(new, old, strict=True)
            return real, [self.shadows.joined(a, b, grows=True)[0] for a, b in pairs]

        index, last = first, first + _SHADOWED_ROUNDS
        while index < min(last, rounds) and real[0]:
            (real, fake), index = advance(index, real, fake), index + 1
        if index < last:
            with self._trial(node):
                forced = self._cloned(real), copied(fake, lambda leaf: leaf)
                for step in range(index, last):
                    forced = advance(min(step, max(rounds - 1, 0)), *forced)
            if not self._trial_failed:
                pairs = zip(fake, forced[1], strict=True)
                fake = [self.shadows.joined(a, b, grows=True)[0] for a, b in pairs]
        elif not self.real.world.on_trial:  # A loop that the data never meant to enter may never end.
            real = [False, *self.real.loop(node, index, rounds, *real)]
            fake = self.shadows.caught_up(fake, real)
            for value in filter(holds_container, self._free_values(node)):
                if self._varies(value):
                    self.fake.values[value] = self.shadows.caught_up(
                        self.fake.values[value], self.real.values[value]
                    )
        self.world.known.forget_derived()
        return real, fake

    def _round(
        self, body: Block, index: int, shadow: Any, sources: list[Value], real: list[Any], fake: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        self.real.bind(body.inputs(), [index, *real[1:]])
        self.fake.bind(body.inputs(), [shadow, *fake[1:]])
        for value, source in zip(list(body.inputs())[1:], sources[1:], strict=True):
            if self._varies(source):
                self._varying.add(self._name(value))
        self._note(body.inputs())
        self._run(body)
        return self.real.read(body.outputs()), self.fake.read(body.outputs())

    def _vary_edited(self, node: Node) -> None:
        """A list from outside that a branch or loop edits has contents that depend on the course it takes."""
        outside = {self._name(value) for value in self._free_values(node)}
        edited = {self._name(self._edits[inner]) for inner in nodes.walk([node]) if inner in self._edits}
        self._varying |= outside & edited

    def _free_values(self, node: Node) -> set[Value]:
        return set(nodes.reads(node)) - nodes.defines([node])

    @contextlib.contextmanager
    def _trial(self, node: Node) -> Iterator[None]:
        """Run code that the data did not reach, on copies. It may well fail, and then finds no more."""
        world = self.real.world
        saved = self.real.values, world.attributes, self.fake.values, self.world.attributes, world.on_trial
        needed = [value for value in self._free_values(node) | self.real.kept if value in self.real.values]
        inner = set(nodes.walk([node]))
        writes = any(writer in inner for writer, _ in self.program.aliases.tensor_writes)
        real = [{value: self.real.values[value] for value in needed}, world.attributes]
        fake = [{value: self.fake.values[value] for value in needed if value in self.fake.values}, saved[3]]
        for value in self._standby.keys() & needed:
            if self.real.values[value] is None:
                real[0][value], fake[0][value] = self._standby[value]
        self.real.values, world.attributes = self._cloned(real) if writes else copied(real, lambda leaf: leaf)
        self.fake.values, self.world.attributes = copied(fake, lambda leaf: leaf)
        world.on_trial = True
        failed = True
        with contextlib.suppress(Exception):
            yield
            failed = False
        self.real.values, world.attributes, self.fake.values, self.world.attributes, world.on_trial = saved
        self._trial_failed = failed
        self.complete &= not failed

    @staticmethod
    def _cloned(value: Any) -> Any:
        """Parameters are left out: the world has replaced those that are written by copies already."""
        return copied(
            value, lambda leaf: leaf.clone() if type(leaf) is torch.Tensor and leaf.numel() else leaf
        )
