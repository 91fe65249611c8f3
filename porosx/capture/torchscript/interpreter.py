"""The TorchScript interpreter: it follows control flow, and gives each other node to an evaluator."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.concrete_evaluator import ConcreteEvaluator
from porosx.capture.torchscript.nodes import Block, GraphBreak, Node, Value
from porosx.capture.torchscript.primitives import plain
from porosx.capture.torchscript.symbolic_evaluator import SymbolicEvaluator

UNROLL_LIMIT = 64
"""A loop over tensors with more iterations than this stays a loop."""
_TRIP_LIMIT = 10_000


class Interpreter:
    def __init__(self, evaluator: ConcreteEvaluator, values: dict[Value, Any]) -> None:
        self.evaluator = evaluator
        self.values = values
        self.failed: Node | None = None
        """The innermost node that has raised."""

    def run(self, sequence: Iterable[Node]) -> None:
        for node in sequence:
            self.step(node)

    def step(self, node: Node) -> None:
        args = self.read(nodes.inputs(node))
        try:
            if node.kind() == "prim::If":
                results = self._branch(node, args[0])
            elif node.kind() == "prim::Loop":
                results = self.loop(node, 0, *args)
            else:
                results = self.evaluator.apply(node, args)
        except Exception:
            self.failed = self.failed or node
            raise
        self.bind(nodes.outputs(node), results)

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self.values[value] for value in values]

    def bind(self, values: Iterable[Value], results: Iterable[Any]) -> None:
        self.values.update(zip(values, results, strict=True))

    def block(self, block: Block, args: Iterable[Any] = ()) -> list[Any]:
        self.bind(nodes.outputs(block.paramNode()), args)
        self.run(nodes.body(block))
        return self.read(nodes.results(block))

    def loop(self, node: Node, first: int, trips: Any, again: Any, *carried: Any) -> list[Any]:
        """Run a loop from iteration `first` to its end."""
        (body,) = node.blocks()
        index, state = first, list(carried)
        while self.evaluator.decide(again) and self.evaluator.decide(plain(index < trips)):
            if isinstance(self.evaluator, SymbolicEvaluator):
                check_unrollable(node, index, trips)
            again, *state = self.block(body, [index, *state])
            index += 1
        return state

    def choose(self, node: Node, condition: Any) -> Block:
        """The branch that every valid call takes."""
        then, otherwise = nodes.blocks(node)
        is_check = isinstance(condition, torch.SymBool) and raises(then) != raises(otherwise)
        if is_check and isinstance(self.evaluator, SymbolicEvaluator):
            self.evaluator.fakes.sizes.require(torch.sym_not(condition) if raises(then) else condition)
            return otherwise if raises(then) else then
        return then if self.evaluator.decide(condition) else otherwise

    def merges(self, node: Node, condition: Any) -> bool:
        """Whether a branch is part of a condition on sizes, such as `a and b`, and becomes one with it."""
        if not isinstance(condition, torch.SymBool) or not isinstance(self.evaluator, SymbolicEvaluator):
            return False
        return _only_combines_conditions(node) and self.evaluator.fakes.sizes.decide(condition) is None

    def _branch(self, node: Node, condition: Any) -> list[Any]:
        if not self.merges(node, condition):
            return self.block(self.choose(node, condition))
        pairs = zip(*map(self.block, node.blocks()), strict=True)
        return [plain((condition & a) | (torch.sym_not(condition) & b)) for a, b in pairs]


def check_unrollable(node: Node, index: int, trips: Any) -> None:
    """Raise `GraphBreak` if a loop that has reached iteration `index` should not be unrolled."""
    counted = isinstance(trips, int) and trips < 2**62
    too_many = index == (0 if counted and trips > UNROLL_LIMIT else UNROLL_LIMIT)
    if too_many and any(map(nodes.is_tensor, nodes.defines([node]))):
        raise GraphBreak(f"the loop runs more than {UNROLL_LIMIT} times")
    if index == _TRIP_LIMIT:
        raise GraphBreak(f"the loop runs more than {_TRIP_LIMIT} times")


def raises(block: Block) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())


def _only_combines_conditions(node: Node) -> bool:
    """`a and b` and `a or b` are branches in TorchScript."""
    if not node.outputsSize() or any(value.type().kind() != "BoolType" for value in node.outputs()):
        return False
    for inner in nodes.walk([node]):
        schema = nodes.schema(inner)
        if (
            not inner.outputsSize()
            or (schema and schema.is_mutable)
            or any(map(nodes.is_tensor, inner.outputs()))
        ):
            return False
    return True
