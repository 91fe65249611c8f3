"""Finds the graph breaks by concolic execution: the model runs on real and on fake tensors side by side.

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
from porosx.capture.torchscript.alias_analysis import attribute_key, holds_container
from porosx.capture.torchscript.interpreter import Interpreter
from porosx.capture.torchscript.nodes import Block, GraphBreak, Node, Value
from porosx.capture.torchscript.op_builder import DataDependentShape
from porosx.capture.torchscript.primitives import plain
from porosx.capture.torchscript.program import UNSET
from porosx.capture.torchscript.range_inference import RangeInference, copied, leaves, tensors_in
from porosx.capture.torchscript.region_inputs import ProfilingInterpreter
from porosx.capture.torchscript.symbolic_evaluator import SymbolicEvaluator
from porosx.errors import summary

_SYMBOLIC_ITERATIONS = 2
_MOST_PEELED = 8
_VARYING_INPUT = "it takes a value that varies from call to call, and is not a tensor"


@dataclass
class GraphBreakInfo:
    breaks: dict[Node, str] = field(default_factory=dict)
    """Why each of these nodes stays in the shell."""
    dynamic: set[Node] = field(default_factory=set)
    """The branches and loops whose course is known only when the model runs."""
    symbolic: set[Value] = field(default_factory=set)
    """Numbers, and containers of them, that vary with the shapes."""
    data_sized: set[Value] = field(default_factory=set)
    runs: collections.Counter[Node] = field(default_factory=collections.Counter)
    unreached: str = "no example reaches it"
    """Why a node that never ran stays in the shell."""

    def break_at(self, node: Node, reason: str) -> None:
        self.breaks.setdefault(node, reason)
        if nodes.blocks(node):
            self.dynamic.add(node)


class GraphBreakAnalysis:
    def __init__(self, profiler: ProfilingInterpreter, ranges: RangeInference, info: GraphBreakInfo) -> None:
        self.real, self.ranges, self.info = profiler, ranges, info
        self.program = profiler.evaluator.program
        self.symbolic = SymbolicEvaluator(self.program, self.ranges.fakes, exact_values=True)
        self.fake = Interpreter(self.symbolic, {})
        self._varying: set[Hashable] = set()
        self._edits = dict(self.program.aliases.container_writes)
        self._alternatives: dict[Value, tuple[Any, Any]] = {}
        self._wants_later_call = self._speculation_failed = False
        self.complete = True
        """Whether every speculated branch ran to its end."""

    def run(self) -> None:
        symbolic = self.ranges.start()
        for _ in range(2):
            self.real.values = self.program.arguments(self.ranges.call.clone())
            self.fake.values = self.program.arguments(symbolic)
            try:
                with self.ranges.fakes.sizes.env.suppress_guards():
                    self._run(self.program.graph.block())
            except Exception as error:  # What cannot be run here is left to TorchScript, with all after it.
                self.info.unreached = f"the model cannot be followed up to it: {summary(error, 200)}"
            if not self._wants_later_call:
                break

    def _run(self, block: Block) -> None:
        for node in block.nodes():
            self.real.visit(node, self.fake.values, self.ranges)
            if node.kind() == "prim::If":
                self._branch(node)
            elif node.kind() == "prim::Loop":
                self._loop(node)
            else:
                self._simple(node)
            self.info.runs[node] += 1
            self._note(node.outputs())
            if node in self._edits:  # A list of sizes is empty when it is made.
                self._note([self._edits[node]])
            self.real.release(node)

    def _note(self, values: Any) -> None:
        for value in values:
            for leaf in leaves(self.fake.values[value]):
                if isinstance(leaf, ir.SYMBOLIC):
                    self.info.symbolic.add(value)
                elif isinstance(leaf, torch.Tensor) and self.ranges.is_data_sized(leaf):
                    self.info.data_sized.add(value)

    def _varies(self, value: Value) -> bool:
        return self._name(value) in self._varying

    def _name(self, value: Value) -> Hashable:
        return self.program.aliases.alias_set(value) if holds_container(value) else value

    def _break(self, node: Node, reason: str) -> None:
        self.info.break_at(node, reason)
        self.symbolic.constants.forget_derived()  # The next region gets these tensors as inputs.

    def _simple(self, node: Node) -> None:
        outputs = list(node.outputs())
        try:
            self.real.execute(node)
        except Exception as error:
            if self.program.is_invariant(node):  # An attribute that Python cannot get may never be used.
                self.real.values[outputs[0]] = self.fake.values[outputs[0]] = None
                self._varying.add(self._name(outputs[0]))
                return
            if not self.real.evaluator.speculative:
                self._break(node, nodes.reason(error))
            raise
        real, args = self.real.read(outputs), self.fake.read(node.inputs())
        varies = any(map(self._varies, node.inputs()))
        if varies:
            self._break(node, _VARYING_INPUT)
        try:
            results = self._infer(node, args, real)
        except Exception as error:
            self._break(node, nodes.reason(error))
            results, varies = self._guess(node, args, real), varies or not self._is_steady(node)
        if varies and node in self._edits:
            self._varying.add(self._name(self._edits[node]))
        varying = [arg for value, arg in zip(node.inputs(), args, strict=True) if self._varies(value)]
        if node not in self._edits and any(isinstance(x, float | torch.SymFloat) for x in leaves(varying)):
            results = [self.ranges.rescaled(*pair, args) for pair in zip(outputs, results, strict=True)]
        for value, result, actual in zip(outputs, results, real, strict=True):
            if not all(map(is_dense, tensors_in(actual))):
                self._break(node, "it gives a sparse, nested or quantised tensor")
                self._varying.add(self._name(value))
            elif varies and not nodes.kinds(value.type()) <= {"TensorType", "TupleType"}:
                self._varying.add(self._name(value))
                result = result if node in self._edits else self.ranges.widened(result)
            elif isinstance(actual, torch.Tensor):
                result = self.ranges.refreshed(result, actual)
            self.fake.values[value] = result

    def _is_steady(self, node: Node) -> bool:
        """A list of tensors that the model only ever assigns as a whole is expected to keep its length."""
        if node.kind() != "prim::GetAttr" or nodes.kinds(node.output().type()) - {"ListType", "TensorType"}:
            return False
        edited = (container.node() for container in self._edits.values())
        return attribute_key(node) not in (attribute_key(n) for n in edited if n.kind() == "prim::GetAttr")

    def _infer(self, node: Node, args: list[Any], real: list[Any]) -> list[Any]:
        try:
            results = self.symbolic.apply(node, args)
        except DataDependentShape as error:
            self._break(node, str(error))
            result = self.ranges.bounded(error.result, real, args)
            return [result] if len(real) == 1 else list(result)
        if node.kind() in ("aten::cat", "aten::stack") and self._varies(node.inputsAt(0)):
            return [self.ranges.varying_along(results[0], args[1])]
        return results

    def _guess(self, node: Node, args: list[Any], real: list[Any]) -> list[Any]:
        assigned = self.symbolic.attributes
        if node.kind() == "prim::SetAttr" and args[0] is not None:
            assigned[args[0], node.s("name")] = args[1]
        elif node.kind() == "prim::GetAttr" and (args[0], node.s("name")) in assigned:
            return [self.ranges.refreshed(assigned[args[0], node.s("name")], real[0])]
        return self.ranges.of(real, args)

    def _branch(self, node: Node) -> None:
        blocks, condition = list(node.blocks()), node.input()
        taken, other = blocks if self.real.values[condition] else reversed(blocks)
        if self._varies(condition):
            self._break(node, "it branches on data")
        elif node not in self.info.dynamic:
            symbolic = self.fake.values[condition]
            try:
                if self.fake.merges(node, symbolic) and not any(map(self._varies, self._free_values(node))):
                    self.fake.step(node)
                    return self.real.execute(node)
                self.fake.choose(node, symbolic)
            except Exception as error:
                self._break(node, nodes.reason(error))
        alternatives, real_alternatives = [], []
        is_dynamic = node in self.info.dynamic and not interpreter.raises(other)
        if is_dynamic:
            with self._speculate(node):
                self._run(other)
                alternatives, real_alternatives = (x.read(other.outputs()) for x in (self.fake, self.real))
            # `if self.hidden is None` takes its other branch only on a later call.
            is_none_test = condition.node().kind().startswith("aten::__is")
            self._wants_later_call |= self._speculation_failed and is_none_test
        self._run(taken)
        self.real.bind(node.outputs(), self.real.read(taken.outputs()))
        for index, (value, source) in enumerate(zip(node.outputs(), taken.outputs(), strict=True)):
            result, varies = self.fake.values[source], is_dynamic and not nodes.is_tensor(value)
            if alternatives and self.real.values[value] is UNSET:  # Of use only to a later speculation.
                result, self.real.values[value] = alternatives[index], real_alternatives[index]
            elif alternatives and real_alternatives[index] is not UNSET:
                result, varies = self.ranges.joined(result, alternatives[index])
                varies |= self._varies(list(other.outputs())[index])
            if alternatives and result is None:  # For `if value is not None`, further down.
                self._alternatives[value] = real_alternatives[index], alternatives[index]
            if varies or self._varies(source):
                self._varying.add(self._name(value))
            widen = varies and not holds_container(value)
            self.fake.values[value] = self.ranges.widened(result) if widen else result
        if node in self.info.dynamic:
            self._vary_edited(node)
            self.symbolic.constants.forget_derived()

    def _loop(self, node: Node) -> None:
        (body,) = node.blocks()
        count, *sources = node.inputs()
        trips, real, fake = self.real.values[count], self.real.read(sources), self.fake.read(sources)
        index = 0
        while self._is_static_iteration(node, index, sources, fake[0]) and real[0] and index < trips:
            real, fake = self._iteration(body, index, index, sources, real, fake)
            index, sources = index + 1, list(body.outputs())
        if node in self.info.dynamic:
            real, fake = self._dynamic_iterations(node, index, sources, real, fake)
        self.real.bind(node.outputs(), real[1:])
        self.fake.bind(node.outputs(), fake[1:])
        for value, source in zip(node.outputs(), sources[1:], strict=True):
            if self._varies(source) or (node in self.info.dynamic and not nodes.is_tensor(value)):
                self._varying.add(self._name(value))

    def _is_static_iteration(self, node: Node, index: int, sources: list[Value], again: Any) -> bool:
        if node in self.info.dynamic:
            return False
        trips = self.fake.values[node.inputsAt(0)]
        try:
            if self._varies(node.inputsAt(0)) or self._varies(sources[0]):
                raise GraphBreak("the number of rounds depends on data")
            if self.symbolic.decide(again) and self.symbolic.decide(plain(index < trips)):
                interpreter.check_unrollable(node, index, trips)
                many = index == _MOST_PEELED or _MOST_PEELED < plain(trips) < 2**62
                if index and many and any(inner in self.info.breaks for inner in nodes.walk([node])):
                    raise GraphBreak("the loop holds control flow, and has too many rounds to compile each")
        except GraphBreak as error:
            self._break(node, str(error))
        return node not in self.info.dynamic

    def _dynamic_iterations(
        self, node: Node, first: int, sources: list[Value], real: list[Any], fake: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Infer two iterations, the second with symbols for sizes that the first changed. Run the rest."""
        (body,) = node.blocks()
        trips = self.real.values[node.inputsAt(0)]
        self._varying.update(self._name(value) for value in body.inputs() if not nodes.is_tensor(value))
        self._vary_edited(node)

        def advance(index: int, real: list[Any], old: list[Any]) -> tuple[list[Any], list[Any]]:
            self.symbolic.constants.forget_derived()
            old = [self.ranges.widened(part) if type(part) is int else part for part in old]
            real, new = self._iteration(body, index, self.ranges.unbounded(index), sources, real, old)
            pairs = zip(new, old, strict=True)
            return real, [self.ranges.joined(a, b, grows=True)[0] for a, b in pairs]

        index, last = first, first + _SYMBOLIC_ITERATIONS
        while index < min(last, trips) and real[0]:
            (real, fake), index = advance(index, real, fake), index + 1
        if index < last:
            with self._speculate(node):
                forced = _cloned(real), copied(fake, lambda leaf: leaf)
                for step in range(index, last):
                    forced = advance(min(step, max(trips - 1, 0)), *forced)
            if not self._speculation_failed:
                pairs = zip(fake, forced[1], strict=True)
                fake = [self.ranges.joined(a, b, grows=True)[0] for a, b in pairs]
        elif not self.real.evaluator.speculative:  # A loop that the data never meant to enter may never end.
            real = [False, *self.real.loop(node, index, trips, *real)]
            fake = self.ranges.refreshed(fake, real)
            for value in filter(holds_container, self._free_values(node)):
                if self._varies(value):
                    self.fake.values[value] = self.ranges.refreshed(
                        self.fake.values[value], self.real.values[value]
                    )
        self.symbolic.constants.forget_derived()
        return real, fake

    def _iteration(
        self, body: Block, index: int, symbolic: Any, sources: list[Value], real: list[Any], fake: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        self.real.bind(body.inputs(), [index, *real[1:]])
        self.fake.bind(body.inputs(), [symbolic, *fake[1:]])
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
    def _speculate(self, node: Node) -> Iterator[None]:
        """Speculatively run code that the data did not reach, on copies. If it fails, it finds no more."""
        concrete, speculative = self.real.evaluator, self.real.evaluator.speculative
        saved = self.real.values, concrete.attributes, self.fake.values, self.symbolic.attributes
        needed = [value for value in self._free_values(node) | self.real.kept if value in self.real.values]
        inner = set(nodes.walk([node]))
        writes = any(writer in inner for writer, _ in self.program.aliases.tensor_writes)
        real = [{value: self.real.values[value] for value in needed}, concrete.attributes]
        fake = [{value: self.fake.values[value] for value in needed if value in self.fake.values}, saved[3]]
        for value in self._alternatives.keys() & needed:
            if self.real.values[value] is None:
                real[0][value], fake[0][value] = self._alternatives[value]
        self.real.values, concrete.attributes = _cloned(real) if writes else copied(real, lambda leaf: leaf)
        self.fake.values, self.symbolic.attributes = copied(fake, lambda leaf: leaf)
        concrete.speculative = failed = True
        with contextlib.suppress(Exception):
            yield
            failed = False
        self.real.values, concrete.attributes, self.fake.values, self.symbolic.attributes = saved
        concrete.speculative, self._speculation_failed = speculative, failed
        self.complete &= not failed


def _cloned(value: Any) -> Any:
    """Parameters are left out: the evaluator has replaced those that are written by copies already."""
    return copied(value, lambda leaf: leaf.clone() if type(leaf) is torch.Tensor and leaf.numel() else leaf)
