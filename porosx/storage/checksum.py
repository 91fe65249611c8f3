"""The format number and the whole-file digest, both in the zip comment, where torch ignores them."""

from __future__ import annotations

import hashlib
import io
import re
import struct
import zipfile
from collections.abc import Iterable

import torch
import xxhash

from porosx.errors import FileError

FORMAT = 1
_DIGITS = 64
_COMMENT = re.compile(rb"porosx format=(\d+) sha256=([0-9a-f]{64})\Z")
_END_RECORD, _END_RECORD_BYTES = b"PK\5\6", 22


def append(archive: bytes) -> bytes:
    """A zip archive that has no comment, with ours."""
    label = f"porosx format={FORMAT} sha256=".encode()
    pieces = [memoryview(archive)[:-2], struct.pack("<H", len(label) + _DIGITS), label]
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)  # type: ignore[arg-type]
    return b"".join([*pieces, digest.hexdigest().encode()])  # type: ignore[list-item]


def check(data: bytes, name: str) -> bool:
    """Raise `FileError` unless the file is whole. True if its digest shows it, False if only CRCs do."""
    if not data.startswith(b"PK"):
        raise FileError(f"{name} is {'not a file from porosx.save' if data else 'empty'}")
    if found := _COMMENT.search(data[-256:]):
        check_format(int(found[1]), name)
        if hashlib.sha256(memoryview(data)[:-_DIGITS]).hexdigest().encode() == found[2]:
            return True
    elif data[-_END_RECORD_BYTES:].startswith(_END_RECORD) and data.endswith(b"\0\0") and _passes_crcs(data):
        return False  # torch.jit has saved it again, which drops the comment.
    raise damaged(name)


def check_format(number: int, name: str) -> None:
    if number != FORMAT:
        raise FileError(
            f"{name} has format {number}, and this porosx reads format {FORMAT}; "
            "install a newer porosx, or compile and save the model again"
        )


def damaged(name: str) -> FileError:
    return FileError(f"{name} is truncated or has been altered since it was saved; save or copy it again")


def content_digest(metadata: str, tensors: Iterable[torch.Tensor]) -> str:
    """Kept inside the module, so that it outlives a second save."""
    digest = xxhash.xxh3_128(metadata.encode())
    for tensor in tensors:
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        dense = (
            plain.cpu().resolve_conj().resolve_neg().reshape(-1).clone(memory_format=torch.contiguous_format)
        )
        digest.update(dense.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _passes_crcs(data: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile raises whatever its decompressors and decoders do.
        return False
