"""Runs a TorchScript graph node by node in Python, on real values or on fakes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.nodes import Block, Node, Stuck, Value
from porosx.capture.torchscript.primitives import plain
from porosx.capture.torchscript.symbolic import SymbolicWorld
from porosx.capture.torchscript.worlds import World

UNROLL_LIMIT = 64
"""A loop over tensors with more rounds than this stays a loop."""
_ROUNDS_LIMIT = 10_000


class Interpreter:
    def __init__(self, world: World, values: dict[Value, Any]) -> None:
        self.world = world
        self.values = values

    def run(self, sequence: Iterable[Node]) -> None:
        for node in sequence:
            self.step(node)

    def step(self, node: Node) -> None:
        args = self.read(node.inputs())
        if node.kind() == "prim::If":
            results = self._branch(node, args[0])
        elif node.kind() == "prim::Loop":
            results = self.loop(node, 0, *args)
        else:
            results = self.world.apply(node, args)
        self.bind(node.outputs(), results)

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self.values[value] for value in values]

    def bind(self, values: Iterable[Value], results: Iterable[Any]) -> None:
        self.values.update(zip(values, results, strict=True))

    def block(self, block: Block, args: Iterable[Any] = ()) -> list[Any]:
        self.bind(block.inputs(), args)
        self.run(block.nodes())
        return self.read(block.outputs())

    def loop(self, node: Node, first: int, rounds: Any, again: Any, *carried: Any) -> list[Any]:
        """Run a loop from round `first` to its end."""
        (body,) = node.blocks()
        index, state = first, list(carried)
        while self.world.decide(again) and self.world.decide(plain(index < rounds)):
            if isinstance(self.world, SymbolicWorld):
                check_unrollable(node, index, rounds)
            again, *state = self.block(body, [index, *state])
            index += 1
        return state

    def _branch(self, node: Node, condition: Any) -> list[Any]:
        then, otherwise = node.blocks()
        if isinstance(condition, torch.SymBool) and isinstance(self.world, SymbolicWorld):
            sizes = self.world.fakes.sizes
            if _raises(then) != _raises(otherwise):  # A check of the sizes, which every valid call passes.
                sizes.require(torch.sym_not(condition) if _raises(then) else condition)
                return self.block(otherwise if _raises(then) else then)
            if sizes.decide(condition) is None and _only_combines_conditions(node):
                pairs = zip(self.block(then), self.block(otherwise), strict=True)
                return [plain((condition & a) | (torch.sym_not(condition) & b)) for a, b in pairs]
        return self.block(then if self.world.decide(condition) else otherwise)


def check_unrollable(node: Node, index: int, rounds: Any) -> None:
    """Raise `Stuck` if a loop that has reached round `index` should not be unrolled."""
    counted = isinstance(rounds, int) and rounds < 2**62
    if index == (0 if counted and rounds > UNROLL_LIMIT else UNROLL_LIMIT):
        if any(nodes.is_tensor(value) for value in nodes.defines([node])):
            raise Stuck(f"the loop runs more than {UNROLL_LIMIT} times")
    if index == _ROUNDS_LIMIT:
        raise Stuck(f"the loop runs more than {_ROUNDS_LIMIT} times")


def _raises(block: Block) -> bool:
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
