"""`save` and `load`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO

from porosx import storage
from porosx.errors import FileError
from porosx.frontends.module import PorosModule, from_bytes
from porosx.options import PorosOptions


def save(compiled: PorosModule, path: str | os.PathLike[str] | BinaryIO) -> None:
    """Write a compiled model to one file. A crash leaves the old file whole or the new one whole."""
    if not isinstance(compiled, PorosModule):
        raise FileError(f"porosx.save takes the result of porosx.compile, not a {type(compiled).__name__}")
    storage.write(compiled.save_to_buffer(), path)


def load(path: str | os.PathLike[str] | BinaryIO, options: PorosOptions | None = None) -> PorosModule:
    """Read a file from `porosx.save`. Options that are set replace the saved ones, where a file allows."""
    if not isinstance(path, str | os.PathLike):
        if not hasattr(path, "read"):
            raise FileError(f"path must be a path or a binary file, not {type(path).__name__}")
        return from_bytes(path.read(), options, getattr(path, "name", "the file"))
    try:
        data = Path(path).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise FileError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    return from_bytes(data, options, os.fspath(path))
