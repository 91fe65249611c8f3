"""What a compilation shows while it runs."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from porosx.report.strings import printable

if TYPE_CHECKING:
    from rich.progress import Progress as Display

_logger = logging.getLogger("porosx")
# A terminal has room for one live display. Compilations inside or beside the one that holds it show nothing.
_terminal = threading.Lock()


class Progress:
    """Shows the current stage on a terminal, prints each one when `debug` is on, and is otherwise silent."""

    def __init__(self, debug: bool = False) -> None:
        self._debug = debug
        self._start = time.perf_counter()
        self._display: Display | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if not self._debug and _on_terminal() and _terminal.acquire(blocking=False):
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(_terminal.release)
                self._display = cleanup.enter_context(_display())
                self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._display = None
        self._cleanup.close()

    def stage(self, text: str) -> None:
        """Say what is being done from now on."""
        text = printable(text)
        _logger.debug("%s", text)
        if self._debug:
            print(f"porosx {time.perf_counter() - self._start:6.2f} s  {text}", file=sys.stderr, flush=True)
        elif display := self._display:
            display.update(display.task_ids[0], description=text, refresh=True)


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


def _display() -> Display:
    from rich import console, progress

    terminal = console.Console(file=sys.stderr)
    display = progress.Progress(
        progress.SpinnerColumn("line"),
        progress.TimeElapsedColumn(),
        progress.TextColumn("porosx: {task.description}", markup=False),
        console=terminal,
        transient=True,
        redirect_stdout=False,
        disable=terminal.is_dumb_terminal,
    )
    display.add_task("", total=None)
    return display
