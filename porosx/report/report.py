"""`Report`: what was lowered, what was not, and why."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from porosx.errors import FileError
from porosx.report import codec, dot, page
from porosx.report.records import ReportData
from porosx.utils import outputs


class Report(ReportData):
    """How a model was partitioned. Print it, or `save` it."""

    def to_dict(self) -> dict[str, Any]:
        """Every field as strict JSON can hold it, and the derived ones for readers in other languages."""
        data = codec.encode(self) | codec.encode({"coverage": self.coverage, "error": self.error})
        for entry, segment in zip(data["segments"], self.segments, strict=True):
            entry |= codec.encode(
                {name: getattr(segment, name) for name in ("ops", "reason", "flops", "error")}
            )
        return data

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Report:
        """The inverse of `to_dict`."""
        try:
            return codec.decode(Report, data)
        except (TypeError, ValueError) as error:
            raise FileError(f"this is not a report as Report.to_dict() writes it: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole report as `.txt`, `.json`, `.dot` or `.html`, by the suffix."""
        content = _FORMATS[format_of(path)](self) + "\n"
        try:
            outputs.write(path, content.encode(), parents=True)
        except FileError as error:
            raise FileError(f"cannot write the report: {error}") from None

    def _text(self, complete: bool) -> str:
        from porosx.report import text  # Keeps rich out of `import porosx`.

        return text.render(self, complete)

    def __repr__(self) -> str:
        return self._text(complete=False)

    def __rich__(self) -> Any:
        from porosx.report import text

        return text.renderable(self)


_FORMATS: dict[str, Callable[[Report], str]] = {
    ".txt": lambda report: report._text(complete=True),
    ".json": lambda report: json.dumps(report.to_dict(), indent=1, allow_nan=False),
    ".dot": dot.render,
    ".html": page.render,
}


def format_of(path: str | os.PathLike[str]) -> str:
    """The suffix that chooses a report's format. Raises `FileError` if the path has none of them."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f'a report is saved to a path, such as "report.html", not to {type(path).__name__}')
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise FileError(
            f"cannot save a report as {str(path)!r}: end the name in one of {', '.join(_FORMATS)}"
        )
    return suffix
