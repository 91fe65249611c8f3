"""The files that a user asks for: check a path before the work, and write it whole afterwards."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from porosx.errors import FileError
from porosx.utils import atomic

AnyPath = str | os.PathLike[str]


def names_folder(path: AnyPath) -> bool:
    """Whether a path is a folder, or is spelled as one. `Path` would drop the slash of `new/`."""
    return os.path.basename(path) in ("", ".", "..") or os.path.isdir(os.path.expanduser(path))


def write(path: AnyPath, data: bytes, *, parents: bool = False) -> None:
    with writing(path, parents=parents) as file:
        file.write(data)


@contextlib.contextmanager
def writing(path: AnyPath, *, parents: bool = False) -> Iterator[BinaryIO]:
    """Replace a file atomically, through any link to it. `parents` makes the folders that it lacks."""
    with explained(path):
        file = _file(path)
        if _is_stream(file):
            with file.open("wb") as stream:
                yield stream
            return
        file = Path(os.path.realpath(file))
        if parents:
            _nearest_folder(file.parent)
            file.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(file) as new:
            yield new


def check_file(path: AnyPath, keep: Iterable[AnyPath] = ()) -> None:
    """Raise what `write(path, ..., parents=True)` would, or if that would replace one of `keep`.

    Nothing is left behind.
    """
    with explained(path):
        file = _file(path)
        for other in keep:
            if _is_same(file, os.path.expanduser(other)):
                raise FileError(f"writing {path} would overwrite {other}; choose another name")
        if not _is_stream(file):
            _try_folder(_nearest_folder(Path(os.path.realpath(file)), may_be_file=True))


def check_folder(path: AnyPath) -> None:
    """Raise `FileError` unless files can be made in a folder, once that is made. Nothing is left behind."""
    with explained(path):
        _try_folder(_nearest_folder(Path(os.path.realpath(os.path.expanduser(path)))))


def _file(path: AnyPath) -> Path:
    if not os.fspath(path):
        raise FileError("the path to write to is empty; give the name of a file")
    if names_folder(path):
        raise IsADirectoryError(errno.EISDIR, "it is a folder, or ends in a slash; give the name of a file")
    return Path(os.path.expanduser(path))


def _is_stream(file: Path) -> bool:
    """A pipe or a device is written to, and must never be replaced."""
    return file.exists() and not file.is_file()


def _is_same(one: AnyPath, other: AnyPath) -> bool:
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _nearest_folder(path: Path, may_be_file: bool = False) -> Path:
    """The part of an absolute path that exists. The rest must be names that the file system takes."""
    found = next(part for part in (path, *path.parents) if os.path.lexists(part))
    if found == path and may_be_file:
        return path.parent
    if not found.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, f"{found} is not a folder")
    for name in path.relative_to(found).parts:
        with contextlib.suppress(FileNotFoundError):
            (found / name).stat()
    return found


def _try_folder(folder: Path) -> None:
    tempfile.TemporaryFile(dir=folder).close()


@contextlib.contextmanager
def explained(path: AnyPath) -> Iterator[None]:
    """Turn what the system raises while `path` is written into a `FileError`."""
    try:
        yield
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"{path} cannot be written: {cause}") from None
