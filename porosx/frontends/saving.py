"""`save` and `load`."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

from porosx import storage
from porosx.errors import FileError, OptionError
from porosx.frontends.module import PorosModule
from porosx.frontends.module import from_bytes as from_bytes  # Released pickles name it here.
from porosx.frontends.peers import either, refuse_others
from porosx.frontends.refit.original import with_original
from porosx.options import PorosOptions
from porosx.process import compile_lock

File = str | os.PathLike[str] | BinaryIO
_FOR_RETRACING = ("inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace")
"""Torch-TensorRT traces again to save. A compiled module already has all that these say."""


def save(compiled: PorosModule | None = None, path: File | None = None, **keywords: Any) -> None:
    """Write a compiled model to one file. A crash leaves the old file whole or the new one whole."""
    compiled = either("save", "compiled", compiled, keywords, "module")
    file = either("save", "path", path, keywords, "filename", "file_path")
    if (form := keywords.pop("output_format", "torchscript")) not in ("torchscript", "exported_program"):
        raise OptionError(f"output_format={form!r} is not written; leave it out, and read with porosx.load")
    extra_files = keywords.pop("extra_files", None)
    others = {name: value for name, value in keywords.items() if name not in _FOR_RETRACING}
    refuse_others("save", others, "compiled, path and extra_files")
    if not isinstance(compiled, PorosModule):
        raise FileError(f"porosx.save takes the result of porosx.compile, not a {type(compiled).__name__}")
    compiled.save(file, extra_files)


def load(
    path: File | None = None, options: PorosOptions | None = None, *, model: Any = None, **keywords: Any
) -> PorosModule:
    """Read a file from `porosx.save`. Options that are set replace the saved ones, where a file allows.

    `model` is the one that was compiled, for misses and for its other methods, which a file may not hold.
    """
    file = either("load", "path", path, keywords, "filename", "file_path")
    options = either("load", "options", options, keywords, "poros_options")
    if keywords.pop("extra_files", None):
        raise OptionError("load does not read extra_files; use torch.jit.load(path, _extra_files=...)")
    refuse_others("load", keywords, "path, options and model")

    def read(opened: BinaryIO, name: str) -> PorosModule:
        with compile_lock:
            bundle = storage.read(opened, options, name)
            return PorosModule(*(bundle if model is None else with_original(bundle, model, name)))

    if not isinstance(file, str | os.PathLike):
        if not hasattr(file, "read"):
            raise FileError(f"path must be a path or a binary file, not {type(file).__name__}")
        return read(io.BytesIO(file.read()), getattr(file, "name", "the file"))
    try:
        opened = Path(file).expanduser().open("rb")
    except (OSError, ValueError) as error:
        raise FileError(f"{file} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    with opened:
        module = read(opened if opened.seekable() else io.BytesIO(opened.read()), os.fspath(file))
    if Path(file).suffix in (".ep", ".pt2") and not hasattr(module, "module"):
        vars(module)["module"] = lambda: module  # Torch-TensorRT loads an ExportedProgram from such a file.
    return module
