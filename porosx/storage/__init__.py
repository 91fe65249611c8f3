"""A compiled model as one file, which `porosx.load`, `torch.jit.load` and C++ can all run."""

from porosx.storage import operator
from porosx.storage.bundle import Bundle
from porosx.storage.copies import duplicate
from porosx.storage.plans import export_engines
from porosx.storage.reader import read
from porosx.storage.writer import has_script_original, save, to_script

__all__ = [
    "Bundle",
    "duplicate",
    "export_engines",
    "has_script_original",
    "operator",
    "read",
    "save",
    "to_script",
]
