"""Quantise the layers that gain from it, and give up the most harmful until the budget holds."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from porosx.calls.signature import Call, Examples
from porosx.engines import Engine
from porosx.ir.captured import Capture
from porosx.ir.donation import write_backs
from porosx.ir.quantization import Kernels
from porosx.lowering.cache import EngineCache, key_for, key_of
from porosx.lowering.quantization.budget import Budget
from porosx.lowering.quantization.calibration import Calibration, Graphs, results_of
from porosx.lowering.quantization.candidates import Candidate, add_options, candidates_of, harms, retreats
from porosx.lowering.quantization.equalization import equalize
from porosx.lowering.quantization.speed import LayerTimer, race
from porosx.options import PorosOptions
from porosx.passes.manager import copy_graph
from porosx.passes.quantize import quantize
from porosx.process import preserved_generators
from porosx.report.records import Check
from porosx.verify.measure import relative_error

LEAST_GAIN = 1.05
"""A layer that gains less gains nothing that a brief timing can tell."""
LEAST_SHARED_GAIN = 1.01
"""Of the whole model, of which the layers in question may be a small part."""
MOST_LOSS = 1.1
"""8-bit weights are for decoding, so the last example may take so much longer with them."""
_FAR_OFF, _TIMES_HELD = 0.3, 3
"""An error that rounding does not explain, unless the held-out calls come within this factor of it."""
_TOGETHER = "faster together with its neighbours"


@dataclass
class Choice:
    """The outcome of a search, as the cache holds it."""

    levels: dict[str, int] = field(default_factory=dict)
    """The option of each layer that is quantised."""
    reasons: dict[str, str] = field(default_factory=dict)
    """What is to be said of a layer, quantised or not."""


class Outcome(NamedTuple):
    module: Any
    check: Check
    speedup: float | None
    """Against the unquantised module, if it was timed."""


@dataclass
class Search:
    options: PorosOptions
    engine: Engine
    kernels: Kernels
    graphs: Graphs
    build: Callable[[Capture, bool], Any]
    """A compiled module from graphs that need no pass, or why there is none. A final one is verified."""
    plain: Any
    """The compiled module with nothing quantised."""
    groups: Sequence[Examples]
    cache: EngineCache | None
    stage: Callable[[str], None]

    def __post_init__(self) -> None:
        self.format = str(self.options.quantize)
        self.candidates = candidates_of(self.graphs, self.kernels)
        self.choice = Choice()
        self._last: tuple[dict[str, int], Any] | None = None
        """The latest module that was built for a trial, which the next may ask for again."""
        self._example = next(
            call
            for group in reversed(self.groups)
            for call in reversed(group.calls)
            if self.plain._compiled.accepts(call)
        )

    def run(self, data: Iterable[Call] | None, original: Any) -> Outcome | str:
        """The quantised module, or why there is none."""
        self.calibration = calibration = self._calibrate(data)
        self.budget = Budget(self.options, self.graphs, original, calibration.held or [self._example])
        self.stage("choosing scales")
        self.smoothed = equalize(self.graphs.layers.values(), calibration)
        add_options(self._open(), calibration, self.format, self.kernels, static=data is not None)
        key = self._key()
        if self.cache and (entry := self.cache.get(key)):
            self.choice = Choice(**json.loads(entry.plan))
            if isinstance(outcome := self._finish(), Outcome):
                return outcome
        self.choice = Choice()
        self._keep_faster()
        if not self.choice.levels:
            return "no layer is faster in 8 bits" if self._open() else "no layer can go from floats to 8 bits"
        outcome = self._meet_budget() or self._finish()
        if self.cache and isinstance(outcome, Outcome):
            self.cache.put_pieces(key, [json.dumps(dataclasses.asdict(self.choice)).encode()], None, Check())
        return outcome

    def error_beyond_calibration(self, module: Any) -> float | None:
        """The last example's error, if that shows it to lie outside the calibrated ranges."""

        def error(call: Call) -> float:
            with self.graphs.keeping_state():
                got = results_of(module, call)
            with self.graphs.keeping_state():
                pairs = zip(got, results_of(self.plain, call), strict=False)
            floats = (relative_error(*pair) for pair in pairs if pair[0].is_floating_point())
            return max(filter(math.isfinite, floats), default=0.0)

        if (found := error(self._example)) < _FAR_OFF:
            return None
        return found if all(found > _TIMES_HELD * error(call) for call in self.calibration.held) else None

    def _open(self) -> list[Candidate]:
        return [one for one in self.candidates.values() if not one.obstacle]

    def _calibrate(self, data: Iterable[Call] | None) -> Calibration:
        self.stage("calibrating")
        needless = self.format == "int8_weights" and data is None
        keys = set() if needless else {one.layer.key for one in self._open()}
        calibration = Calibration(
            self.graphs, [one for one in self.graphs.layers.values() if one.key in keys]
        )
        if data is not None:
            with preserved_generators():  # A DataLoader draws.
                calibration.stream(data)
        if calibration.held:
            return calibration
        for group in self.groups:
            calls = list(filter(self.plain._compiled.accepts, group.calls))
            # Where the examples calibrate, the made-up call of the last one's shapes is kept back.
            twin = next((call for call in calls[:-1] if _shapes(call) == _shapes(calls[-1])), None)
            for call in calls:
                held = data is not None or not keys or call is twin
                calibration.hold(call) if held else calibration.add(call)
        return calibration

    def _key(self) -> str:
        graphs = [key_of(graph, self.engine) for graph in self.graphs.graphs]
        settings = (
            self.format,
            self.kernels,
            str(self.budget),
            torch.get_num_threads(),
            self.calibration.count,
        )
        given = self.options.calibration is not None, self.options.tolerance
        return key_for(self.engine, [*graphs, repr((settings, given)), self.calibration.digest.hexdigest()])

    def _keep_faster(self) -> None:
        if self.kernels.memory_bound:
            for one in self._open():
                self.choice.levels[one.layer.key], one.seconds = 0, [one.flops / 2, one.flops]
                self.choice.reasons[one.layer.key] = "there are fewer bytes to read"
            return
        if self.kernels.fused:
            self._keep_convolutions()
        self.stage("timing the layers")
        timer, choice = LayerTimer(self.engine, one_row=self.format == "int8_weights"), self.choice
        chained = {}
        for one in (one for one in self._open() if one.layer.key not in choice.levels):
            key, found = one.layer.key, [timer.seconds(one.layer, option.recipe) for option in one.options]
            if isinstance(first := found[0], str):
                choice.reasons[key] = first
                continue
            later = (each[1] / each[0] for each in found[1:] if not isinstance(each, str))
            shares = [first[1] / first[0], *(share for share in later if share * LEAST_GAIN <= 1)]
            one.seconds = [first[0] * share for share in (*shares, 1)]
            if shares[0] * LEAST_GAIN <= 1:
                choice.levels[key] = 0
            else:
                choice.reasons[key] = f"no faster in 8 bits: {1 / shares[0]:.2f} times the speed"
                if one.options[0].recipe.output or self.kernels.fused:
                    chained[key] = 0
        # Alone, a layer pays for entering and leaving 8 bits, which among its neighbours it may not.
        if chained and len(chained) + len(choice.levels) > 1:
            self.stage("timing the layers together")
            both = [self._module(levels, False) for levels in (choice.levels, choice.levels | chained)]
            if not any(isinstance(one, str) for one in both) and self._speedup(*both) >= LEAST_SHARED_GAIN:
                choice.levels |= chained
                choice.reasons |= dict.fromkeys(chained, _TOGETHER)

    def _keep_convolutions(self) -> None:
        """All at once, where they are most of the work. Alone, each would pay for what its kernel fuses."""
        found = {one.layer.key: one for one in self._open() if one.layer.is_convolution}
        work = sum(one.flops for one in found.values())
        if len(found) < 2 or 2 * work <= sum(one.flops for one in self._open()):
            return
        self.stage("timing the convolutions together")
        if isinstance(module := self._module(levels := dict.fromkeys(found, 0), False), str):
            return
        wide, narrow = self._race(self.plain, module)
        if wide >= narrow * LEAST_GAIN:
            self.choice = Choice(levels, dict.fromkeys(found, _TOGETHER))
            for one in found.values():
                one.seconds = [seconds * one.flops / work for seconds in (narrow, wide)]

    def _meet_budget(self) -> str | None:
        """Bisect for the fewest retreats that will do. Each trial runs the real engines. Or say why not."""
        start = dict(self.choice.levels)
        if (first := self._try(start)).verdict != "mismatch":
            return None
        self.stage("ranking the layers by harm")
        usable = {
            key: dataclasses.replace(one, options=one.options[: len(one.seconds) - 1])
            for key, one in self.candidates.items()
            if key in start
        }
        harm = harms(usable, self.graphs, self.budget, self.calibration.some or [self._example])
        steps = retreats(usable, harm)

        def after(count: int) -> dict[str, int]:
            levels = dict(start)
            for key, level in steps[:count]:
                levels[key] = max(levels[key], level)
            return {key: level for key, level in levels.items() if level < len(usable[key].options)}

        failing, passing = 0, len(steps)
        while passing - failing > 1:
            middle = (failing + passing) // 2
            if after(middle) and self._try(after(middle)).verdict == "mismatch":
                failing = middle
            else:
                passing = middle
        self.choice.levels, total = after(passing), sum(harm.values()) or 1.0
        for key in start.keys() - self.choice.levels.keys():
            self.choice.reasons[key] = (
                f"returned to keep the budget: it made {harm[key] / total:.1%} of the error"
            )
        if not self.choice.levels:
            return (
                f"no choice of layers keeps to the budget, {self.budget}; with all in 8 bits {first.detail}"
            )
        return None

    def _try(self, levels: dict[str, int]) -> Check:
        self.stage(f"trying {len(levels)} layers in 8 bits")
        module = self._module(levels, False)
        if isinstance(module, str):
            return Check("mismatch", detail=module)
        module.stats.reset_calls()  # It may have been timed, and the budget counts the metric's calls.
        return self.budget.check(module)

    def _finish(self) -> Outcome | str:
        module = self._module(self.choice.levels, True)
        if isinstance(module, str):
            return module
        if (check := self.budget.check(module)).verdict == "mismatch":
            return f"its engines miss the budget: {check.detail}"
        # Steps that share a cache share their weights too, so all must choose alike.
        if self.kernels.memory_bound and any(map(write_backs, self.graphs.graphs)):
            return Outcome(module, check, None)
        self.stage("timing")
        speedup = self._speedup(self.plain, module)
        least = 1 / MOST_LOSS if self.format == "int8_weights" else 1.0
        if speedup < least and (speedup := self._speedup(self.plain, module)) < least:
            return f"as a whole it would run at {speedup:.2f} times the speed on the last example"
        return Outcome(module, check, speedup)

    def _module(self, levels: dict[str, int], final: bool) -> Any:
        if not levels:
            return self.plain
        if not final and self._last and self._last[0] == levels:
            return self._last[1]
        self._last = None
        recipes = {key: self.candidates[key].options[level].recipe for key, level in levels.items()}

        def quantized(trace: Any) -> Any:
            quantize(graph := copy_graph(trace.graph), recipes, self.kernels)
            return dataclasses.replace(trace, graph=graph)

        capture = self.graphs.capture
        regions = [
            dataclasses.replace(one, traces=list(map(quantized, one.traces))) for one in capture.regions
        ]
        module = self.build(dataclasses.replace(capture, regions=regions), final)
        self._last = None if final else (dict(levels), module)
        return module

    def _speedup(self, before: Any, after: Any) -> float:
        slow, quick = self._race(before, after)
        return slow / quick

    def _race(self, before: Any, after: Any) -> list[float]:
        def call(module: Any) -> Any:
            return self._example.clone().run(module)

        work = [functools.partial(call, module) for module in (before, after)]
        return race(work, self.engine.device, 0.4, self.graphs.keeping_state)


def _shapes(call: Call) -> list[torch.Size]:
    return [tensor.shape for tensor in call.flatten()[0]]
