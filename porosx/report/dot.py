"""A report's partition in Graphviz's DOT language."""

from __future__ import annotations

import itertools

from porosx.report import strings
from porosx.report.records import TORCH, ReportData, Segment

_ENTRIES = 8


def render(report: ReportData) -> str:
    lines = [
        f"label={_label([strings.title(report)])}; labelloc=t; fontname=Helvetica;",
        'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=10];',
    ]
    total = report.flops
    for region, members in itertools.groupby(enumerate(report.segments), key=lambda pair: pair[1].region):
        group = list(members)
        nodes = [_node(index, segment, total) for index, segment in group]
        if region:
            opening = f"subgraph cluster_{group[0][0]} {{"
            nodes = [opening, f"  label={_label([region])};", *(f"  {node}" for node in nodes), "}"]
        lines += nodes
    for index, segment in enumerate(report.segments):
        lines += [f"segment_{earlier} -> segment_{index};" for earlier in segment.after]
    return "\n".join(["digraph partition {", *(f"  {line}" for line in lines), "}"])


def _node(index: int, segment: Segment, total: int) -> str:
    figures = (
        ("FLOPs", strings.share(segment.flops, total)),
        ("build", strings.build(segment)),
        ("error", strings.error(segment.check)),
        ("time", strings.duration(segment)),
    )
    lines = [
        f"{index}: {segment.engine}, {strings.count(len(segment.details), 'op')}",
        ", ".join(f"{name} {figure}" for name, figure in figures if figure),
        *([] if segment.reached else [f"runs {strings.reach(segment)}"]),
        *_first(strings.tally(segment.ops)),
        *_first([f"in {strings.named_tensor(value)}" for value in segment.inputs]),
        *_first([f"out {strings.named_tensor(value)}" for value in segment.outputs]),
    ]
    if segment.engine == TORCH:
        for op in segment.details[:_ENTRIES]:
            place = ", ".join(filter(None, [op.name, op.module, strings.source(op)]))
            lines += [place, *(f"    {text}" for text in (op.reason, op.advice) if text)]
    colour = "#fdecc8" if segment.engine == TORCH else "#d9f0e3"
    return f'segment_{index} [label={_label(lines)}, fillcolor="{colour}"];'


def _first(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _ENTRIES else [*lines[:_ENTRIES], f"and {len(lines) - _ENTRIES:,} more"]


def _label(lines: list[str]) -> str:
    """A quoted string of left-aligned lines. Graphviz reads backslashes and HTML entities in one."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "".join(strings.printable(line).translate(escapes) + "\\l" for line in lines) + '"'
