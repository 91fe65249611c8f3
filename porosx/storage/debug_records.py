"""Drop TorchScript's debug records, which hold the paths and the text of the builder's source files."""

from __future__ import annotations

import io
from typing import Any

import torch

_REWRITTEN = (".data/serialization_id",)  # The writer adds its own.


def without_debug_records(archive: bytes) -> bytes:
    """Errors then point into the archive's own code. torch's writer keeps the tensors aligned."""
    result = io.BytesIO()
    reader: Any = torch._C.PyTorchFileReader(io.BytesIO(archive))
    writer: Any = torch._C.PyTorchFileWriter(result)  # type: ignore[call-overload]
    for name in reader.get_all_records():
        if not (name.startswith("code/") and name.endswith(".debug_pkl")) and name not in _REWRITTEN:
            record = reader.get_record(name)
            writer.write_record(name, record, len(record))
    writer.write_end_of_file()
    return result.getvalue()
