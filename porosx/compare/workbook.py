"""A comparison as an Excel workbook: the table with a chart, and a sample of each output."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable
from typing import Any

from openpyxl import Workbook
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Alignment, Font

from porosx.report.strings import printable

Table = list[list[Any]]


def render(title: str, formats: dict[str, str], summary: Table, outputs: Table, setup: Table) -> bytes:
    """`formats` has the title and number format of each column of `summary`."""
    book = Workbook()
    book.properties.title = title
    _summary(book.active, formats, summary)
    count = max(map(len, outputs), default=4) - 4
    titles = ["Output", "Variant", "Type", "Shape", *(f"[{index}]" for index in range(count))]
    _fill(book.create_sheet("Outputs"), titles, [20, 30, 10, 20, *[13] * count], outputs)
    _fill(book.create_sheet("Setup"), ["Setting", "Value"], [20, 80], setup)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _summary(sheet: Any, formats: dict[str, str], rows: Table) -> None:
    sheet.title = "Summary"
    for cells in _fill(sheet, list(formats), [30, *[14] * (len(formats) - 2), 80], rows):
        for cell, number_format in zip(cells, formats.values(), strict=True):
            cell.number_format = number_format
    last = len(rows) + 1
    index, plotted = next((n, one) for n, one in enumerate(formats, 1) if one.startswith("Throughput"))
    chart = BarChart()
    chart.type, chart.title, chart.legend = "bar", plotted, None
    chart.title.overlay = chart.varyColors = False
    chart.add_data(Reference(sheet, min_col=index, min_row=1, max_row=last), titles_from_data=True)
    chart.set_categories(Reference(sheet, min_col=1, min_row=2, max_row=last))
    chart.x_axis.scaling.orientation = "maxMin"  # In the table's order.
    chart.y_axis.scaling.min, chart.y_axis.crosses = 0, "max"
    chart.x_axis.delete = chart.y_axis.delete = False
    chart.width, chart.height = 24, 10
    sheet.add_chart(chart, f"A{last + 2}")


def _fill(sheet: Any, titles: list[str], widths: list[int], rows: Table) -> Table:
    sheet.append(titles)
    sheet.freeze_panes = "A2"
    for cell, width in zip(sheet[1], widths, strict=True):
        cell.font, cell.alignment = Font(bold=True), Alignment(wrap_text=True)
        sheet.column_dimensions[cell.column_letter].width = width
    return [_append(sheet, row) for row in rows]


def _append(sheet: Any, values: Iterable[Any]) -> list[Any]:
    row, cells = sheet.max_row + 1, []
    for column, value in enumerate(values, 1):
        if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
            value = printable(str(value)) or None
        cells.append(sheet.cell(row, column, value))
        if isinstance(value, str):
            cells[-1].data_type = "s"  # openpyxl takes text that starts with "=" for a formula.
    return cells
