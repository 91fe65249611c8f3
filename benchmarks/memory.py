"""What compile, save and load add to the host's peak memory, in multiples of the weights. For Linux."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

import porosx
from benchmarks.accuracy import relative_error
from benchmarks.command import default_device, machine, table
from benchmarks.models import MODELS, Inputs, call

_WIDTH = 2048


def resident(field: str = "VmRSS") -> int:
    """In bytes."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) << 10


def settle() -> int:
    """The resident memory, without garbage and what malloc keeps for later."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


@contextlib.contextmanager
def peak(added: list[int]) -> Iterator[None]:
    before = settle()
    Path("/proc/self/clear_refs").write_text("5")
    yield
    added.append(resident("VmHWM") - before)


def build(name: str, device: str) -> tuple[nn.Module, Inputs]:
    """A model of the catalogue, or for a number a stack of linear layers of so many MiB."""
    if not name.isdecimal():
        return MODELS[name].build(device), MODELS[name].inputs(device)
    with torch.device(device):
        layers = [nn.Linear(_WIDTH, _WIDTH) for _ in range(max((int(name) << 20) // (4 * _WIDTH**2), 1))]
        model = nn.Sequential(*(part for layer in layers for part in (layer, nn.LayerNorm(_WIDTH))))
        return model.eval(), (torch.randn(1, 8, _WIDTH),)


@torch.no_grad()
def measure(name: str, engine: str, device: str) -> list[str]:
    model, inputs = build(name, device)
    weights, added = sum(tensor.nbytes for tensor in model.state_dict().values()), []
    expected = call(model, inputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        with peak(added):
            compiled = porosx.compile(model, inputs, porosx.PorosOptions(engine=engine, cache_dir=folder))
        with peak(added):
            porosx.save(compiled, path)
        del compiled, model
        with peak(added):
            loaded = porosx.load(path)
        shares = [f"{size / weights:.2f}×" for size in (*added, path.stat().st_size)]
    error = relative_error(call(loaded, inputs), expected)
    return [name, loaded.report.engine, f"{weights >> 20:,} MiB", *shares, f"{error:.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=["192", "resnet50", "bert"], help="names, or sizes in MiB"
    )
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--device", default=default_device())
    arguments = parser.parse_args()
    measure("1", arguments.engine, arguments.device)  # The first run pays for imports.
    rows = [measure(name, arguments.engine, arguments.device) for name in arguments.models]
    print(table(["Model", "Engine", "Weights", "Compile", "Save", "Load", "File", "Error"], rows))
    print(machine(arguments.device))


if __name__ == "__main__":
    main()
