"""What the examples run in a model with control flow: each graph how often, and what work in the shell.

Neither can be read from the graphs, and a report without them credits engines that no call reaches.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from porosx import ir
from porosx.calls.signature import Call, Examples
from porosx.ir.captured import Capture, Region
from porosx.lowering.lowerer import Lowered
from porosx.process import force_eager, quiet, with_tensors
from porosx.report.flops import flops_of_call
from porosx.report.records import Op
from porosx.utils.compat import TorchDispatchMode, disable_current_modes


def weigh_by_usage(
    capture: Capture,
    groups: Sequence[Examples],
    preserved: Callable[[], AbstractContextManager[Any]],
    shell_ops: Sequence[Op],
    lowered: Sequence[Sequence[Lowered]],
) -> None:
    """Make the ops' FLOPs those of each group's last example, and mark the segments that no example runs."""
    graphs = {(r, t): one for r, region in enumerate(lowered) for t, one in enumerate(region)}
    runs: Counter[tuple[int, int]] = Counter()
    complete = True
    for group in groups:
        usage = _Usage(capture, group.calls[-1], preserved)
        _attribute(usage.flops, shell_ops)
        runs += usage.runs
        complete &= usage.complete
    if not complete:
        return
    reached = set(runs)
    for call in (call for group in groups for call in group.calls[:-1]):
        if len(reached) < len(graphs):
            reached.update(_Usage(capture, call, preserved).runs)
    for key, one in graphs.items():
        for segment in one.segments:
            segment.reached = key in reached
            for op in segment.details:
                op.flops *= runs[key]


def _attribute(flops: dict[str, list[int]], ops: Sequence[Op]) -> None:
    """TorchScript does not say which node is running, so its ops are told apart by name and order."""
    opaque = [op for op in ops if op.name in ("prim::PythonOp", "prim::CallMethod")]
    for name, counts in flops.items():
        alike = [op for op in ops if op.name == name] or opaque or ops[:1]
        for index, op in enumerate(alike):
            op.flops += counts[index] if len(counts) == len(alike) else sum(counts) // len(alike)


class _Usage(TorchDispatchMode):
    """One call of the shell, with each region run by PyTorch."""

    supports_higher_order_operators = True

    def __init__(
        self, capture: Capture, call: Call, preserved: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        assert capture.shell is not None
        self.runs: Counter[tuple[int, int]] = Counter()
        self.flops: dict[str, list[int]] = defaultdict(list)
        self.complete = True
        forward = capture.shell.bind(
            [functools.partial(self._run_region, *one) for one in enumerate(capture.regions)]
        )
        call = call.clone()
        # Below autograd ops arrive as the model names them, such as `lstm`, not as its gates.
        with preserved(), quiet(), force_eager():
            try:
                with torch._C._AutoDispatchBelowAutograd(), self:
                    call.run(forward)
            except Exception:  # A model that takes gradients cannot run so, and is counted up to there.
                self.complete = False

    def _run_region(self, index: int, region: Region, /, *args: Any, **kwargs: Any) -> Any:
        with disable_current_modes():
            given = Call(args, kwargs).flatten()
            for variant, trace in enumerate(region.traces):
                if trace.signature.mismatch(*given) is None:
                    self.runs[index, variant] += 1
                    return region.original(*args, **kwargs)
        return region.original(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*with_tensors(op, args), **(kwargs or {}))
        if isinstance(op, ir.OpOverload) and (count := flops_of_call(op, args, kwargs or {}, result)):
            self.flops[ir.out_of_place(op._schema.name)].append(count)
        return result
