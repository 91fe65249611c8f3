"""A report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from porosx.report import drawing, strings
from porosx.report.markup import Content, Markup, tag
from porosx.report.records import PassRecord, ReportData, Segment

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
# Up to this many places of a fallback op are shown without a click.
_PLACES = 4


def render(report: ReportData) -> str:
    style = resources.files("porosx.report").joinpath("page.css").read_text(encoding="utf-8")
    head = tag("head", _HEAD, tag("title", f"porosx: {report.model}"), tag("style", Markup(style)))
    body = tag(
        "body",
        tag("h1", strings.title(report)),
        _definitions(strings.overview(report)),
        _strips(report),
        tag(
            "main",
            tag("nav", tag("h2", "Partition"), drawing.graph(report)),
            tag("div", _fallbacks(report), _segments(report), _formats(report), _passes(report.passes)),
        ),
    )
    return "<!DOCTYPE html>\n" + tag("html", head, body, lang="en")


def _strips(report: ReportData) -> Iterator[Markup]:
    """The whole partition at a glance: a bar for each measure, cut into segments."""
    measures: dict[str, list[float]] = {
        "Ops": [len(segment.details) for segment in report.segments],
        "FLOPs": [segment.flops for segment in report.segments],
        "Time": [segment.milliseconds or 0 for segment in report.segments],
    }
    for name, amounts in measures.items():
        if total := sum(amounts):
            parts = (
                tag(
                    "a",
                    href=f"#segment-{index}",
                    title=f"{index} {segment.engine}: {strings.share(amount, total)}",
                    style=f"width:{amount / total:.4%}",
                    class_=drawing.kind(segment),
                    tabindex=-1,
                )
                for index, (segment, amount) in enumerate(zip(report.segments, amounts, strict=True))
                if amount
            )
            yield tag("div", tag("span", name), tag("div", parts), class_="strip")


def _fallbacks(report: ReportData) -> Iterator[Markup]:
    groups = strings.fallbacks(report)
    if groups:
        yield tag("h2", "Left in PyTorch")
    for name, reason, advice, uses in groups:
        places: Content = tag(
            "ul",
            (
                tag("li", _link(index), " ", tag("code", op.module), " ", strings.source(op))
                for index, op in uses
            ),
        )
        if len(uses) > _PLACES:
            places = tag("details", tag("summary", strings.count(len(uses), "place")), places)
        lines = [("Why", reason), ("Fix", advice), ("Where", places)]
        yield tag("section", tag("h3", strings.tally({name: len(uses)})), _definitions(lines), class_="torch")


def _segments(report: ReportData) -> Iterator[Markup]:
    timed = any(segment.milliseconds is not None for segment in report.segments)
    names = ["#", "Engine", "Ops", "FLOPs", "Build", "Error", "Time" if timed else ""]
    yield tag("h2", "Segments")
    yield tag("div", (tag("span", name) for name in names), class_="row heading")
    region, total = "", report.flops
    for index, segment in enumerate(report.segments):
        if segment.region != region:
            region = segment.region
            yield tag("h3", region)
        cells = [str(index), segment.engine, f"{len(segment.details):,}", strings.share(segment.flops, total)]
        cells += [strings.build(segment), strings.error(segment.check), strings.duration(segment)]
        yield tag(
            "details",
            tag("summary", (tag("span", cell) for cell in cells), class_="row"),
            # A link to something inside a closed <details> opens it.
            tag("div", _contents(segment), id=f"segment-{index}"),
            class_=f"segment {drawing.kind(segment)}",
        )


def _contents(segment: Segment) -> Iterator[Markup]:
    yield _definitions(
        [
            ("Runs", strings.reach(segment)),
            ("Ops", strings.listing(strings.tally(segment.ops))),
            ("Inputs", [tag("div", tag("code", strings.named_tensor(value))) for value in segment.inputs]),
            ("Outputs", [tag("div", tag("code", strings.named_tensor(value))) for value in segment.outputs]),
            ("Reads", [[_link(index), " "] for index in segment.after]),
            ("Check", strings.outcome(segment.check) if strings.error(segment.check) else ""),
            ("Why", segment.reason or ""),
        ]
    )
    rows = ([op.name, op.module, strings.source(op), strings.magnitude(op.flops)] for op in segment.details)
    yield tag("div", _table(["Op", "Module", "Source", "FLOPs"], rows), class_="ops")


def _formats(report: ReportData) -> Iterator[Markup]:
    if report.quantization:
        yield tag("h2", "Quantisation")
        rows = ([layer.name, layer.format, layer.reason] for layer in report.quantization)
        yield tag("div", _table(["Layer", "Format", "Why"], rows), class_="formats")


def _passes(records: list[PassRecord]) -> Iterator[Markup]:
    if not records:
        return
    yield tag("h2", "Passes")
    changed = [record for record in records if record.changed]
    rows = (
        [
            [record.name, tag("div", record.region, class_="faint")],
            f"{record.nodes_before:,} → {record.nodes_after:,}",
            strings.listing(strings.tally(record.removed)),
            strings.listing(strings.tally(record.added)),
            f"{record.seconds * 1000:,.0f} ms",
        ]
        for record in changed
    )
    if changed:
        yield _table(["Pass", "Nodes", "Removed", "Added", "Time"], rows)
    busy = {record.name for record in changed}
    if idle := dict.fromkeys(record.name for record in records if record.name not in busy):
        yield tag("p", "Added and removed no op: ", ", ".join(idle), class_="faint")


def _link(index: int) -> Markup:
    return tag("a", f"segment {index}", href=f"#segment-{index}")


def _definitions(lines: Iterable[tuple[str, Content]]) -> Markup:
    return tag("dl", ([tag("dt", label), tag("dd", content)] for label, content in lines if content))


def _table(names: list[str], rows: Iterable[Sequence[Content]]) -> Markup:
    head = tag("thead", tag("tr", (tag("th", name) for name in names)))
    return tag("table", head, tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows)))
