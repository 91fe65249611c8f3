"""Write a ScriptModule as `torch.jit.save` would, but straight from the tensors' memory.

torch's own writer builds the whole file in memory, or, given a path, aborts the process when the disk is
full. So only the code and the pickles go through it, by the protocol with which `torch.package` shares
storages with TorchScript. The debug records, which hold the paths and the text of source files, are left out.
"""

from __future__ import annotations

import io
import pickletools
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import torch

from porosx.capture.objects import reachable
from porosx.capture.source import code_constants
from porosx.capture.state import is_dense
from porosx.storage import checksum

_CODE, _PICKLES, _STORAGES = ".data/ts_code/code/", ".data/ts_code/0/", ".data/"
_ROOT, _STORAGE = "archive/", ".storage"


class Archive:
    def __init__(self, module: torch.jit.ScriptModule) -> None:
        """Raises whatever TorchScript does if it cannot write the module, or read what it has written."""
        internal: Any = torch._C
        self._skeleton = io.BytesIO()
        self._storages: dict[str, torch.Tensor] = {}
        writer = internal.PyTorchFileWriter(self._skeleton)
        serializer = internal.ScriptModuleSerializer(writer)
        loaded = internal.DeserializationStorageContext()
        try:
            for tensor in _tensors(module):
                memory = tensor.untyped_storage()
                key = f"{serializer.storage_context().get_or_add_storage(memory)}{_STORAGE}"
                if key not in self._storages:
                    self._storages[key] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(memory)
                    writer.write_record(_STORAGES + key, b"", 0)
                    # The trial below reads onto the host. Memory that is never touched costs nothing.
                    size = memory.nbytes()
                    blank = None if tensor.is_cpu else torch.empty(size, dtype=torch.uint8, device="cpu")
                    loaded.add_storage(key, tensor if blank is None else blank)
            serializer.serialize(module._c, 0)
            serializer.write_files()
        finally:
            writer.write_end_of_file()
        reader = internal.PyTorchFileReader(io.BytesIO(self._skeleton.getvalue()))
        host = torch.device("cpu")
        internal._import_ir_module_from_package(internal.CompilationUnit(), reader, loaded, host, "0")

    def write(self, file: BinaryIO, extra_files: Mapping[str, Any]) -> None:
        with zipfile.ZipFile(self._skeleton) as skeleton, checksum.writing(file) as archive:

            def add(name: str, chunks: Iterable[Any], size: int) -> None:
                record = zipfile.ZipInfo(_ROOT + name)
                record.file_size = size  # It decides on zip64.
                with archive.open(record, "w") as stream:
                    for chunk in chunks:
                        stream.write(chunk)

            records = {name.removeprefix(_ROOT): skeleton.read(name) for name in skeleton.namelist()}
            for name, content in extra_files.items():
                data = content.encode() if isinstance(content, str) else content
                add(f"extra/{name}", [data], len(data))
            for name, data in records.items():
                if name.startswith(_PICKLES):
                    folder = name.removeprefix(_PICKLES).removesuffix(".pkl")
                    add(f"{folder}.pkl", [data], len(data))
                    for key in _storage_keys(data):
                        if (memory := self._storages.get(key)) is not None:
                            chunks = (chunk.cpu().numpy().data for chunk in memory.split(checksum.CHUNK))
                            add(f"{folder}/{key}", chunks, len(memory))
                        elif (own := records.get(_STORAGES + key)) is not None:
                            add(f"{folder}/{key}", [own], len(own))
                elif not name.endswith((_STORAGE, ".debug_pkl")):
                    record = zipfile.ZipInfo(_ROOT + name.replace(_CODE, "code/"))
                    archive.writestr(record, data, zipfile.ZIP_DEFLATED)


def _tensors(module: torch.jit.ScriptModule) -> Iterator[torch.Tensor]:
    """Those that can be found. torch writes any other, such as a packed weight, into the skeleton."""
    for _, found in reachable(module, shared=False):
        if isinstance(found, torch.jit.ScriptModule) and found._c._has_method("forward"):
            yield from filter(is_dense, code_constants(found._c._get_method("forward").graph))
        elif isinstance(found, torch.Tensor) and is_dense(found):
            yield found


def _storage_keys(pickle: bytes) -> Iterable[str]:
    values = (value for _, value, _ in pickletools.genops(pickle))
    return dict.fromkeys(one for one in values if isinstance(one, str) and one.endswith(_STORAGE))
