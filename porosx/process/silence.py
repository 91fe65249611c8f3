"""Drop one thread's warnings and logs. `warnings.catch_warnings` would act on every thread."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any


class _ThreadPattern(threading.local):
    """The message pattern of a warnings filter. It matches nothing until a thread sets its own `match`.

    Both are built-in functions, so no other thread can run while the list of filters is being searched.
    """

    pattern = "(?!)"
    match: Any = re.compile(pattern).match

    def __reduce__(self) -> Any:  # joblib sends the filters to its workers.
        return re.compile, (self.pattern,)


@contextlib.contextmanager
def quiet(category: type[Warning] = Warning) -> Iterator[None]:
    """Drop this thread's warnings, and what it logs through torch's and transformers' handlers."""
    handlers = {
        handler
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name.partition(".")[0] in ("torch", "transformers")
        for handler in getattr(logger, "handlers", ())
    }
    pattern = _ThreadPattern()
    pattern.match = re.compile("").match
    entry, filters = ("ignore", pattern, category, None, 0), warnings.filters
    filters.insert(0, entry)  # type: ignore[attr-defined]
    try:
        with muted(handlers):
            yield
    finally:
        del pattern.match  # Another thread's `catch_warnings` may have copied the list.
        for held in (filters, warnings.filters):
            with contextlib.suppress(ValueError):
                held.remove(entry)  # type: ignore[attr-defined]


@contextlib.contextmanager
def muted(sinks: Collection[logging.Filterer]) -> Iterator[None]:
    """Drop what this thread logs through these loggers or handlers."""
    thread = threading.current_thread()

    def from_other_thread(record: logging.LogRecord) -> bool:
        return threading.current_thread() is not thread

    for sink in sinks:
        sink.addFilter(from_other_thread)
    try:
        yield
    finally:
        for sink in sinks:
            sink.removeFilter(from_other_thread)
