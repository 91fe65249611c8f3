"""What the commands share: their arguments, name filters and output files."""

from __future__ import annotations

import argparse
import fnmatch
import importlib
import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.pool import Job

_LIBRARIES = ("torch", "tensorrt", "tensorrt-rtx", "torch-tensorrt", "torch-tensorrt-rtx", "onnxruntime")


def parser(description: str | None, limit: float) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    processes = max(1, min(14, (os.cpu_count() or 1) - 2))
    result.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="folder for the results")
    result.add_argument("--jobs", type=int, default=processes, help="processes that compile side by side")
    result.add_argument("--limit", type=float, default=limit, help="seconds that one job may take")
    return result


def select(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """The names that match a shell pattern; all of them when there is none."""
    names = list(names)
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"nothing is called {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, p) for p in patterns)]


def preload(modules: Iterable[str]) -> None:
    """Import once what every forked job would otherwise import for itself."""
    for module in modules:
        importlib.import_module(module)


def machine(device: str) -> str:
    """The card or the core count, and the versions of the libraries."""
    parts = [f"{os.cpu_count()} CPU cores"]
    if device == "cuda":
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        parts.insert(0, subprocess.check_output(query, text=True).splitlines()[0])
    for library in _LIBRARIES:
        parts += [f"{library} {found.version}" for found in metadata.distributions(name=library)][:1]
    return ", ".join(parts)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def number(value: float | None, form: str, unit: str = "") -> str:
    return "–" if value is None else f"{value:{form}}{unit}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "/") for cell in line) + " |" for line in lines)


class Output:
    """NAME.json, NAME.md and NAME.log, kept up to date so that an interrupted run loses little."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / name
        self.path.with_suffix(".log").write_text("")

    def log(self, job: Job) -> None:
        with self.path.with_suffix(".log").open("a") as file:
            file.write(f"===== {job.name}: {job.result.get('failure', 'done')}\n{job.log}\n")

    def write(self, results: dict[str, Any], markdown: str) -> None:
        self.path.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
        self.path.with_suffix(".md").write_text(markdown + "\n")
