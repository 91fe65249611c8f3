"""What a compile worker runs. It imports Triton alone, which takes a tenth of the time that torch does."""

from __future__ import annotations
import __future__

import contextlib
import dis
import functools
import importlib
import io
import linecache
import os
import pickle
import re
import signal
import sys
from multiprocessing.connection import Connection
from types import CodeType, ModuleType
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import triton_key
from triton.runtime.jit import JITCallable, JITFunction

WARP = 32


def compile_kernel(source: tuple[Any, ...], capability: int, options: dict[str, Any]) -> dict[str, Any] | str:
    """The metadata with the `cubin` and its count of `parameters`, or why Triton has failed."""
    while True:
        try:
            compiled = triton.compile(ASTSource(*source), GPUTarget("cuda", capability, WARP), options)
            break
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            # In Python 3.11 `ast.parse` fails if another thread's interrupts it.
            if not (isinstance(cause, SystemError) and "AST constructor" in str(cause)):
                return str(getattr(cause, "error_message", None) or repr(cause)).splitlines()[0][:400]
    header = re.search(r"\.entry[^(]*\(([^)]*)\)", compiled.asm["ptx"])
    assert header is not None
    return compiled.metadata._asdict() | {
        "cubin": compiled.asm["cubin"],
        "parameters": header[1].count(".param"),
    }


class Pickler(pickle.Pickler):
    """Sends Triton functions as their source, since their own modules import torch or are generated."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            return value.__name__
        if not isinstance(value, JITCallable):
            return None
        if value.__module__.partition(".")[0] == "triton":
            return value.__module__, value.__name__
        scope = value.__globals__
        named = {name: scope[name] for name in _globals_read(value.src) if name in scope}
        return value.__module__, value.__name__, value.src, isinstance(value, JITFunction), named


@functools.lru_cache(maxsize=1024)
def _globals_read(source: str) -> list[str]:
    names = set(re.findall(r"^ +\w+: (\w+)", source, re.MULTILINE))  # Python skips a variable's annotation.
    pending = [compile(source, "", "exec", dont_inherit=True)]
    for code in pending:
        pending += [one for one in code.co_consts if isinstance(one, CodeType)]
        reads = (one for one in dis.get_instructions(code) if one.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        names.update(one.argval for one in reads)
    return sorted(names)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, given: Any) -> Any:
        if isinstance(given, str):
            return importlib.import_module(given)
        module, name, *definition = given
        if not definition:
            return getattr(importlib.import_module(module), name)
        source, is_kernel, named = definition
        file, scope = f"<{module}.{name}>", dict(named, __name__=module)
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        exec(compile(source, file, "exec", __future__.annotations.compiler_flag), scope)
        return (triton.jit if is_kernel else triton.constexpr_function)(scope[name])


def _serve(descriptors: list[int]) -> None:
    """Fork a worker for each connection. It ends with that, or at an empty message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    triton_key()  # Triton hashes its own library, once in a process.
    connections = [Connection(one) for one in descriptors]
    while connections:
        with connections.pop(0) as connection:
            if os.fork() == 0:
                connections.clear()
                with contextlib.suppress(EOFError, OSError):
                    while job := connection.recv_bytes():
                        connection.send(compile_kernel(*_Unpickler(io.BytesIO(job)).load()))
                os._exit(0)
    for _ in descriptors:
        os.wait()


if __name__ == "__main__":
    _serve(list(map(int, sys.argv[1:])))
