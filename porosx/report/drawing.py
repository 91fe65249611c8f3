"""The partition as SVG: a box for each segment, from top to bottom in execution order.

An edge between neighbours goes straight down. Longer ones run in lanes beside the boxes, so none crosses a
box, and the drawing keeps its width however many segments there are.
"""

from __future__ import annotations

from collections.abc import Iterator

from porosx.report import strings
from porosx.report.markup import Markup, tag
from porosx.report.records import TORCH, ReportData, Segment

_WIDTH, _HEIGHT, _GAP = 232, 44, 22
_STEP = _HEIGHT + _GAP
_LANE, _LANES = 9, 8
_CHARACTERS = 34


def kind(segment: Segment) -> str:
    """The CSS class that colours a segment."""
    return "torch" if segment.engine == TORCH else "engine"


def graph(report: ReportData) -> Markup:
    segments, total = report.segments, report.flops
    lanes = _lanes(segments)
    width = _WIDTH + _LANE * (max(lanes.values(), default=-2) + 3)
    arrow = tag("path", d="M0 0L6 3L0 6z")
    return tag(
        "svg",
        tag("marker", arrow, id="arrow", refX=6, refY=3, markerWidth=6, markerHeight=6, orient="auto"),
        _edges(segments, lanes),
        (_box(index, segment, total) for index, segment in enumerate(segments)),
        width=width,
        height=max(len(segments) * _STEP - _GAP, 0) + 2,
        aria_label="The segments, and which reads the results of which",
    )


def _lanes(segments: list[Segment]) -> dict[int, int]:
    """A lane for each segment with a distant reader. All its edges share it, down to the last of them."""
    last = {source: index for index, s in enumerate(segments) for source in s.after if index - source > 1}
    busy_until = [-1] * _LANES
    lanes = {}
    for source in sorted(last):
        free = (lane for lane, end in enumerate(busy_until) if end <= source)
        lane = lanes[source] = next(free, busy_until.index(min(busy_until)))
        busy_until[lane] = max(busy_until[lane], last[source])
    return lanes


def _edges(segments: list[Segment], lanes: dict[int, int]) -> Iterator[Markup]:
    for index, segment in enumerate(segments):
        for source in segment.after:
            top, bottom = source * _STEP + _HEIGHT + 1, index * _STEP + 1
            if index - source == 1:
                path = f"M24 {top}V{bottom}"
                yield tag("text", _fit(_passed(segments[source], segment)), x=34, y=top + 15, class_="faint")
            elif source in lanes:
                turn = _WIDTH + _LANE * (lanes[source] + 1)
                path = f"M{_WIDTH + 1} {top - 12}H{turn}q6 0 6 6V{bottom + 6}q0 6 -6 6H{_WIDTH + 1}"
            else:
                continue
            yield tag("path", tag("title", f"{source} to {index}"), d=path, class_="edge")


def _passed(source: Segment, reader: Segment) -> str:
    values = [value for value in source.outputs if value in reader.inputs]
    if len(values) > 1:
        return strings.count(len(values), "tensor")
    return "".join(map(strings.tensor, values))


def _box(index: int, segment: Segment, total: int) -> Markup:
    top, ops = index * _STEP + 1, strings.tally(segment.ops)
    what = ops[0] if len(ops) == 1 else strings.count(len(segment.details), "op")
    return tag(
        "a",
        tag("title", ": ".join(filter(None, [segment.region, segment.reason or strings.listing(ops, 8)]))),
        tag("rect", x=1, y=top, width=_WIDTH, height=_HEIGHT, rx=6),
        tag("text", f"{index}  {segment.engine}", x=12, y=top + 18, class_="name"),
        tag("text", strings.share(segment.flops, total), x=_WIDTH - 10, y=top + 18, text_anchor="end"),
        tag("text", _fit(what), x=12, y=top + 35),
        href=f"#segment-{index}",
        class_=kind(segment),
    )


def _fit(text: str) -> str:
    return text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…"
