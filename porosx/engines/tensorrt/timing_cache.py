"""TensorRT's timings of its tactics, kept between builds. TensorRT-RTX times none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from porosx.utils.atomic import replacing


@contextlib.contextmanager
def timing_cache(config: Any, cache_dir: Any, version: str) -> Iterator[None]:
    """A build in the block uses, and adds to, the timings in `cache_dir` for this library and GPU."""
    if cache_dir is None or not hasattr(config, "create_timing_cache"):
        yield
        return
    path = Path(cache_dir).expanduser() / "timings" / xxhash.xxh64_hexdigest(version.encode())
    known = _read(path)
    cache = config.create_timing_cache(known)
    if cache is None or not config.set_timing_cache(cache, False):
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    if (timings := bytes(cache.serialize())) != known:
        with contextlib.suppress(OSError):  # The engine cache warns of a folder that cannot be written.
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, durable=False) as file:
                file.write(xxhash.xxh64_digest(timings) + timings)


def _read(path: Path) -> bytes:
    """Nothing, if the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return b""
    return data[8:] if data[:8] == xxhash.xxh64_digest(data[8:]) else b""
