"""Cut a graph into engine segments and PyTorch segments."""

from porosx.partition.assemble import assemble, engine_call
from porosx.partition.extract import Piece, SizeOf, extract
from porosx.partition.segments import Group, Partitioner
from porosx.partition.support import Fallback, mark_unsupported

__all__ = [
    "Fallback",
    "Group",
    "Partitioner",
    "Piece",
    "SizeOf",
    "assemble",
    "engine_call",
    "extract",
    "mark_unsupported",
]
