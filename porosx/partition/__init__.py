"""Cut a graph into engine segments and PyTorch segments."""

from porosx.partition.assemble import assemble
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
    "extract",
    "mark_unsupported",
]
