"""Loads TensorRT or TensorRT-RTX, and collects what it logs. No other module imports it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import logging
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from porosx.errors import EngineError, summary
from porosx.process import reentrant_lock

FLAVOURS = ("tensorrt", "tensorrt_rtx")
INSTALL = 'install it with `pip install "porosx[tensorrt]"`, or `pip install "porosx[rtx]"` for TensorRT-RTX'

_log = logging.getLogger("porosx.tensorrt")
_lock = reentrant_lock()
_listeners: dict[object, tuple[int, bool, list[str]]] = {}


def load() -> ModuleType:
    """`tensorrt` or `tensorrt_rtx`, whichever works here. Raises `EngineError` if neither does."""
    return _loaded()[0]


def logger() -> Any:
    """The process's TensorRT logger. It prints nothing."""
    return _loaded()[1]


def is_rtx() -> bool:
    """Whether the library in use is TensorRT-RTX. False where there is none."""
    try:
        return load().__name__ == "tensorrt_rtx"
    except EngineError:
        return False


@functools.cache
def cuda_major(flavour: str) -> int | None:
    """The oldest CUDA that an installed wheel of the library is for. None if it is not from a wheel."""
    for major in (12, 13):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            importlib.metadata.version(f"{flavour}_cu{major}_libs")
            return major
    return None


@contextlib.contextmanager
def collect_errors(*, strays: bool = True) -> Iterator[list[str]]:
    """A list that receives the errors that TensorRT logs during the block.

    `strays` adds those from TensorRT's own threads, which may belong to another thread's build.
    """
    key, messages = object(), list[str]()
    _listeners[key] = (threading.get_ident(), strays, messages)
    try:
        yield messages
    finally:
        del _listeners[key]


def _report(message: str) -> None:
    # TensorRT also logs from threads of its own. Whose work that was is unknown, so all who ask hear it.
    listeners = list(_listeners.copy().values())
    own = [messages for thread, _, messages in listeners if thread == threading.get_ident()]
    for messages in own or [messages for _, strays, messages in listeners if strays]:
        messages.append(message)


def _loaded() -> tuple[ModuleType, Any]:
    with _lock:
        found = _search()
    if isinstance(found, str):
        raise EngineError(found)
    return found


@functools.cache
def _search() -> tuple[ModuleType, Any] | str:
    installed = [name for name in FLAVOURS if _is_installed(name)]
    problems = []
    for name in installed:
        try:
            module = importlib.import_module(name)
            _check(module, name)
            found = module, _make_logger(module)
            if name != installed[-1]:
                _try_builder(*found)
            if hasattr(module, "init_libnvinfer_plugins"):  # The parser needs them for ops such as RoiAlign.
                module.init_libnvinfer_plugins(found[1], "")
            return found
        except Exception as error:
            problems.append(f"{name} does not work here ({summary(error)})")
    return f"{'; '.join(problems) or 'TensorRT is not installed'}; {INSTALL}"


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False


def _check(module: ModuleType, name: str) -> None:
    if not hasattr(getattr(module, "INetworkDefinition", None), "add_cumulative"):
        raise EngineError(f"{name} {getattr(module, '__version__', '')} is older than TensorRT 10.8")


def _try_builder(module: ModuleType, log: Any) -> None:
    """`tensorrt` imports on machines where it cannot build, such as those with no GPU or an old driver."""
    if not torch.cuda.is_available():
        raise EngineError("it needs a GPU")
    module.Builder(log)


def _make_logger(module: ModuleType) -> Any:
    class Logger(module.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= errors:
                _report(message)
            if int(severity) <= warnings:
                _log.debug("%s", message)

    errors, warnings = int(module.ILogger.ERROR), int(module.ILogger.WARNING)
    return Logger()
