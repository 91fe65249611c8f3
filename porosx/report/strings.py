"""Plain-text formatting that every output format of a report shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from porosx.report import paths
from porosx.report.records import TORCH, Check, Op, ReportData, Segment, TensorInfo


class FallbackGroup(NamedTuple):
    """The uses of one op that stay in PyTorch for one reason."""

    name: str
    reason: str
    advice: str
    uses: list[tuple[int, Op]]
    """Each with the index of its segment."""


def fallbacks(report: ReportData) -> list[FallbackGroup]:
    groups: dict[tuple[str, str, str], list[tuple[int, Op]]] = {}
    for index, segment in enumerate(report.segments):
        if segment.engine == TORCH:
            for op in segment.details:
                groups.setdefault((op.name, op.reason or "", op.advice or ""), []).append((index, op))
    return [FallbackGroup(*key, uses) for key, uses in groups.items()]


def printable(text: str) -> str:
    """`text` on one line, with control characters escaped so that none can steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(part: float, whole: float) -> str:
    """A percentage that is 0% or 100% only when it is exactly so."""
    if not whole:
        return "-"
    if part in (0, whole):
        return f"{part / whole:.0%}"
    if part < 0.001 * whole:
        return "<0.1%"
    return ">99.9%" if part > 0.999 * whole else f"{part / whole:.1%}"


def magnitude(number: float) -> str:
    """Such as `8.18 G`."""
    for prefix in ("", " k", " M", " G"):
        if number < 999.5:
            return f"{number:.3g}{prefix}"
        number /= 1000
    return f"{number:,.1f} T"


def tensor(value: TensorInfo) -> str:
    return f"{value.dtype}[{', '.join(value.shape)}]"


def named_tensor(value: TensorInfo) -> str:
    return f"{value.name}: {tensor(value)}" if value.name else tensor(value)


def tally(names: Iterable[str] | Mapping[str, int]) -> list[str]:
    """Such as `aten::conv2d x53`, the most frequent first."""
    return [name if times == 1 else f"{name} x{times}" for name, times in Counter(names).most_common()]


def listing(items: list[str], limit: int | None = None) -> str:
    if limit is None or len(items) <= limit + 1:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit:,} more"


def source(op: Op) -> str:
    """An op's `file:line`. A report from an older file has the whole path."""
    return paths.shortened(op.source)


def build(segment: Segment) -> str:
    if segment.cached:
        return "cached"
    return "" if segment.build_seconds is None else f"{segment.build_seconds:.2f} s"


def duration(segment: Segment) -> str:
    return "" if segment.milliseconds is None else f"{segment.milliseconds:.3f} ms"


def error(check: Check) -> str:
    """The error, with the verdict unless that is `verified`: a bare figure is one that can be trusted."""
    if check.verdict == "verified" and check.error is not None:
        return f"{check.error:.1e}"
    return "" if check.verdict == "unchecked" else check.verdict


def outcome(check: Check) -> str:
    """A whole check in one line."""
    figures = (("error", check.error), ("bound", check.bound))
    parts = [check.verdict, *(f"{name} {figure:.1e}" for name, figure in figures if figure is not None)]
    return ", ".join(parts) + (f"; {check.detail}" if check.detail else "")


def speedup(report: ReportData) -> str:
    if report.speedup is None or report.original_milliseconds is None:
        return ""
    before, after = report.original_milliseconds, report.original_milliseconds / report.speedup
    return f"{report.speedup:.2f}x against {report.baseline}, briefly timed: {before:,.3f} to {after:,.3f} ms"


def reach(segment: Segment) -> str:
    return "" if segment.reached else "only in a branch that no example takes"


def title(report: ReportData) -> str:
    return f"{report.model}: {report.engine} on {report.device}, {report.precision}"


def overview(report: ReportData, limit: int | None = None) -> list[tuple[str, str]]:
    """The labelled lines that head a report."""
    reached = [segment for segment in report.segments if segment.reached]
    engines = [segment for segment in reached if segment.engine != TORCH]
    lowered = sum(len(segment.details) for segment in engines)
    ops = sum(len(segment.details) for segment in reached)
    coverage = f"{lowered:,} of {count(ops, 'op')} in {count(len(engines), 'engine')}"
    if ops:
        coverage = f"{share(lowered, ops)}: {coverage}"
    if report.flops:
        coverage += (
            f", {share(sum(s.flops for s in engines), report.flops)} of {magnitude(report.flops)} FLOPs"
        )
    if idle := sum(segment.engine != TORCH and not segment.reached for segment in report.segments):
        coverage += f"; not counting {count(idle, 'engine')} that no example reaches"
    seconds = report.compile_seconds
    lines = [
        ("Inputs", listing([named_tensor(value) for value in report.inputs], limit)),
        ("Coverage", coverage),
        ("Layers", listing(tally(layer.format for layer in report.quantization))),
        ("Check", outcome(report.check)),
        ("Speed-up", speedup(report)),
        ("CUDA graph", report.cuda_graph),
        ("Capture", report.route),
        ("Compiled", "no, this is the plan" if seconds is None else f"in {seconds:.2f} s"),
        *(("Note", note) for note in report.notes),
    ]
    return [(label, text) for label, text in lines if text]
