"""A report for a terminal or a text file."""

from __future__ import annotations

import io
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.table import Column, Table
from rich.text import Text

from porosx.report import strings
from porosx.report.records import TORCH, ReportData, Segment

WIDTH = 80
# How much is shown unless everything is asked for: segments or kinds of fallback, and entries of one list.
_ROWS, _ENTRIES = 30, 8
_COLUMNS = (("#", 4), ("Engine", 12), ("Ops", 6), ("FLOPs", 7), ("Build", 9), ("Error", 13), ("Time", 12))


def render(report: ReportData, complete: bool = False) -> str:
    """Plain text of 80 columns."""
    file = io.StringIO()
    console = Console(file=file, width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False)
    console.print(renderable(report, complete))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def renderable(report: ReportData, complete: bool = False) -> RenderableType:
    rows, entries = (None, None) if complete else (_ROWS, _ENTRIES)
    return Group(
        _plain(strings.title(report), "bold"),
        _labelled(strings.overview(report, entries), indent=0),
        *_segments(report, rows, entries),
        *_fallbacks(report, rows, entries),
        *_formats(report, rows, entries),
        *(_passes(report) if complete else ()),
    )


def _segments(report: ReportData, rows: int | None, entries: int | None) -> Iterator[RenderableType]:
    if not report.segments:
        return
    timed = any(segment.milliseconds is not None for segment in report.segments)
    yield from _heading(_row([name for name, _ in _COLUMNS[: None if timed else -1]], "bold"))
    region, total = "", report.flops
    for index, segment in enumerate(report.segments[:rows]):
        if segment.region != region:
            region = segment.region
            yield _plain(region, "italic")
        figures = [f"{len(segment.details):,}", strings.share(segment.flops, total), strings.build(segment)]
        figures += [strings.error(segment.check), strings.duration(segment)]
        yield _row([str(index), segment.engine, *figures], "yellow" if segment.engine == TORCH else "green")
        yield _labelled(_contents(segment, entries), indent=5)
    yield from _left_out(len(report.segments), rows, "segment")


def _contents(segment: Segment, entries: int | None) -> list[tuple[str, str]]:
    doubtful = segment.check.verdict not in ("verified", "unchecked")
    lines = [
        ("runs", strings.reach(segment)),
        ("ops", strings.listing(strings.tally(segment.ops), entries and 3 * entries)),
        ("in", strings.listing([strings.named_tensor(value) for value in segment.inputs], entries)),
        ("out", strings.listing([strings.named_tensor(value) for value in segment.outputs], entries)),
        ("check", strings.outcome(segment.check) if doubtful else ""),
    ]
    return [(label, text) for label, text in lines if text]


def _fallbacks(report: ReportData, rows: int | None, entries: int | None) -> Iterator[RenderableType]:
    groups = strings.fallbacks(report)
    if groups:
        yield from _heading(_plain("Left in PyTorch", "bold"))
    for name, reason, advice, uses in groups[:rows]:
        places = [
            ", ".join(filter(None, [f"segment {index}", op.module, strings.source(op)])) for index, op in uses
        ]
        if entries is not None and len(places) > entries + 1:
            places[entries:] = [f"and {len(places) - entries:,} more"]
        lines = [(label, text) for label, text in (("why", reason), ("fix", advice)) if text]
        lines += [("" if number else "at", place) for number, place in enumerate(places)]
        yield _plain(strings.tally({name: len(uses)})[0], "yellow")
        yield _labelled(lines, indent=2)
    yield from _left_out(len(groups), rows, "reason")


def _formats(report: ReportData, rows: int | None, entries: int | None) -> Iterator[RenderableType]:
    groups: dict[tuple[str, str], list[str]] = {}
    for layer in report.quantization:
        groups.setdefault((layer.format, layer.reason), []).append(layer.name)
    if groups:
        yield from _heading(_plain("Quantisation", "bold"))
    for (name, reason), layers in list(groups.items())[:rows]:
        yield _labelled([(name, strings.listing(layers, entries)), ("", reason)], indent=0)
    yield from _left_out(len(groups), rows, "reason")


def _passes(report: ReportData) -> Iterator[RenderableType]:
    changed = [record for record in report.passes if record.changed]
    if changed:
        yield from _heading(_plain("Passes that changed the graph", "bold"))
    for record in changed:
        where = f" ({record.region})" if record.region else ""
        yield _plain(f"{record.name}{where}: {record.nodes_before:,} -> {record.nodes_after:,} nodes")
        changes = (("-", record.removed), ("+", record.added))
        yield _labelled(
            [(sign, strings.listing(strings.tally(ops))) for sign, ops in changes if ops], indent=2
        )


def _plain(text: str, style: str = "") -> Text:
    """Rich reads markup and emoji codes in a `str`, but never in a `Text`."""
    return Text(strings.printable(text), style, overflow="fold")


def _heading(heading: Text) -> list[RenderableType]:
    return [Text(), heading, Rule(characters="-", style="dim")]


def _row(cells: list[str], style: str) -> Text:
    padded = (
        cell.ljust(width) if name in ("#", "Engine") else cell.rjust(width)
        for cell, (name, width) in zip(cells, _COLUMNS, strict=False)
    )
    return _plain(" ".join(padded).rstrip(), style)


def _labelled(lines: list[tuple[str, str]], indent: int) -> RenderableType:
    table = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2, 0, 0))
    for label, text in lines:
        table.add_row(_plain(label), _plain(text))
    return Padding(table, (0, 0, 0, indent), expand=False)


def _left_out(total: int, shown: int | None, noun: str) -> Iterator[Text]:
    if shown is not None and total > shown:
        more = strings.count(total - shown, f"more {noun}")
        yield _plain(f'... and {more}; report.save("report.html") or "report.txt" has all', "dim")
