"""The engine cache: one file for each built segment, named by everything that went into it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import fx

from porosx import ir
from porosx.engines import Engine
from porosx.errors import OptionError, warn
from porosx.ir import aliasing, digests
from porosx.report.records import Check
from porosx.utils import atomic

DEFAULT_LIMIT = 8 << 30
_SUFFIX = ".engine"
_OURS = re.compile(rf"\.?[0-9a-f]{{32}}{_SUFFIX}(\.\w+{atomic.PARTIAL})?")
_ABANDONED_AFTER = 3600  # seconds
# The other options act on the graph, which is part of the key, or not on a build at all.
_BUILD_OPTIONS = ("use_fp16", "use_bf16", "use_nvidia_tf32", "max_workspace_size", "long_to_int", "tolerance")


Bytes = bytes | memoryview


@dataclass
class Entry:
    plan: bytes
    kernels: bytes | None
    check: Check
    """With a plan, only how carefully it was built: a verdict has an entry of its own."""


def key_for(engine: Engine, contents: Iterable[str | torch.Tensor]) -> str:
    """A key for some contents, and for all the software and hardware that would build them."""
    options = [getattr(engine.options, name) for name in _BUILD_OPTIONS]
    versions = (_source_digest(), torch.__version__, engine.name, engine.version(), engine.fingerprint())
    digest = xxhash.xxh3_128(repr((versions, options, engine.care)).encode())
    on_gpu = []
    for item in contents:
        if isinstance(item, str):
            digest.update(item.encode())
            continue
        digest.update(repr((item.dtype, item.shape, item.device.type)).encode())
        dense = item.detach().to_dense().resolve_conj().resolve_neg()
        run = aliasing.as_bytes(dense.dequantize() if dense.is_quantized else dense)
        if run.is_cpu:
            digest.update(run.numpy().data)
        else:
            on_gpu.append(run)
    digest.update(b"".join(digests.on_device(on_gpu)))
    return digest.hexdigest()


def key_of(graph: fx.GraphModule, engine: Engine, *more: str) -> str:
    """Passes need no place of their own in the key: the graph is what they made."""
    numbers = {node: f"%{number}" for number, node in enumerate(graph.graph.nodes)}
    contents: list[str | torch.Tensor] = [repr(more)]
    for node in graph.graph.nodes:
        called = node.target if isinstance(node.target, ir.OpOverload) else ir.op_name(node)
        arguments = fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)
        types = [(tensor.dtype, tensor.shape, tensor.device.type) for tensor in ir.tensors(node)]
        detail = (
            (str(called), arguments) if node.op in ("call_function", "output") else node.meta.get("range")
        )
        contents += [repr((node.op, detail, types)), *([ir.attribute(node)] if node.op == "get_attr" else [])]
    return key_for(engine, contents)


@functools.cache
def _source_digest() -> str:
    digest = xxhash.xxh3_128()
    for folder, _, names in sorted(os.walk(Path(__file__).parents[1], followlinks=True)):
        for name in sorted(name for name in names if name.endswith(".py")):
            digest.update(Path(folder, name).read_bytes())
    return digest.hexdigest()


class EngineCache:
    """Safe for processes side by side: files are replaced whole, and each carries its own digest."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser()
        self._writable = True
        self._keys: dict[str, str] = {}
        limit = os.environ.get("POROSX_CACHE_BYTES", str(DEFAULT_LIMIT))
        if not limit.isdecimal():
            raise OptionError(f"POROSX_CACHE_BYTES must be a number of bytes, not {limit!r}")
        self._limit = int(limit)

    def get(self, key: str) -> Entry | None:
        """None for an entry that is missing or damaged."""
        path = self._folder / (key + _SUFFIX)
        try:
            with path.open("rb") as file:
                digest, header = file.read(16), file.readline()
                fields = json.loads(header)
                plan, kernels = file.read(min(fields["plan"], path.stat().st_size)), file.read()
        except (OSError, ValueError, KeyError, TypeError):
            return None
        if digest != _digest(key, header, plan, kernels):
            return None
        with contextlib.suppress(OSError):
            path.touch()
        self._keys[plan_digest(plan)] = key
        return Entry(plan, kernels or None, Check(**fields["check"]))

    def put(self, key: str, entry: Entry) -> None:
        if self.put_pieces(key, [entry.plan], entry.kernels, entry.check):
            self._keys[plan_digest(entry.plan)] = key

    def verdict(self, subject: str, evidence: str) -> Check | None:
        """The last verdict on `subject`, if it rests on this `evidence`: the very plans, and the inputs."""
        entry = self.get(_verdict_key(subject))
        return entry.check if entry and entry.plan == evidence.encode() else None

    def put_verdict(self, subject: str, evidence: str, check: Check) -> None:
        self.put_pieces(_verdict_key(subject), [evidence.encode()], None, check)

    def key_holding(self, digest: str) -> str | None:
        """The entry in which this object has read or written a plan, by its `plan_digest`."""
        return self._keys.get(digest)

    def put_pieces(self, key: str, plan: Sequence[Bytes], kernels: bytes | None, check: Check) -> bool:
        """`put` for a plan in pieces, which joining would copy. Returns whether it was written."""
        header = json.dumps({"plan": sum(map(len, plan)), "check": asdict(check)}).encode() + b"\n"
        parts = (header, *plan, kernels or b"")
        if not self._writable or sum(map(len, parts)) > self._limit:
            return False
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(self._folder / (key + _SUFFIX), durable=False) as file:
                file.writelines([_digest(key, *parts), *parts])
            self._trim()
        except OSError as error:
            self._writable = False
            warn(f"the engine cache in {self._folder} cannot be written ({error.strerror}); set cache_dir")
        return self._writable

    def _trim(self) -> None:
        """Drop what was used longest ago, and what a killed process left half written."""
        found: list[tuple[Any, Path]] = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                found += [(path.stat(), path)] if _OURS.fullmatch(path.name) else []
        total = 0
        for status, path in sorted(found, key=lambda item: -item[0].st_mtime_ns):
            partial = path.name.endswith(atomic.PARTIAL)
            total += 0 if partial else status.st_size
            if time.time() - status.st_mtime > _ABANDONED_AFTER if partial else total > self._limit:
                path.unlink(missing_ok=True)


def _verdict_key(subject: str) -> str:
    return xxhash.xxh3_128_hexdigest(f"verdict {subject}".encode())


def plan_digest(plan: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(plan)


def _digest(key: str, *parts: Bytes) -> bytes:
    digest = xxhash.xxh3_128(key.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()
