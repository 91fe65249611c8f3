"""Detects the format of a model file by its content, and loads it without running a pickle."""

from __future__ import annotations

import io
import json
import os
import pickle
import pickletools
import zipfile
import zlib
from typing import BinaryIO, Literal

import torch

from porosx.errors import FileError, summary
from porosx.process import quiet

FileKind = Literal["torchscript", "exported", "onnx"]
Path = str | os.PathLike[str]

_EXPECTED = "a file from torch.jit.save (.pt), torch.export.save (.pt2) or an ONNX exporter (.onnx)"
_ONNX_GRAPH_FIELD = 7
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


def file_kind(path: Path) -> FileKind:
    """What kind of model a file holds. Raises `FileError` where porosx cannot compile it."""
    if os.path.isdir(path):
        raise FileError(f"{path} is a folder; pass {_EXPECTED}")
    try:
        with open(path, "rb") as file:
            return _kind(path, file)
    except FileNotFoundError:
        raise FileError(f"{path} does not exist; pass {_EXPECTED}") from None
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None


def load_torchscript(path: Path, device: torch.device | None) -> torch.jit.ScriptModule:
    _check_integrity(path)
    try:
        with quiet(), open(path, "rb") as file:
            return torch.jit.load(file, map_location=device)
    except Exception as error:
        raise FileError(f"torch.jit.load cannot read {path}: {summary(error)}") from error


def load_exported(path: Path) -> torch.export.ExportedProgram:
    from torch.export.pt2_archive._package import load_pt2

    _check_integrity(path)
    try:
        with quiet():
            _refuse_code(path)
            with open(path, "rb") as file:
                return load_pt2(file).exported_programs["model"]
    except FileError:
        raise
    except Exception as error:
        raise FileError(
            f"torch {torch.__version__} cannot read {path}: {summary(error)}; export it again with this torch"
        ) from error


def _kind(path: Path, file: BinaryIO) -> FileKind:
    head = file.read(64)
    file.seek(0)
    if not head:
        raise FileError(f"{path} is empty; pass {_EXPECTED}")
    if head.startswith(b"PK"):
        return _archive_kind(path, file)
    if head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise _pickle_error(path, file)
    if head[8:10] == b'{"':
        raise _weights_error(path, "a safetensors state dict")
    if head.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the model; fetch the file with `git lfs pull`")
    if head[:1] == b"\x08":  # An ONNX model starts with its IR version.
        if _ONNX_GRAPH_FIELD in _protobuf_fields(file):
            return "onnx"
        raise FileError(f"{path} starts like an ONNX model but is truncated or damaged; export it again")
    raise FileError(f"{path} is not a model file; pass {_EXPECTED}")


def _archive_kind(path: Path, file: BinaryIO) -> FileKind:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2]: name for name in archive.namelist()}
            pickled = members.get("data.pkl") if "constants.pkl" not in members else None
            data = archive.read(pickled) if pickled else None
    except _ZIP_ERRORS:
        raise FileError(f"{path} is truncated or damaged; save or copy it again") from None
    if data is not None:
        raise _pickle_error(path, io.BytesIO(data))
    if "constants.pkl" in members:
        return "torchscript"
    if "models/model.json" in members:
        return "exported"
    raise FileError(f"{path} is a zip archive that holds no model; pass {_EXPECTED}")


def _pickle_error(path: Path, file: BinaryIO) -> FileError:
    """Says what a pickle holds, from its opcodes alone."""
    words: set[str] = set()
    try:
        for _ in range(4):  # The oldest torch.save format puts three small pickles first.
            words.update(word for _, word, _ in pickletools.genops(file) if isinstance(word, str))
    except ValueError:
        pass  # There are no more.
    if {"_modules", "_parameters"} <= words:
        return FileError(
            f"{path} is a pickled module, from torch.save(model), and porosx never unpickles a file. "
            "Load it yourself and pass the nn.Module, or save it with torch.jit.save or torch.export.save"
        )
    if any("_rebuild_tensor" in word for word in words):
        return _weights_error(path, "a state dict")
    return FileError(f"{path} is a pickle, and porosx never unpickles a file; pass {_EXPECTED}")


def _weights_error(path: Path, kind: str) -> FileError:
    return FileError(
        f"{path} is {kind}: weights with no model. Build the model, call load_state_dict and pass "
        "the nn.Module, or save that with torch.jit.save or torch.export.save"
    )


def _protobuf_fields(file: BinaryIO) -> set[int]:
    """The numbers of a message's fields; none unless they fill the file exactly."""

    def varint() -> int:
        number = 0
        for shift in range(0, 70, 7):
            (byte,) = file.read(1)
            number |= (byte & 0x7F) << shift
            if byte < 0x80:
                return number
        raise ValueError("not a varint")

    size, fields = os.fstat(file.fileno()).st_size, set()
    try:
        while file.tell() < size:
            field, wire_type = divmod(varint(), 8)
            fields.add(field)
            number = varint()
            if wire_type not in (0, 2) or (wire_type == 2 and file.tell() + number > size):
                return set()
            file.seek(number if wire_type == 2 else 0, os.SEEK_CUR)
    except ValueError:
        return set()
    return fields


def _check_integrity(path: Path) -> None:
    """torch checks no CRC, and would load damaged weights without a word."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no CRCs, and then leaves them zero.
            whole = not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (*_ZIP_ERRORS, OSError):
        whole = False
    if not whole:
        raise FileError(f"{path} is damaged: its contents fail their checksum; save or copy it again")


def _refuse_code(path: Path) -> None:
    """torch unpickles parts of a .pt2 without restraint, so each must first prove to be plain tensors."""
    with zipfile.ZipFile(path) as archive:
        pickled = {name for name in archive.namelist() if name.endswith(".pt")}
        for name in archive.namelist():
            if "/data/aotinductor/" in name.lower():
                raise FileError(f"{path} holds compiled AOTInductor code; pass a file from torch.export.save")
            if name.endswith(("_weights_config.json", "_constants_config.json")):
                folder = name.rpartition("/")[0]
                payloads = json.loads(archive.read(name))["config"].values()
                pickled.update(
                    f"{folder}/{payload['path_name']}"
                    for payload in payloads
                    if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_"))
                )
        for name in sorted(pickled):
            if data := archive.read(name):
                try:
                    torch.load(io.BytesIO(data), map_location="meta", weights_only=True)
                except (pickle.UnpicklingError, RuntimeError):
                    raise FileError(
                        f"{path} holds pickled Python objects in {name}, and porosx never unpickles a file. "
                        "If you trust it, pass the result of torch.export.load"
                    ) from None
