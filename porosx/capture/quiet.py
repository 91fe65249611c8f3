"""Silence for torch's own warnings and logs while porosx tries things that may fail."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop warnings, and what this thread logs through torch's and transformers' handlers."""
    thread = threading.get_ident()

    def from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = {
        handler
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name.partition(".")[0] in ("torch", "transformers")
        for handler in getattr(logger, "handlers", ())
    }
    for handler in handlers:
        handler.addFilter(from_other_thread)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_other_thread)
