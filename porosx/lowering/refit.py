"""Give a graph with new weights the partition and the engines of an earlier graph of the same structure."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash
from torch import fx

from porosx import ir
from porosx.engines import Engine, make_engine
from porosx.errors import EngineError
from porosx.ir.serialization import encode_argument
from porosx.lowering.bisection import can_take
from porosx.lowering.build import Builder, Built, GraphSegment, Samples, build_segment, prepare
from porosx.partition import Fallback, Group, Partitioner, Piece
from porosx.report.paths import shorten_in_text
from porosx.runtime.program import Part, Program

NOTE = "refit: "
"""Starts each of the report's notes on a refit."""


def structure(graph: fx.GraphModule) -> str:
    """A digest of all but the constants' values and the names of nodes and symbols."""
    positions = {node: position for position, node in enumerate(graph.graph.nodes)}

    def describe(node: fx.Node) -> Any:
        if node.op in ("placeholder", "get_attr"):
            return node.op, node.meta["val"].dtype, ir.shape_range(node), ir.is_constant(node)
        called = node.target if isinstance(node.target, ir.OpOverload) else ir.op_name(node)
        return called, encode_argument([node.args, *node.kwargs.items()], fx.Node, positions.__getitem__)

    return xxhash.xxh3_128_hexdigest(json.dumps(list(map(describe, positions)), default=str).encode())


def record(partitioner: Partitioner, groups: Sequence[Group]) -> dict[str, Any]:
    """A partition as JSON. It holds what bisection and autotuning have found."""
    positions = {node: position for position, node in enumerate(partitioner.graph.graph.nodes)}
    return {
        "structure": structure(partitioner.graph),
        "groups": [
            [
                [positions[node] for node in group.nodes],
                group.lowered,
                [
                    [positions[n], shorten_in_text(why.reason), why.advice]
                    for n, why in group.fallbacks.items()
                ],
            ]
            for group in groups
        ],
    }


@dataclass
class _Refitted(GraphSegment):
    old: Part
    refusal: str | None = None

    def build(self, engine: Engine) -> bytes:
        try:
            if not engine.refittable:
                raise EngineError("they cannot be refitted")
            if engine.version() != self.old.version or self.old.graph is None:
                raise EngineError(f"the plan is for {self.old.version}")
            return engine.refit(self.old.plan, self.old.graph, self.graph)
        except EngineError as error:
            self.refusal = str(error)
        return super().build(engine)


def refit(
    partitioner: Partitioner,
    builder: Builder,
    previous: Sequence[Program],
    samples: Samples,
    notes: list[str],
) -> tuple[list[Group], list[tuple[Piece, Built]]] | None:
    """The groups and their engines, or None if the graph has to be lowered afresh. `notes` says which."""
    digest, nodes = structure(partitioner.graph), list(partitioner.graph.graph.nodes)
    old = next((one for one in previous if one.partition.get("structure") == digest), None)
    if old is None:
        notes.append(f"{NOTE}a graph was partitioned and built afresh, since its ops have changed")
        return None
    groups = [
        Group([nodes[at] for at in members], lowered, {nodes[at]: Fallback(*why) for at, *why in fallbacks})
        for members, lowered, fallbacks in old.partition["groups"]
    ]
    first, runs = builder.engine, [group.nodes for group in groups if group.lowered]
    engines, lines = [], []
    for part, (piece, values) in zip(
        old.parts, prepare(partitioner, runs, samples, first.device), strict=True
    ):
        engine = first if part.engine == first.name else make_engine(part.engine, first.options, first.device)
        segment = _Refitted(piece.graph, values if builder.verifier else list, builder.verifier, part)
        usable = engine.unavailable() is None and can_take(partitioner, engine, piece.nodes)
        built = build_segment(segment, engine, None) if usable else f"{engine.name} cannot take a segment now"
        if isinstance(built, str):
            notes.append(f"{NOTE}a graph was partitioned and built afresh, since {built}")
            return None
        engines.append((piece, built))
        outcome = f"were rebuilt, since {segment.refusal}" if segment.refusal else "took the new weights"
        lines.append(f"{NOTE}{engine.name} engines {outcome}")
    notes += [line for line in dict.fromkeys(lines) if line not in notes]
    return groups, engines
