"""The paths by which released pickles, programs and entry points name what has since moved."""

import importlib
import sys

_MOVED = {
    "backend": "frontends.backend",
    "compiler": "frontends.api",
    "inputs": "calls.inputs",
    "inputs.spec": "calls.inputs.spec",
    "pipeline": "passes",
    "runtime.module": "frontends.module",
    "storage.reading": "frontends.saving",
    "storage.writing": "frontends.saving",
    "wrapper": "frontends.model",
}


def install() -> None:
    for old, new in _MOVED.items():
        module = sys.modules[f"porosx.{old}"] = importlib.import_module(f"porosx.{new}")
        parent, _, name = f"porosx.{old}".rpartition(".")
        setattr(sys.modules[parent], name, module)
