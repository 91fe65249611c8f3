"""Source files as a report names them. Reports and saved models travel, so they hold no absolute path."""

from __future__ import annotations

import os
import re

from porosx.report.records import ReportData

_WORD = r"""(?:[^\s\\/"':;]|'\w)+"""
_NAME = rf"{_WORD}(?: {_WORD}){{0,3}}"
_FOLDERS = rf"(?<![\w.\\/)\]])(?:[A-Za-z]:)?[\\/](?:{_NAME}[\\/])*"
# ONNX's nodes are named like paths too, so it must end as a source file does, or where a message was cut.
_SOURCE_FILE = re.compile(
    rf"{_FOLDERS}(?:{_NAME}\.(?:py[cix]?|ipynb|cpp|cc|cuh?|h)\b|{_WORD}:\d+\)|(?:{_WORD})?…)"
)


def shortened(path: str) -> str:
    """Relative to its package or to the working folder where it is inside one, else the name alone."""
    path = re.split(r"[\\/](?:site|dist)-packages[\\/]", path)[-1]
    if not re.match(r"(?:[A-Za-z]:)?[\\/]", path):
        return path
    try:
        inside = path.removeprefix(os.getcwd() + os.sep)
    except FileNotFoundError:
        inside = path
    return inside if inside != path else re.split(r"[\\/]", path)[-1]


def shorten_in_text(text: str) -> str:
    return _SOURCE_FILE.sub(lambda found: shortened(found[0]), text)


def shorten_in_report(report: ReportData) -> None:
    """Every place that may quote a source line or an exception."""
    report.notes = list(map(shorten_in_text, report.notes))
    report.cuda_graph = shorten_in_text(report.cuda_graph)
    for check in (report.check, *(segment.check for segment in report.segments)):
        check.detail = shorten_in_text(check.detail)
    for op in (op for segment in report.segments for op in segment.details):
        op.source, op.reason = shortened(op.source), op.reason and shorten_in_text(op.reason)
