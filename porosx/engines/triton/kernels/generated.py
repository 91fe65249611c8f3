"""Triton functions made from source."""

from __future__ import annotations

import functools
import linecache
import re
from typing import Any

import triton
import triton.language as tl
import xxhash


@functools.lru_cache(maxsize=4096)
def jit(stem: str, source: str, **scope: Any) -> Any:
    """The function that `source` defines as `{name}`. It sees `tl` and `scope`."""
    name = f"{stem}_{xxhash.xxh3_64_hexdigest(source.encode())}"
    source, file = source.replace("{name}", name).lstrip(), f"<porosx {name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it.
    scope |= {"__name__": __name__, "tl": tl}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return triton.jit(scope[name])


def size_loads(source: str, table: str, *, early: bool = False) -> list[str]:
    """The lines that define the terms of the size table which `source` uses."""
    places = dict.fromkeys(re.findall(r"\bsize(\d+)", source))
    # Past the L1 cache, which before a kernel has waited for its inputs may hold an older table.
    modifier = ', cache_modifier=".cg"' * early
    return [f"size{place} = tl.load({table} + {place}{modifier})" for place in places]
