"""A comparison as an Excel workbook: the table with a chart, and a sample of each output."""

from __future__ import annotations

import io
import math
from collections.abc import Iterable
from typing import Any

from openpyxl import Workbook
from openpyxl.chart import BarChart, Reference
from openpyxl.styles import Alignment, Font

from porosx.compare.result import COLUMNS, Comparison
from porosx.report.wording import printable


def render(comparison: Comparison) -> bytes:
    book = Workbook()
    book.properties.title = comparison.title
    _summary(book.active, comparison)
    _outputs(book.create_sheet("Outputs"), comparison)
    _setup(book.create_sheet("Setup"), comparison)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _summary(sheet: Any, comparison: Comparison) -> None:
    sheet.title = "Summary"
    _head(sheet, [column.title for column in COLUMNS], [30, *[14] * (len(COLUMNS) - 2), 80])
    for row in comparison.rows:
        cells = _append(sheet, [column.read(row) for column in COLUMNS])
        for cell, column in zip(cells, COLUMNS, strict=True):
            cell.number_format = column.excel
    last = len(comparison.rows) + 1
    index, plotted = next((n, one) for n, one in enumerate(COLUMNS, 1) if one.title.startswith("Throughput"))
    chart = BarChart()
    chart.type, chart.title, chart.legend = "bar", plotted.title, None
    chart.title.overlay = chart.varyColors = False
    chart.add_data(Reference(sheet, min_col=index, min_row=1, max_row=last), titles_from_data=True)
    chart.set_categories(Reference(sheet, min_col=1, min_row=2, max_row=last))
    chart.x_axis.scaling.orientation = "maxMin"  # In the table's order.
    chart.y_axis.scaling.min, chart.y_axis.crosses = 0, "max"
    chart.x_axis.delete = chart.y_axis.delete = False
    chart.width, chart.height = 24, 10
    sheet.add_chart(chart, f"A{last + 2}")


def _outputs(sheet: Any, comparison: Comparison) -> None:
    """The variants of one output are adjacent, so that their values line up."""
    count = max((len(sample.values) for row in comparison.rows for sample in row.outputs), default=0)
    titles = ["Output", "Variant", "Type", "Shape", *(f"[{index}]" for index in range(count))]
    _head(sheet, titles, [20, 30, 10, 20, *[13] * count])
    for index in range(len(comparison.rows[0].outputs)):
        for row in comparison.rows:
            for sample in row.outputs[index : index + 1]:
                _append(sheet, [sample.name, row.variant, sample.dtype, str(sample.shape), *sample.values])


def _setup(sheet: Any, comparison: Comparison) -> None:
    _head(sheet, ["Setting", "Value"], [20, 80])
    settings = [("Model", comparison.model), ("Device", comparison.device), ("Batch", comparison.batch)]
    for setting in [*settings, *(("Input", one) for one in comparison.inputs)]:
        _append(sheet, setting)


def _head(sheet: Any, titles: list[str], widths: list[int]) -> None:
    sheet.append(titles)
    sheet.freeze_panes = "A2"
    for cell, width in zip(sheet[1], widths, strict=True):
        cell.font, cell.alignment = Font(bold=True), Alignment(wrap_text=True)
        sheet.column_dimensions[cell.column_letter].width = width


def _append(sheet: Any, values: Iterable[Any]) -> list[Any]:
    row, cells = sheet.max_row + 1, []
    for column, value in enumerate(values, 1):
        if isinstance(value, str) or (isinstance(value, float) and not math.isfinite(value)):
            value = printable(str(value)) or None
        cells.append(sheet.cell(row, column, value))
        if isinstance(value, str):
            cells[-1].data_type = "s"  # openpyxl takes text that starts with "=" for a formula.
    return cells
