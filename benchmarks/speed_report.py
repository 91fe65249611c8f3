"""The speed benchmark's results as tables, summary ratios and a chart."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.accuracy import MARGIN
from benchmarks.command import number, table
from benchmarks.trials import CASES, CPU_CASES, MAIN_CASES, WORKLOAD_CASES
from benchmarks.workloads import HELD_OUT

Cases = dict[str, dict[str, dict[str, Any]]]
"""Each case's variants, and each variant's figures or its `failure`."""

_EAGER, _EAGER_GRAPH = "eager fp32", "eager, graph"
_TORCH_TENSORRT = ("Torch-TensorRT", "Torch-TensorRT, graph")
_PARSER, _BY_HAND = "ONNX parser, graph", "ONNX Runtime by hand"
_INDUCTOR = "Inductor, graph"
_PEERS = (_EAGER, _EAGER_GRAPH, *_TORCH_TENSORRT, _PARSER, _INDUCTOR, "max-autotune, graph", _BY_HAND)
_OURS = ("porosx", "porosx autotune")
_COLOURS = (
    "#bdbdbd",
    "#8c8c8c",
    "#b5d98a",
    "#76b900",
    "#3f7d4e",
    "#ee8a4c",
    "#b85a1e",
    "#9467bd",
    "#2b7bd6",
    "#123f78",
)
_FIGURES = {
    "milliseconds": ("Latency, ms", ".3f"),
    "error": ("Relative error against strict fp32", ".1e"),
    "compile_seconds": ("Compile time with empty caches, s", ".1f"),
    "megabytes": ("GPU memory, MiB", ".0f"),
    "host_microseconds": ("Host time a call, µs", ".0f"),
    "median_host_microseconds": ("Host time of the median call, µs", ".0f"),
}
_NOISE = 0.03


def _labels(cases: Cases) -> list[str]:
    return [
        label
        for label in (*_PEERS, *_OURS, "porosx triton", "porosx static_optimum")
        if any(label in case for case in cases.values())
    ]


def _figure_table(cases: Cases, figure: str) -> str:
    title, form = _FIGURES[figure]
    labels = _labels(cases)

    def cell(figures: dict[str, Any]) -> str:
        return "fails" if "failure" in figures else number(figures.get(figure), form)

    rows = [[name, *(cell(case.get(label, {})) for label in labels)] for name, case in cases.items()]
    return f"### {title}\n\n{table(['Case', *labels], rows)}"


def ratios(cases: Cases, ours: str, others: Sequence[str], figure: str = "milliseconds") -> dict[str, float]:
    """The best of `others` over `ours`, in each case where both ran: above 1, porosx is ahead."""
    result = {}
    for name, case in cases.items():
        theirs = [value for other in others if (value := case.get(other, {}).get(figure))]
        if theirs and (mine := case.get(ours, {}).get(figure)):
            result[name] = min(theirs) / mine
    return result


def _workload_comparisons(title: str, cases: Cases) -> dict[str, dict[str, float]]:
    found = {}
    for ours in (*_OURS, "porosx triton"):
        found[f"{title}, {ours}: speed against the fastest peer"] = ratios(cases, ours, _PEERS)
        found[f"{title}, {ours}: Inductor's compile time over it"] = ratios(
            cases, ours, [_INDUCTOR], "compile_seconds"
        )
    return found


def _summary(cases: Cases) -> str:
    main = {name: case for name, case in cases.items() if name in MAIN_CASES}
    no_squeezenet = {name: case for name, case in main.items() if "squeezenet" not in name}
    cpu = {name: case for name, case in cases.items() if name in CPU_CASES}
    default, tuned = _OURS
    comparisons = {
        "speed against eager fp32": ratios(main, default, [_EAGER]),
        "speed against Torch-TensorRT with CUDA graphs": ratios(main, default, _TORCH_TENSORRT[1:]),
        "the same, without SqueezeNet": ratios(no_squeezenet, default, _TORCH_TENSORRT[1:]),
        "speed against the best TensorRT peer": ratios(main, default, [*_TORCH_TENSORRT, _PARSER]),
        "speed against the fastest peer": ratios(main, default, _PEERS),
        "`autotune`: speed against the fastest peer": ratios(main, tuned, _PEERS),
        "Torch-TensorRT's compile time over porosx's": ratios(
            main, default, _TORCH_TENSORRT, "compile_seconds"
        ),
        "Torch-TensorRT's GPU memory over porosx's": ratios(main, default, _TORCH_TENSORRT, "megabytes"),
        **_workload_comparisons("workloads", {n: c for n, c in cases.items() if n in WORKLOAD_CASES}),
        **_workload_comparisons("held out", {n: c for n, c in cases.items() if CASES[n].model in HELD_OUT}),
        "CPU: speed against eager": ratios(cpu, default, [_EAGER]),
        "CPU: speed against a hand export": ratios(cpu, default, [_BY_HAND]),
    }
    rows = [
        [
            title,
            len(found),
            f"{statistics.geometric_mean(found.values()):.2f}×",
            f"{min(found.values()):.2f}×",
            ", ".join(f"{name} ({ratio:.2f}×)" for name, ratio in found.items() if ratio < 1 - _NOISE)
            or "none",
        ]
        for title, found in comparisons.items()
        if found
    ]
    header = ["Comparison", "Cases", "Geometric mean", "Worst", f"Losses beyond {_NOISE:.0%}"]
    return f"### Summary\n\n{table(header, rows)}"


def _faults(cases: Cases) -> str:
    lines = []
    for name, case in cases.items():
        eager_error = case.get(_EAGER_GRAPH, {}).get("error")
        for label, figures in case.items():
            if "failure" in figures:
                lines.append(f"- {name}, {label}: {figures['failure']}")
            elif eager_error and figures["error"] > MARGIN * eager_error:
                lines.append(f"- {name}, {label}: {figures['error'] / eager_error:.1f}× eager's own error")
    return "\n".join(["### Failures and large errors\n", *(lines or ["None."])])


def markdown(results: dict[str, Any]) -> str:
    cases = results["cases"]
    measured = {name for case in cases.values() for figures in case.values() for name in figures}
    tables = [_figure_table(cases, figure) for figure in _FIGURES if figure in measured]
    return "\n\n".join([f"{results['machine']}.", _summary(cases), *tables, _faults(cases)])


def chart(results: dict[str, Any], path: Path) -> None:
    """Each variant's speed against the fastest peer, for each batch size and for the workloads."""
    from matplotlib.figure import Figure

    cases = results["cases"]
    panels = {
        f"batch {batch}": [n for n, case in MAIN_CASES.items() if case.batch == batch] for batch in (1, 32)
    }
    for title, held_out in (("other families", False), ("held out", True)):
        panels[title] = [n for n, case in WORKLOAD_CASES.items() if (case.model in HELD_OUT) == held_out]
    panels = {title: found for title, names in panels.items() if (found := [n for n in names if n in cases])}
    colours = dict(zip((*_PEERS, *_OURS), _COLOURS, strict=True))
    labels = [
        label for label in _labels(cases) if label in colours and label not in (_EAGER, _TORCH_TENSORRT[0])
    ]
    figure = Figure(figsize=(12, 0.8 + 2.2 * len(panels)), layout="constrained")
    for axes, (title, names) in zip(
        figure.subplots(len(panels), squeeze=False).flat, panels.items(), strict=True
    ):
        width = 0.85 / len(labels)
        for index, label in enumerate(labels):
            speeds = ratios(cases, label, _PEERS)
            places = [place + (index - (len(labels) - 1) / 2) * width for place in range(len(names))]
            heights = [speeds.get(name, 0) for name in names]
            bars = axes.bar(places, heights, width, label=label, color=colours[label])
            axes.bar_label(bars, [f"{height:.1f}" if height else "–" for height in heights], fontsize=6)
        axes.set_xticks(range(len(names)), [CASES[name].model for name in names], fontsize=8)
        axes.set_ylabel(title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Speed against the fastest peer, in fp16 on {results['machine'].split(',')[0]}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)
