"""Give a graph with new weights the partition and the engines of an earlier graph of the same structure."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import fx

from porosx import ir
from porosx.cuda.hosting import hosting
from porosx.engines import Engine, Session, make_engine
from porosx.engines.base import Loaded
from porosx.errors import EngineError
from porosx.ir.serialization import encode_argument
from porosx.lowering.bisection import can_take
from porosx.lowering.build import Builder, Built, GraphSegment, Samples, build_segment, prepare
from porosx.partition import Fallback, Group, Partitioner, Piece
from porosx.report.paths import shorten_in_text
from porosx.report.records import Check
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


def record(partitioner: Partitioner, groups: Sequence[Group], engines: Sequence[Built]) -> dict[str, Any]:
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
        "care": [built.care for built in engines],
    }


@dataclass
class Refitted(GraphSegment):
    old: Part
    before: fx.GraphModule | None
    """The graph that the old plan was built from."""
    brief: bool
    """Whether a plan that takes the new weights goes unchecked."""
    may_rebuild: bool = True
    refusal: str | None = None

    def build(self, engine: Engine) -> bytes | Loaded:
        if not engine.refittable:
            self.refusal = "they cannot be refitted"
        elif engine.version() != self.old.version or self.before is None:
            self.refusal = f"the plan is for {self.old.version}"
        else:
            try:
                return engine.refit(self.old.packed, self.before, self.graph)
            except EngineError as error:
                if not self.may_rebuild:
                    raise
                self.refusal = str(error)
            return engine.rebuild(self.old.packed, self.graph)
        return engine.build(self.graph)

    def kernel_cache(self) -> bytes | None:
        return self.old.executable.kernel_cache() if self.old.executable else None

    def check(self, engine: Engine, session: Session, cached: bool) -> Check:
        return Check() if self.brief and not self.refusal else super().check(engine, session, cached)


def refit(
    partitioner: Partitioner,
    builder: Builder,
    previous: Sequence[Program],
    samples: Samples,
    notes: list[str],
    *,
    brief: bool = False,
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
    engines, lines = [], list[str]()

    def refitted(segment: Refitted, piece: Piece, care: str) -> Built | str:
        engine = engine_of(segment.old, first)
        if engine.unavailable() or not can_take(partitioner, engine, piece.nodes):
            return f"{engine.name} cannot take a segment now"
        return build_refitted(segment, engine, care, lines)

    pieces, cares = prepare(partitioner, runs, samples, first.device), old.partition.get("care")
    with hosting_constants([piece.graph for piece, _ in pieces if first.standalone_plans], first.device):
        for part, (piece, values), care in zip(old.parts, pieces, cares or [""] * len(runs), strict=True):
            # A call of the whole model runs only one of an engine and its standby.
            given = (piece.graph, values if builder.verifier else list, builder.verifier)
            built = refitted(Refitted(*given, part, part.graph, brief and not part.standby), piece, care)
            if isinstance(built, str):
                notes.append(f"{NOTE}a graph was partitioned and built afresh, since {built}")
                return None
            if part.standby:
                standby = refitted(Refitted(*given, part.standby, part.graph, False), piece, "")
                built.standby = standby if isinstance(standby, Built) else None
            built.constants = ir.constants(piece.graph)
            engines.append((piece, built))
    notes += [line for line in dict.fromkeys(lines) if line not in notes]
    return groups, engines


def engine_of(part: Part, first: Engine) -> Engine:
    return first if part.engine == first.name else make_engine(part.engine, first.options, first.device)


def build_refitted(segment: Refitted, engine: Engine, care: str, notes: list[str]) -> Built | str:
    engine = next((one for one in engine.more_exact(segment.graph) if one.care == care), engine)
    built = build_segment(segment, engine, None)
    why = built if isinstance(built, str) else segment.refusal
    done = f"were rebuilt, since {why}" if why else engine.describe_refit()
    notes.append(f"{NOTE}{engine.name} engines {done}")
    return built


@contextlib.contextmanager
def hosting_constants(graphs: Sequence[fx.GraphModule], device: torch.device) -> Iterator[None]:
    """After the block the graphs have their constants on the host, where a part keeps them."""
    with hosting((one for graph in graphs for one in ir.constants(graph)), device) as copies:
        yield
    hosted = {id(constant): copy for constant, copy in copies}
    for graph in graphs:
        graph._buffers.update({name: hosted.get(id(one), one).cpu() for name, one in graph._buffers.items()})  # type: ignore[union-attr]
