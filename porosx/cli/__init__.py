"""The command line: `porosx compile`, `explain`, `compare` and `doctor`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from porosx.cli.arguments import parser
from porosx.errors import PorosError, PorosWarning, summary
from porosx.report.strings import printable

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0, or 1 if it failed, or 2 if the command line is wrong."""
    try:
        arguments = parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", PorosWarning)
            warnings.showwarning = _show_warning
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if getattr(arguments, "debug", False):
            raise
        print(f"porosx: error: {printable(_message(error))}", file=sys.stderr)
        return 1


def _message(error: Exception) -> str:
    if isinstance(error, PorosError | OSError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return f"out of memory; try smaller shapes ({summary(error)})"
    return f"{type(error).__name__}: {summary(error)}. Add --debug for the traceback"


def _show_warning(message: Warning | str, *location: Any, **more: Any) -> None:
    print(f"porosx: warning: {printable(str(message))}", file=sys.stderr)
