"""Serialise ONNX models. Protobuf stops at 2 GiB, so a larger one is a zip of its graph and weights."""

from __future__ import annotations

import contextlib
import io
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from porosx.errors import EngineError

INLINE_WEIGHT_BYTES = 2**31 - 2**26
_GRAPH, _WEIGHTS = "model.onnx", "model.onnx.data"


def serialise(model: Any) -> bytes:
    """The plan of an `onnx_ir.Model`."""
    import onnx_ir

    if sum(value.const_value.nbytes for value in model.graph.initializers.values()) <= INLINE_WEIGHT_BYTES:
        return onnx_ir.to_proto(model).SerializeToString()
    packed = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(packed, "w") as archive:
        onnx_ir.save(model, Path(folder, _GRAPH), external_data=_WEIGHTS)
        for file in Path(folder).iterdir():
            archive.write(file, file.name)
    return packed.getvalue()


def is_archive(plan: bytes) -> bool:
    return plan.startswith(b"PK")


def unpack(plan: bytes, folder: str | Path) -> Path:
    """Write an archive's files to a folder, and return the graph's."""
    try:
        with zipfile.ZipFile(io.BytesIO(plan)) as archive:
            archive.extractall(folder)
    except (zipfile.BadZipFile, OSError) as error:
        raise EngineError(f"the ONNX model cannot be unpacked into {folder}: {error}") from error
    return Path(folder, _GRAPH)


@contextlib.contextmanager
def opened(plan: bytes) -> Iterator[bytes | str]:
    """What a runtime can read: the model's bytes, or a path that lasts for the block."""
    if not is_archive(plan):
        yield plan
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield str(unpack(plan, folder))
