"""Prologues: the ops before a kernel, such as a norm or RoPE, as source for whole rows of its input.

It extends `indexing.py`'s substitution of indices to float ops, and to reductions along the row.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton import indexing
from porosx.engines.triton.expressions import Expression, expression_of, reduced_axis
from porosx.engines.triton.indexing import Index, Writer
from porosx.engines.triton.kernels.activations import activate
from porosx.engines.triton.kernels.common import wait_for_inputs
from porosx.engines.triton.kernels.generated import jit, size_loads
from porosx.engines.triton.patterns import fake, is_float
from porosx.engines.triton.recorder import Recorder
from porosx.engines.triton.symbolic import VariesError, source_of
from porosx.ir.aliasing import storage
from porosx.passes.editing import source

_MAX_OPS, _MAX_SOURCES = 96, 16
_ROW = "column_ok"
_TEMPLATE = """
def {{name}}({parameters}, column, column_ok, hopper: tl.constexpr):
    {lines}
    return {results}
"""


class _NotByRows(Exception):
    """A reduction is not along the row that the kernel holds."""


class _RowWriter(Writer):
    def __init__(self, tensors: dict[fx.Node, torch.Tensor], columns: int) -> None:
        super().__init__(tensors)
        self._columns, self._along_row = columns, {"column", _ROW}
        self._known: dict[Any, str] = {}

    def let(self, text: str) -> str:
        name = super().let(text)
        if "tl.sum(" not in text and "tl.max(" not in text and self._along_row & _names(text):
            self._along_row.add(name)
        return name

    def read(self, node: fx.Node, index: Index, mask: str) -> str:
        index = [self.let(one) for one in index]
        if (key := (node, *index, mask)) not in self._known:
            if node not in self.tensors and (expression := expression_of(node)):
                self._known[key] = self._evaluate(expression, node, index, mask)
            else:
                self._known[key] = super().read(node, index, mask)
        return self._known[key]

    def load(self, pointer: str, terms: Sequence[str], mask: str) -> str:
        if mask == _ROW and not self._along_row & _names(" ".join(terms)):
            return f"tl.load({' + '.join([pointer, *terms])})"
        return super().load(pointer, terms, mask)

    def _evaluate(self, value: Any, node: fx.Node, index: Index, mask: str) -> str:
        if not isinstance(value, Expression):
            return self.operand(value, torch.float32, index, mask)
        if value.axis is not None:
            *shape, length = fake(source(node)).shape
            if value.axis != len(shape) or len(index) != len(shape) + 1 or length != self._columns:
                raise _NotByRows
            if self._along_row.intersection(index[:-1]):
                raise _NotByRows
            if mask != _ROW:  # It may be all that keeps the row's own index in range.
                rows = zip(index, shape, strict=False)
                index = [*(f"tl.minimum(tl.maximum({at}, 0), {source_of(n - 1)})" for at, n in rows), "0"]
            index, mask = [*map(self.let, index[:-1]), "column"], _ROW
        operands = [self._evaluate(one, node, index, mask) for one in value.args]
        return self.let(value.template.replace("inside", _ROW).format(*operands))


def _names(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


class Prologue(NamedTuple):
    """Its function loads constants, waits for the kernel's inputs, and returns each value in float32."""

    sources: list[fx.Node]
    nodes: list[fx.Node]
    """The values read. These and the sources are copies, since fusion goes on to erase the nodes."""
    columns: int

    @property
    def is_empty(self) -> bool:
        return self.nodes == self.sources

    def bind(
        self,
        recorder: Recorder,
        tensors: Sequence[torch.Tensor],
        variables: Sequence[str],
        indices: Sequence[Index],
        waits: bool = True,
    ) -> tuple[Any, Any]:
        """A kernel's `operands` and `prologue`. Each index is in terms of `variables` and `column`.

        Unless it `waits`, no kernel that may still be running can have written the tensors.
        """
        out, results = self.write(tensors, indices)
        varying = [at for at, one in enumerate(tensors) if storage(one) not in recorder.constants]
        late, needed = {f"operands{at}" for at in varying}, set(results)
        uses = {name: _names(text.replace("operands[", "operands")) for text, name in out.lines.items()}
        for name in reversed(uses):
            needed |= uses[name] if name in needed else set()
        stages: list[list[str]] = [[], ["wait_for_inputs(hopper)"] * waits, []]
        computed: set[str] = set()
        for text, name in out.lines.items():
            if name in needed:  # Each load is issued before anything waits for another.
                is_load = text.startswith("tl.load") and not uses[name] & computed
                stage = 0 if not uses[name] & late else 1 if is_load else 2
                late |= {name} if stage else set()
                computed |= {name} if stage else set()
                if text.startswith("tl.load") and not waits:  # The L1 cache may hold an earlier step's.
                    text = text.removesuffix(")") + ', cache_modifier=".cg")'
                stages[stage].append(f"{name} = {text}")
        lines = [line for stage in stages for line in stage]
        sizes = size_loads(" ".join(lines), f"operands[{len(tensors)}]", early=True)
        text = _TEMPLATE.format(
            parameters=", ".join(["operands", *variables]),
            lines="\n    ".join([*sizes, *lines]),
            results=", ".join(results),
        )
        return list(tensors), jit("prologue", text, activate=activate, wait_for_inputs=wait_for_inputs)

    def write(self, tensors: Sequence[torch.Tensor], indices: Sequence[Index]) -> tuple[Writer, list[str]]:
        out = _RowWriter(dict(zip(self.sources, tensors, strict=True)), self.columns)
        return out, [out.read(node, index, _ROW) for node, index in zip(self.nodes, indices, strict=True)]


