"""`Comparison`: the measurements, and the forms that they are shown in."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from porosx.errors import FileError
from porosx.report.strings import printable
from porosx.utils import outputs


@dataclass
class Sample:
    """The first values of one output."""

    name: str
    dtype: str
    shape: list[int]
    values: list[float]


@dataclass
class Row:
    """One variant. One that failed has a `reason` and no figures."""

    variant: str
    file: str | None = None
    file_bytes: int | None = None
    median_ms: float | None = None
    p99_ms: float | None = None
    throughput: float | None = None
    """Samples a second."""
    speedup: float | None = None
    mean_error: float | None = None
    """Absolute, against the original, over every element of every output."""
    max_error: float | None = None
    runs: int = 0
    reason: str | None = None
    note: str = ""
    outputs: list[Sample] = field(default_factory=list)
    data_error: float | None = None
    """The relative L2 error on the user's data, over every output."""
    metric: float | None = None

    def add_note(self, text: str) -> None:
        self.note = "; ".join(filter(None, [self.note, text]))


class Column(NamedTuple):
    title: str
    read: Callable[[Row], Any]
    text: str = ""
    """The format of its numbers, for `format`."""
    excel: str = "General"


COLUMNS = (
    Column("Variant", lambda row: row.variant),
    Column("File size (MB)", lambda row: row.file_bytes and row.file_bytes / 1e6, ".3f", "0.000"),
    Column("Median latency (ms)", lambda row: row.median_ms, ".3f", "0.000"),
    Column("p99 latency (ms)", lambda row: row.p99_ms, ".3f", "0.000"),
    Column("Throughput (samples/s)", lambda row: row.throughput, ".1f", "0.0"),
    Column("Speed-up", lambda row: row.speedup, ".2f", "0.00"),
    Column("Mean error", lambda row: row.mean_error, ".1e", "0.0E+00"),
    Column("Max error", lambda row: row.max_error, ".1e", "0.0E+00"),
    Column("Note", lambda row: printable(f"failed: {row.reason}" if row.reason else row.note)),
)
_FURTHER = (
    Column("Data error", lambda row: row.data_error, ".1e", "0.0E+00"),
    Column("Metric", lambda row: row.metric, ".5g"),
)
SUFFIXES = (".xlsx", ".csv", ".json", ".md")
SUMMARIES = tuple(f"summary{suffix}" for suffix in SUFFIXES)


@dataclass(repr=False)
class Comparison:
    """The variants of one model, the original first. Print it, or `save` it."""

    model: str
    device: str
    inputs: list[str]
    batch: int
    rows: list[Row]

    @property
    def title(self) -> str:
        return printable(f"{self.model} on {self.device}; {', '.join(self.inputs)}")

    @property
    def _columns(self) -> list[Column]:
        further = (one for one in _FURTHER if any(one.read(row) is not None for row in self.rows))
        return [*COLUMNS[:-1], *further, COLUMNS[-1]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.xlsx`, `.csv`, `.json` or `.md`, by the suffix. A folder gets `summary` in all four."""
        if not isinstance(path, str | os.PathLike):
            raise FileError(f'a comparison is saved to a path, such as "summary.xlsx", not to {path!r}')
        file = Path(os.path.expanduser(path))
        if outputs.names_folder(path) or not file.suffix:
            for name in SUMMARIES:
                self.save(file / name)
            return
        formats = dict(zip(SUFFIXES, (self._workbook, self._csv, self._json, self._markdown), strict=True))
        if file.suffix.lower() not in formats:
            raise FileError(
                f"cannot save a comparison as {file}: end the name in one of {', '.join(formats)}"
            )
        with outputs.explained(file):  # openpyxl goes through temporary files.
            content = formats[file.suffix.lower()]()
        outputs.write(file, content.encode() if isinstance(content, str) else content, parents=True)

    def to_dict(self) -> dict[str, Any]:
        """Every field. JSON has no NaN or infinity, so those are text."""
        return json.loads(json.dumps(dataclasses.asdict(self)), parse_constant=str)

    def _workbook(self) -> bytes | str:
        try:
            from porosx.compare.workbook import render
        except ImportError as error:
            raise FileError(f"a workbook needs {error.name}; run: pip install openpyxl") from None
        summary = [[column.read(row) for column in self._columns] for row in self.rows]
        samples = [  # The variants of one output are adjacent, so that their values line up.
            [sample.name, row.variant, sample.dtype, str(sample.shape), *sample.values]
            for index in range(len(self.rows[0].outputs))
            for row in self.rows
            for sample in row.outputs[index : index + 1]
        ]
        setup: list[list[Any]] = [["Model", self.model], ["Device", self.device], ["Batch", self.batch]]
        setup += [["Input", one] for one in self.inputs]
        return render(self.title, {one.title: one.excel for one in self._columns}, summary, samples, setup)

    def _csv(self) -> bytes | str:
        def inert(value: Any) -> Any:
            """A spreadsheet would run text that starts like a formula."""
            return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(column.title for column in self._columns)
        writer.writerows([inert(column.read(row)) for column in self._columns] for row in self.rows)
        return text.getvalue()

    def _json(self) -> bytes | str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    def _markdown(self) -> bytes | str:
        def line(cells: list[str]) -> str:
            return f"| {' | '.join(cells)} |"

        lines = [_escape(self.title), "", line([column.title for column in self._columns])]
        lines.append(line(["--:" if column.text else "---" for column in self._columns]))
        lines += [line([_escape(_cell(column, row)) for column in self._columns]) for row in self.rows]
        return "\n".join(lines) + "\n"

    def __rich__(self) -> Any:
        from rich import box, console, table, text

        *columns, remark = self._columns
        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column in columns:
            words = column.title.replace(" latency", "").replace("File size", "Size").replace(" ", "\n")
            grid.add_column(words, justify="right" if column.text else "left", overflow="fold")
        for row in self.rows:
            grid.add_row(*(text.Text(_cell(column, row) or "-") for column in columns))
        remarks = [text.Text(f"{row.variant}: {remark.read(row)}") for row in self.rows if remark.read(row)]
        return console.Group(text.Text(self.title, style="bold"), grid, *remarks)

    def __repr__(self) -> str:
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=120, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _cell(column: Column, row: Row) -> str:
    value = column.read(row)
    if value is None:
        return ""
    return format(value, column.text) if isinstance(value, str) or math.isfinite(value) else str(value)


def _escape(text: str) -> str:
    """Text that Markdown shows as it is."""
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|#~$])", r"\\\1", text)
