"""Write a file so that a reader, or a crash, sees the old one whole or the new one whole."""

from __future__ import annotations

import contextlib
import glob
import os
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PARTIAL = ".partial"
_DIGITS = 12
_LOCKED_WITHIN = 60  # Seconds from a partial file's creation until its writer surely holds the lock.


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, with its permissions, if the block ends well.

    `durable` waits for the disk.
    """
    prefix = "." + os.fsencode(path.name)[:100].decode(errors="ignore")
    for other in path.parent.glob(f"{glob.escape(prefix)}.{'[0-9a-f]' * _DIGITS}{PARTIAL}"):
        _remove_if_abandoned(other)
    partial = path.with_name(f"{prefix}.{uuid.uuid4().hex[:_DIGITS]}{PARTIAL}")
    try:
        with _nameless(path.parent) or partial.open("x+b") as file:
            _copy_permissions(path, file)
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                _lock(file)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if isinstance(file.name, int):  # Only with a `dir_fd` does Python follow the link in /proc.
                os.link(f"/proc/self/fd/{file.name}", partial, src_dir_fd=file.name)
            if sys.platform == "win32":
                file.close()
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _nameless(folder: Path) -> BinaryIO | None:
    """A file that vanishes with its process unless it is given a name, where the system has those."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    return None


def _copy_permissions(old: Path, new: BinaryIO) -> None:
    if sys.platform == "win32" or not old.exists():
        return
    status = old.stat()
    for owner in ((status.st_uid, -1), (-1, status.st_gid)):
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.fchown(new.fileno(), *owner)
    with contextlib.suppress(OSError):  # FAT has no modes.
        os.fchmod(new.fileno(), stat.S_IMODE(status.st_mode))


def _lock(file: BinaryIO) -> None:
    """Held until the file closes or its process dies. Windows needs none: it deletes no open file."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_if_abandoned(partial: Path) -> None:
    with contextlib.suppress(OSError):
        status = partial.stat()
        if status.st_size or time.time() - status.st_mtime > _LOCKED_WITHIN:
            with partial.open("r+b") as file:
                _lock(file)
            partial.unlink()