def prologue_of(
    values: Sequence[fx.Node], readers: Collection[fx.Node], columns: int
) -> tuple[Prologue, list[fx.Node]]:
    """The ops before `values` that only `readers` need, and the tensors that those ops read.

    The last axis of each float value is the row. Reductions along anything else stay outside.
    """
    indices = [[*["row"] * (fake(one).ndim - 1), "column"] if is_float(one) else ["0"] for one in values]
    for widest in (columns, 0):
        nodes = _group(values, readers, widest)
        sources = _sources(values, nodes)
        copies = indexing.copies_of(nodes, sources)
        prologue = Prologue([copies[one] for one in sources], [copies[one] for one in values], columns)
        try:
            prologue.write(list(map(fake, sources)), indices)
        except (_NotByRows, VariesError):
            continue
        return prologue, sources
    sources = list(dict.fromkeys(values))
    copies = indexing.copies_of([], sources)
    return Prologue(list(copies.values()), [copies[one] for one in values], columns), sources


def _sources(values: Sequence[fx.Node], nodes: Collection[fx.Node]) -> list[fx.Node]:
    """In an order that does not depend on the rest of the graph, so that like layers share a kernel."""
    found = list(dict.fromkeys(values))
    for node in found:
        found += [used for used in node.all_input_nodes if node in nodes and used not in found]
    return [one for one in found if one not in nodes]


def _group(values: Sequence[fx.Node], readers: Collection[fx.Node], columns: int) -> list[fx.Node]:
    nodes, sources = set[fx.Node](), set(values)

    def can_join(node: fx.Node) -> bool:
        if node.op != "call_function" or len(sources.union(node.all_input_nodes)) > _MAX_SOURCES:
            return False
        if is_float(node) and not all(user in nodes or user in readers for user in node.users):
            return False
        if (expression := expression_of(node)) is None:
            return indexing.has_rule(node)
        if not isinstance(node.target, ir.OpOverload):  # Its operand or result is stored in 8 bits.
            return False
        return reduced_axis(expression) is None or fake(source(node)).shape[-1] == columns

    while len(nodes) < _MAX_OPS and (node := max(filter(can_join, sources), default=None)) is not None:
        nodes.add(node)
        sources = sources.union(node.all_input_nodes) - {node}
    for node in sorted(nodes):  # A view of a tensor in memory costs nothing, and its strides say more.
        if ir.op_name(node) in indexing.VIEWS and is_float(node) and source(node) not in nodes:
            nodes.remove(node)
    return sorted(nodes)
