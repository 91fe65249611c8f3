"""Kernel launch and autotuning: time each candidate tile size on the layer's own operands."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from porosx.cuda import timing

Tile = tuple[int, ...]
_measured: dict[tuple[torch.device, str], Tile] = {}
"""Parts of one model, and models of one family, have many layers in common."""


@dataclass
class Launch:
    kernel: Any
    programs: int
    arguments: Sequence[Any]
    settings: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[(self.programs,)](*self.arguments, **self.settings)

    def specialised(self) -> Launch:
        """With every size a constant: about a tenth faster, but compiled anew for each layer."""
        pairs = zip(self.arguments, self.kernel.params, strict=False)
        fixed = [tl.constexpr(value) if one.do_not_specialize else value for value, one in pairs]
        return Launch(_with_constant_sizes(self.kernel), self.programs, fixed, self.settings)


@functools.cache
def _with_constant_sizes(kernel: Any) -> Any:
    return triton.jit(kernel.fn)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Whether the GPU has Hopper's programmatic dependent launch and TMA."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


class TileTuner:
    """Launches kernels. A problem that is not among `choices` is measured, and added.

    Saved files hold `choices`, so neither `str(problem)` nor the meaning of a tile's fields may change.
    """

    def __init__(self, device: torch.device, choices: dict[str, Tile]) -> None:
        self.device = device
        self.choices = choices

    def run(
        self, problem: Any, tiles: Callable[[], Sequence[Tile]], launch: Callable[[Tile], Launch]
    ) -> None:
        def on_this_gpu(tile: Tile) -> Launch:
            made = launch(tile)
            made.settings |= {"hopper": is_hopper(self.device), "launch_pdl": is_hopper(self.device)}
            return made

        key = str(problem)
        if key not in self.choices:
            if (self.device, key) not in _measured:
                _measured[self.device, key] = self._fastest({tile: on_this_gpu(tile) for tile in tiles()})
            self.choices[key] = _measured[self.device, key]
        chosen = on_this_gpu(tuple(self.choices[key]))
        (chosen.specialised() if self.device.type == "cuda" else chosen)()

    def _fastest(self, launches: dict[Tile, Launch]) -> Tile:
        if len(launches) == 1 or self.device.type != "cuda":
            return next(iter(launches))
        triton.runtime.driver.active.get_current_target()  # The first use builds a module; once is enough.
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            threads.map(self._compile, launches.values())
        usable = {}
        for tile, launch in launches.items():
            with contextlib.suppress(OutOfResources):
                launch()
                usable[tile] = launch
        seconds = timing.measure(list(usable.values()), self.device, replayed=True, calls=8)
        return min(zip(seconds, usable, strict=True))[1]

    def _compile(self, launch: Launch) -> None:
        """Only a head start: what fails here fails again at the launch."""
        with torch.cuda.device(self.device):
            launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **launch.settings)
