"""The format number and the whole-file digest, both in the zip comment, where torch ignores them."""

from __future__ import annotations

import contextlib
import hashlib
import io
import re
import zipfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import torch
import xxhash

from porosx.errors import FileError
from porosx.ir.aliasing import as_bytes

FORMAT = 2
_DIGITS = 64
_COMMENT = re.compile(rb"porosx format=(\d+) sha256=([0-9a-f]{64})\Z")
_END_RECORD, _END_RECORD_BYTES = b"PK\5\6", 22
CHUNK = 1 << 20


@contextlib.contextmanager
def writing(file: BinaryIO) -> Iterator[zipfile.ZipFile]:
    """A zip archive that goes to `file` as it is made, and ends in our comment if the block ends well."""
    hashing = _Hashing(file)
    with zipfile.ZipFile(hashing, "w") as archive:  # type: ignore[call-overload]
        archive.comment = f"porosx format={FORMAT} sha256=".encode() + bytes(_DIGITS)
        yield archive
    file.write(hashing.digest.hexdigest().encode())


class _Hashing:
    """Passes on all but the last bytes, whose place the digest takes."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._held, self.digest = file, b"", hashlib.sha256()

    def write(self, data: bytes) -> int:
        joined = self._held + data
        ready, self._held = joined[:-_DIGITS], joined[-_DIGITS:]
        self.digest.update(ready)
        self._file.write(ready)
        return len(data)

    def flush(self) -> None:
        pass


def check(file: BinaryIO, name: str) -> bool:
    """Raise `FileError` unless the file is whole. True if its digest shows it, False if only CRCs do."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - 256, 0))
    tail = file.read()
    file.seek(0)
    if file.read(2) != b"PK":
        raise FileError(f"{name} is {'not a file from porosx.save' if size else 'empty'}")
    if found := _COMMENT.search(tail):
        check_format(int(found[1]), name)
        digest, end = hashlib.sha256(), size - _DIGITS
        for start in range(file.seek(0), end, CHUNK):
            digest.update(file.read(min(CHUNK, end - start)))
        if digest.hexdigest().encode() == found[2]:
            return True
    elif tail[-_END_RECORD_BYTES:].startswith(_END_RECORD) and tail.endswith(b"\0\0") and _passes_crcs(file):
        return False  # torch.jit has saved it again, which drops the comment.
    raise damaged(name)


def check_format(number: int, name: str) -> None:
    if not 1 <= number <= FORMAT:
        raise FileError(
            f"{name} has format {number}, and this porosx reads formats up to {FORMAT}; "
            "install a newer porosx, or compile and save the model again"
        )


def damaged(name: str) -> FileError:
    return FileError(f"{name} is truncated or has been altered since it was saved; save or copy it again")


def content_digest(metadata: str, tensors: Iterable[torch.Tensor]) -> str:
    """Kept inside the module, so that it outlives a second save."""
    digest = xxhash.xxh3_128(metadata.encode())
    for tensor in tensors:
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(as_bytes(plain.cpu().resolve_conj().resolve_neg()).numpy().data)
    return digest.hexdigest()


def _passes_crcs(file: BinaryIO) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile raises whatever its decompressors and decoders do.
        return False
