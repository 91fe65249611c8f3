"""The errors and the warning that porosx raises on purpose."""

import contextlib
import os
import sys
import warnings

import torch


class PorosError(RuntimeError):
    """The base of every error that porosx raises on purpose."""


class OptionError(PorosError, ValueError):
    """An option has a wrong name, type or value."""


class InputError(PorosError, ValueError):
    """The example inputs do not fit the model."""


class CaptureError(PorosError):
    """The model could not be turned into a graph."""


class PassError(PorosError):
    """A pass failed, or left a broken graph."""


class EngineError(PorosError):
    """An engine is missing, or could not build, load or run a segment."""


class OutOfProfileError(EngineError):
    """An engine was given a shape outside the range that it was built for."""


class ShapeMissError(PorosError):
    """A call differs from what was compiled, and falling back is forbidden or impossible."""


class RefitError(PorosError):
    """New weights were refused, and the old ones go on serving."""


class FileError(PorosError):
    """A file is missing, damaged or of the wrong kind."""


class PorosWarning(UserWarning):
    """The answer is right, but something ran slower or otherwise than asked."""


def warn(message: str) -> None:
    """Warn at the first line on the stack that belongs to neither porosx nor torch."""
    libraries = tuple(os.path.dirname(file) + os.sep for file in (__file__, torch.__file__))
    libraries += (contextlib.__file__,)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(libraries):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PorosWarning, stacklevel=level)


def summary(error: BaseException, limit: int = 400) -> str:
    """The line of an exception that says what went wrong, short enough for a report."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    # TorchScript puts its own traceback first and the cause last.
    text = lines[-1] if "TorchScript" in lines[0] and "failed" in lines[0] else lines[0]
    return text if len(text) <= limit else text[: limit - 1] + "…"
