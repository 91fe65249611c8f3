"""A chain of reshapes, permutes and selects → at most one of each kind. Valid for static shapes.

A transpose of the rows also moves past a linear layer, to meet the one that undoes it. That turns the
sequence-first layout of `nn.MultiheadAttention` back into the batch-first one around it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx

from porosx import ir
from porosx.passes.editing import PERMUTES, RESHAPES, aten, names, permutation, source
from porosx.passes.memory import Memory
from porosx.pipeline import PassContext

MAX_RANK = 8
_SHUFFLES = RESHAPES | PERMUTES | names("select contiguous clone")


class Run(NamedTuple):
    """Evenly spaced elements of the base, taken as contiguous."""

    stride: int
    size: int


@dataclass(frozen=True)
class Shuffle:
    """A tensor as a rearrangement of `base`: each axis is made of runs, the slowest first."""

    base: fx.Node
    axes: list[list[Run]]
    selected: tuple[tuple[Run, int], ...] = ()
    cost: float = 0
    """How many ops lead from the base to it. Infinite once they no longer exist."""

    @staticmethod
    def of(node: fx.Node) -> Shuffle:
        shape = _shape(node)
        return Shuffle(node, _regrouped([Run(1, math.prod(shape))], shape) or [])

    @property
    def runs(self) -> list[Run]:
        return _joined([run for axis in self.axes for run in axis])

    def then(self, node: fx.Node) -> Shuffle | None:
        """The shuffle after one more op, or None if that is not a rearrangement of runs."""
        name, axes, selected = ir.op_name(node), self.axes, self.selected
        if name in PERMUTES:
            axes = [axes[axis] for axis in permutation(node)]
        elif name == "aten::select":
            _, axis, index = ir.arguments(node).values()
            axes = list(axes)
            for run in reversed(axes.pop(axis)):
                index, position = divmod(index, run.size)
                selected += ((run, position),)
        elif (regrouped := _regrouped(self.runs, _shape(node))) is not None:
            axes = regrouped
        else:
            return None
        fits = sum(map(len, axes)) + len(selected) <= MAX_RANK
        return Shuffle(self.base, axes, selected, self.cost + 1) if fits else None

    def steps(self) -> list[tuple[Any, ...]]:
        """The fewest ops, each with its arguments, that make it from the base."""
        shape = [math.prod(run.size for run in axis) for axis in self.axes]
        wanted = [run for axis in self.axes for run in _joined(axis)]
        wanted = wanted if len(wanted) == len(shape) else self.runs
        order = sorted([*wanted, *(run for run, _ in self.selected)], reverse=True)
        steps: list[tuple[Any, ...]] = []
        present = _shape(self.base)
        if order != wanted:
            if present != [run.size for run in order]:
                steps.append((aten.reshape.default, [run.size for run in order]))
            for run, index in self.selected:
                steps.append((aten.select.int, order.index(run), index))
                order.remove(run)
            if order != wanted:
                steps.append((aten.permute.default, [order.index(run) for run in wanted]))
            present = [run.size for run in wanted]
        return steps if present == shape else [*steps, (aten.reshape.default, shape)]


def cancel_shuffles(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    shuffles: dict[fx.Node, Shuffle] = {}
    built: dict[fx.Node, fx.Node] = {}

    def present(node: fx.Node) -> fx.Node:
        if node in shuffles and node not in built:
            shorter = len(shuffles[node].steps()) < shuffles[node].cost
            built[node] = _build(graph, shuffles[node], node) if shorter else node
        return built.get(node, node)

    for node in ir.calls(graph):
        with graph.graph.inserting_before(node):
            if _is_movable(node, memory):
                before = shuffles.get(source(node)) or Shuffle.of(source(node))
                if node.target is aten.linear.default:
                    after = _past_linear(graph, before, node)
                elif (after := before.then(node)) is None:
                    node.replace_input_with(source(node), present(source(node)))
                    after = Shuffle.of(source(node)).then(node)
                if after is not None:
                    shuffles[node] = after
                    continue
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), present)


def _is_movable(node: fx.Node, memory: Memory) -> bool:
    if node.target is not aten.linear.default and ir.op_name(node) not in _SHUFFLES:
        return False
    if not memory.is_free(node) or memory.is_returned(node) or memory.reaches_unknown_op(node):
        return False
    tensors = node.meta["val"], source(node).meta["val"]
    fixed = all(map(ir.is_constant, node.all_input_nodes[1:]))
    return fixed and all(ir.is_static(tensor) and tensor.ndim and tensor.numel() for tensor in tensors)


def _past_linear(graph: fx.GraphModule, given: Shuffle, node: fx.Node) -> Shuffle | None:
    """A linear layer on transposed rows, as the transpose of that layer on the rows in their own order."""
    rows = _joined([run for axis in given.axes[:-1] for run in axis])
    if len(rows) != 2 or rows[0].stride > rows[1].stride or ir.value(node.args[1]).ndim != 2:
        return None
    inner, outer = rows
    straight = Shuffle(given.base, [[outer], [inner], given.axes[-1]], given.selected)
    operand = _build(graph, straight, source(node))
    result = ir.add_call(graph, node.target, operand, *node.args[1:], like=node, **node.kwargs)
    first, second, channels = Shuffle.of(result).axes
    axes = _regrouped([*second, *first, *channels], _shape(node))
    return None if axes is None else Shuffle(result, axes, cost=math.inf)


def _build(graph: fx.GraphModule, shuffle: Shuffle, like: fx.Node) -> fx.Node:
    node = shuffle.base
    for op, *arguments in shuffle.steps():
        node = ir.add_call(graph, op, node, *arguments, like=like)
    return node


def _shape(node: fx.Node) -> list[int]:
    return [int(size) for size in node.meta["val"].shape]


def _joined(runs: list[Run]) -> list[Run]:
    """The same elements in the same order, in as few runs as can be."""
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].stride == run.stride * run.size:
            run = Run(run.stride, joined.pop().size * run.size)
        joined.append(run)
    return joined


def _regrouped(runs: list[Run], shape: list[int]) -> list[list[Run]] | None:
    """Runs dealt out to the axes of a shape, or None if an axis ends partway through one."""
    left, axes = runs[::-1], []
    for size in shape:
        axis = []
        while size > 1:
            run = left.pop()
            taken = min(size, run.size)
            if size % taken or run.size % taken:
                return None
            if taken < run.size:
                left.append(Run(run.stride, run.size // taken))
            axis.append(Run(run.stride * run.size // taken, taken))
            size //= taken
        axes.append(axis)
    return axes
