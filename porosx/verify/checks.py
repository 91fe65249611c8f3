"""Compare an engine, a program or a whole model with PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.inputs.domain_check import room_for
from porosx.calls.signature import Call
from porosx.calls.structure import flatten, flatten_result, unflatten
from porosx.cuda.hardware import capability, has_tf32
from porosx.errors import summary
from porosx.ir.captured import Capture, Region
from porosx.ir.quantization import rounds_activations
from porosx.options import PorosOptions
from porosx.process import exact_float32, quiet
from porosx.report.records import Check
from porosx.verify import reference
from porosx.verify.measure import FLOORS, MARGIN, QUANTISED_MARGIN, Trial, judge

Run = Callable[[Sequence[torch.Tensor]], Sequence[Any]]
Samples = Sequence[Sequence[torch.Tensor]]
_SUCCESSIVE_CALLS = 3


@dataclass(frozen=True)
class Verifier:
    """Checks one capture, and what is made from it."""

    options: PorosOptions
    device: torch.device
    captured: Capture
    calls: Sequence[Call]
    preserved: Callable[[], AbstractContextManager[Any]]
    """Restores the model's state and the random generators, so that each side starts from the same."""
    _ahead: dict[Any, list[list[Any]]] = field(default_factory=dict, init=False, compare=False)

    @property
    def _tf32(self) -> bool:
        return (
            self.device.type == "cuda" and self.options.use_nvidia_tf32 and has_tf32(capability(self.device))
        )

    def segment(self, graph: fx.GraphModule, session: Run, samples: Samples) -> Check:
        """An engine against the graph that it was built from, which has no side effect."""
        trials, rankings = [], [dict[fx.Node, torch.Tensor]() for _ in samples]
        for sample, ranked in zip(samples, rankings, strict=True):

            def watch(node: fx.Node, args: Any, kwargs: Any, ranked: Any = ranked) -> None:
                if reference.ranks(node):
                    ranked[node] = args[0]

            got = list(session(sample))
            for result, fake in zip(got, ir.value(ir.outputs(graph)), strict=False):
                if result.dtype != fake.dtype:
                    return Check("mismatch", detail=f"it returns {result.dtype} for {fake.dtype}")
            sides = (got, reference.run_exact(graph, sample, watch))
            trials.append(Trial(*(_values_for_positions(graph, side, ranked) for side in sides)))

        def rounded(index: int) -> list[Any]:
            results = reference.run_rounded(graph, samples[index], tf32=self._tf32)
            return _values_for_positions(graph, results, rankings[index])

        return self._judge(trials, rounded, graph, None)

    def graph(self, captured: fx.GraphModule, run: Run, samples: Samples) -> Check:
        """Whatever became of a captured graph against that graph, with what they write."""
        low = self.options.compute_dtype

        def outcome(function: Run, sample: Sequence[torch.Tensor]) -> list[Any]:
            # Each is known to be valid only in the state that the model starts in.
            with ir.preserving([captured], self.device):
                return _with_writes(function, sample) + _snapshot(ir.state(captured))

        exact = functools.partial(_writing_back, reference.run_exact, captured)
        rounded = functools.partial(_writing_back, reference.run_rounded, captured, tf32=self._tf32, low=low)
        sides = ([outcome(function, sample) for sample in samples] for function in (run, exact))
        trials = [Trial(*trial) for trial in zip(*sides, strict=True)]
        return self._judge(trials, lambda index: outcome(rounded, samples[index]), captured, low)

    def _judge(
        self,
        trials: Sequence[Trial],
        rounded: Callable[[int], Sequence[Any]],
        graph: fx.GraphModule,
        low: torch.dtype | None,
    ) -> Check:
        """A trial's `rounded` results can only widen a bound, so they are left out once all is inside."""
        bounds = (_floor([graph], low, self._tf32), self.options.tolerance, _margin([graph]))
        pending = list(range(0 if self.options.tolerance else len(trials)))
        while (check := judge(trials, *bounds)).verdict == "mismatch" and pending:
            trials[pending[-1]].rounded = rounded(pending[-1])
            pending.pop()
        return check

    def capture(self) -> Check:
        """The captured graphs, run op by op, against the original: the same kernels, so the same numbers."""
        with exact_float32():
            forward = interpreted(self.captured, reference.run_unchanged)
            check = self._whole(forward, low=None, tf32=False, is_capture=True)
            if check.verdict == "mismatch" and self.captured.shell is not None:
                # A shell still runs code that may read a clock or a file. A lone graph would have frozen it.
                again = self._whole(self.captured.original, low=None, tf32=False)
                if again.verdict == "mismatch":
                    return Check("inconclusive", detail="the model itself gives other results on each run")
        return check

    def model(self, forward: Callable[..., Any], floor: float = 0.0) -> Check:
        """The compiled model against the original. `floor` is a bound that is already known to be due."""
        options = self.options
        return self._whole(
            forward, low=options.compute_dtype, tf32=self._tf32, floor=floor, tolerance=options.tolerance
        )

    def prepare(self, like: Check) -> None:
        """Run the references that `model` will need, if it turns out `like` an earlier check."""
        low, _ = self.options.compute_dtype, self._expected
        if self.options.tolerance is None and (like.error or 0.0) > _floor(self._graphs, low, self._tf32):
            self._ahead[low, self._tf32] = self._rounded(low, self._tf32)

    @functools.cached_property
    def _graphs(self) -> list[fx.GraphModule]:
        return [trace.graph for region in self.captured.regions for trace in region.traces]

    @functools.cached_property
    def _sequence(self) -> list[Call]:
        """Successive calls, since state that was frozen shows only from the second."""
        calls = list(self.calls)
        if self.captured.shell is None:  # Capture may have narrowed the signature.
            signatures = [trace.signature for trace in self.captured.regions[0].traces]
            calls = [call for call in calls if any(s.mismatch(*call.flatten()) is None for s in signatures)]
        return [calls[-1 - index % len(calls)] for index in range(max(len(calls), _SUCCESSIVE_CALLS))]

    @functools.cached_property
    def _runs(self) -> list[list[Call]]:
        """The sequence, started afresh wherever the model's state leaves no room, as a full cache does."""
        if self.captured.shell is None and not any(map(ir.state, self._graphs)):
            return [self._sequence]
        runs, rest = [], self._sequence
        while rest:
            with self.preserved(), quiet():
                count = room_for(self.captured.original, rest)
            runs.append(rest[:count])
            rest = rest[count:]
        return runs

    @functools.cached_property
    def _expected(self) -> list[tuple[list[Any], Any]]:
        with exact_float32():
            return self._outcomes(self.captured.original, whole_model=True)

    def _outcome(self, function: Callable[..., Any], call: Call) -> tuple[list[Any], Any]:
        """A call's numbers, with those in its arguments afterwards, and all else about its result."""
        given, call = call.flatten()[0], call.clone()
        copies = call.flatten()[0]
        # A graph makes the objects that it returns. A shell returns the model's own.
        flattener = flatten if self.captured.shell else flatten_result
        with quiet():
            values, structure = flattener(call.run(function), (torch.Tensor, float))
        values = _snapshot(values) + _afterwards(call.flatten()[0], copies, given)
        kinds = [(v.dtype, v.device) if isinstance(v, torch.Tensor) else None for v in values]
        return values, (_without_identities(structure), kinds)

    def _outcomes(
        self, forward: Callable[..., Any], whole_model: bool = False
    ) -> list[tuple[list[Any], Any]]:
        whole_model = whole_model or self.captured.shell is not None
        found = []
        for run in self._runs:
            with self.preserved() if whole_model else ir.preserving(self._graphs, self.device):
                found += [self._outcome(forward, call) for call in run]
        return found

    def _whole(
        self,
        forward: Callable[..., Any],
        *,
        low: torch.dtype | None,
        tf32: bool,
        floor: float = 0.0,
        tolerance: float | None = None,
        is_capture: bool = False,
    ) -> Check:
        expected = self._expected
        try:
            got = self._outcomes(forward)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Check("mismatch", detail=f"it raised {type(error).__name__}: {summary(error)}")
        if [kinds for _, kinds in got] != [kinds for _, kinds in expected]:
            return Check("mismatch", detail="its result has another structure, dtype or device")

        floor, margin = max(floor, _floor(self._graphs, low, tf32)), _margin(self._graphs)
        trials = [Trial(ours[0], theirs[0], None) for ours, theirs in zip(got, expected, strict=True)]
        check = judge(trials, floor, tolerance)
        if check.verdict == "mismatch" and tolerance is None:
            for trial, values in zip(trials, self._rounded(low, tf32), strict=True):
                trial.rounded = values
                # Else a graph's own fault would count as noise. But any value passes for an expected NaN.
                if is_capture and math.isfinite(check.error or 0.0):
                    trial.got, trial.expected = trial.expected, trial.got
            check = judge(trials, floor, margin=margin)
            if check.verdict == "mismatch" and not is_capture and self.captured.shell is None:
                # Eager may round just as that reference does, and an engine less.
                for trial, values in zip(trials, self._referred(reference.run_exact), strict=True):
                    trial.rounded = values
                check = judge(trials, floor, margin=margin)
        return check

    def _rounded(self, low: torch.dtype | None, tf32: bool) -> list[list[Any]]:
        run = functools.partial(reference.run_rounded, tf32=tf32, low=low)
        return self._ahead.pop((low, tf32), None) or self._referred(run)

    def _referred(self, run: Callable[..., list[Any]]) -> list[list[Any]]:
        """The numbers of each call, with the graphs run by one of the references."""

        def in_own_types(graph: fx.GraphModule, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
            pairs = zip(_writing_back(run, graph, inputs), ir.value(ir.outputs(graph)), strict=True)
            return [real.to(fake.dtype) if isinstance(real, torch.Tensor) else real for real, fake in pairs]

        with exact_float32():
            return [values for values, _ in self._outcomes(interpreted(self.captured, in_own_types))]


def _margin(graphs: Sequence[fx.GraphModule]) -> int:
    return QUANTISED_MARGIN if any(map(rounds_activations, graphs)) else MARGIN


def _floor(graphs: Sequence[fx.GraphModule], low: torch.dtype | None, tf32: bool) -> float:
    if any(map(rounds_activations, graphs)):
        return FLOORS["quantised"]
    dtypes = {low, *(t.dtype for graph in graphs for node in graph.graph.nodes for t in ir.tensors(node))}
    if dtypes & set(reference.LOW):
        return FLOORS["bf16" if torch.bfloat16 in dtypes else "fp16"]
    products = any(ir.is_product(node) for graph in graphs for node in ir.calls(graph))
    return FLOORS["tf32" if tf32 and products else "fp32"]


def _without_identities(structure: Any) -> Any:
    if not isinstance(structure, tuple):
        return structure
    return (
        type(structure[1].value)
        if structure[:1] == ("opaque",)
        else tuple(map(_without_identities, structure))
    )


def _snapshot(values: Sequence[Any]) -> list[Any]:
    """A result may be the model's own state, which the next call changes."""
    return [value.clone() if isinstance(value, torch.Tensor) else value for value in values]


def _with_writes(function: Run, sample: Sequence[torch.Tensor]) -> list[Any]:
    inputs = [tensor.clone() for tensor in sample]
    return _snapshot(function(inputs)) + _afterwards(inputs, inputs, sample)


def _afterwards(
    arguments: Sequence[torch.Tensor], copies: Sequence[torch.Tensor], given: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """A snapshot of a call's arguments, in which a copy that has not changed is the tensor that was given."""
    pairs = zip(copies, given, strict=True)
    same = {id(copy): one for copy, one in pairs if copy.dtype == one.dtype and torch.equal(copy, one)}
    return [same[id(one)] if id(one) in same else one.clone() for one in arguments]


def _writing_back(
    run: Callable[..., list[Any]], graph: fx.GraphModule, inputs: Sequence[torch.Tensor], **options: Any
) -> list[Any]:
    """Run on float32 copies of half inputs, and pass on what was written to those."""
    wide = [reference.widen(tensor) for tensor in inputs]
    results = run(graph, wide, **options)
    for tensor, copy in zip(inputs, wide, strict=True):
        if copy is not tensor and copy._version:
            tensor.copy_(copy)
    return results


def interpreted(
    capture: Capture, run: Callable[[fx.GraphModule, Sequence[torch.Tensor]], Sequence[Any]]
) -> Callable[..., Any]:
    """The model with each region's captured graph run by `run`."""

    def interpret(region: Region) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            tensors, structure = Call(args, kwargs).flatten()
            for trace in region.traces:
                if not (trace.signature.mismatch(tensors, structure) or trace.signature.broken(tensors)):
                    return unflatten(run(trace.graph, tensors), trace.outputs)
            return region.original(*args, **kwargs)

        return call

    regions = [interpret(region) for region in capture.regions]
    return capture.shell.bind(regions) if capture.shell else regions[0]


def _values_for_positions(
    graph: fx.GraphModule, results: Sequence[Any], ranked: dict[fx.Node, Any]
) -> list[Any]:
    """Results with each output of argmax, top-k and the like replaced by the values that it points at."""
    replaced = list(results)
    for index, (node, result) in enumerate(zip(ir.outputs(graph), results, strict=False)):
        op = node.args[0] if ir.is_getitem(node) else node
        if op not in ranked or (op is not node and node.args[1] != 1) or not ranked[op].ndim:
            continue
        source, axis = ranked[op], ir.arguments(op).get("dim")
        source, axis = (source.flatten(), 0) if axis is None else (source, axis)
        if result.numel() and result.min() >= 0 and result.max() < source.shape[axis]:
            positions = result.reshape(-1) if source.ndim == 1 else result
            replaced[index] = source.gather(
                axis, positions if positions.ndim == source.ndim else positions.unsqueeze(axis)
            )
    return replaced
