"""A compiled model as one file, which `porosx.load`, `torch.jit.load` and C++ can all run."""

from porosx.storage import operator
from porosx.storage.copies import duplicate
from porosx.storage.plans import export_engines
from porosx.storage.reading import from_bytes, load
from porosx.storage.writing import save, to_bytes, to_script, write

__all__ = [
    "duplicate",
    "export_engines",
    "from_bytes",
    "load",
    "operator",
    "save",
    "to_bytes",
    "to_script",
    "write",
]
