"""Write a file so that a reader, or a crash, sees the old one whole or the new one whole."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".partial"


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends well. `durable` waits for the disk."""
    partial = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}{PARTIAL}")
    try:
        with partial.open("x+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
