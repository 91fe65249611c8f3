"""Build a second engine for each segment whose first would compile while it serves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from porosx.engines.selection import backup_engine
from porosx.lowering.bisection import can_take
from porosx.lowering.build import Builder, Built, Samples, prepare
from porosx.partition import Partitioner, Piece


def add_standbys(
    partitioner: Partitioner,
    builder: Builder,
    engines: Sequence[tuple[Piece, Built]],
    samples: Samples,
    stage: Callable[[str], None],
) -> list[str]:
    """Returns the report's notes. The first engine then runs only from CUDA graphs, so those must be on."""
    stalling = [(piece.nodes, built) for piece, built in engines if built.engine.recompiles(piece.nodes)]
    if not (stalling and builder.engine.options.use_cuda_graph and (backup := backup_engine(builder.engine))):
        return []
    stage(f"building with {backup.name} for new shapes")
    builder, notes = dataclasses.replace(builder, engine=backup), []
    pieces = prepare(partitioner, [nodes for nodes, _ in stalling], samples, backup.device)
    for (nodes, built), piece in zip(stalling, pieces, strict=True):
        able = can_take(partitioner, backup, nodes)
        other = built.standby or (builder.build(*piece) if able else f"{backup.name} cannot take it")
        if isinstance(other, Built):
            built.standby = other
            notes.append(f"{backup.name} serves each shape that {built.engine.name} has not prepared")
        else:
            notes.append(f"a segment's new shapes may wait for {built.engine.name} to compile, since {other}")
    return list(dict.fromkeys(notes))
