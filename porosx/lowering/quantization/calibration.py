"""Run the graphs on a stream of calls: most give statistics, and a few are held out to judge by."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import xxhash
from torch import fx

from porosx import ir
from porosx.calls.signature import Call
from porosx.calls.structure import flatten_result
from porosx.errors import InputError, summary
from porosx.ir.aliasing import as_bytes
from porosx.ir.captured import Capture
from porosx.lowering.quantization.statistics import Inputs, Ranges
from porosx.passes.editing import aten, same_sizes
from porosx.passes.quantizable import Quantizable, after_clamp, find_layers
from porosx.process import quiet
from porosx.utils.compat import disable_current_modes
from porosx.verify.checks import interpreted

Step = Callable[[fx.Node, Any, Any], Any]
HELD_CALLS, HELD_BYTES = 32, 1 << 28
"""The most that is held out, results included."""
_FIRST_STRIDE = 4
_SOME_CALLS = 4


class Graphs:
    """A model's graphs after the passes, run op by op in PyTorch."""

    def __init__(self, capture: Capture, preserved: Callable[[], AbstractContextManager[Any]]) -> None:
        self.capture, self.preserved = capture, preserved
        self.graphs = [trace.graph for region in capture.regions for trace in region.traces]
        self.layers = {layer.node: layer for graph in self.graphs for layer in find_layers(graph)}

    def keeping_state(self) -> AbstractContextManager[Any]:
        """Quicker than `preserved` where only graphs run."""
        return self.preserved() if self.capture.shell else ir.preserving(self.graphs, torch.device("cpu"))

    def run(self, call: Call, step: Step | None = None) -> list[torch.Tensor]:
        with self.keeping_state():
            return results_of(interpreted(self.capture, functools.partial(ir.execute, step=step)), call)


def results_of(function: Callable[..., Any], call: Call) -> list[torch.Tensor]:
    """The tensors that a call returns, and those of its arguments that it writes to."""
    call = call.clone()
    with quiet():
        found = flatten_result(call.run(function), (torch.Tensor,))[0]
    return [tensor.clone() for tensor in [*found, *(one for one in call.flatten()[0] if one._version)]]


class Calibration:
    """Statistics by the layers' keys: of what each reads, and of a convolution's result after its ReLU."""

    def __init__(self, graphs: Graphs, layers: Sequence[Quantizable]) -> None:
        """`layers` are those to gather statistics for. With none, every call is held out."""
        self._graphs, self._layers = graphs, {layer.node: layer for layer in layers}
        self._ends: dict[fx.Node, list[Quantizable]] = {}
        for layer in (layer for layer in layers if layer.is_convolution):
            self._ends.setdefault(_residual_sum(layer.node) or after_clamp(layer.node), []).append(layer)
        self.inputs: dict[str, Inputs] = {}
        self.results: dict[str, Ranges] = {}
        self.some: list[Call] = []
        """The first few of the calls that gave statistics."""
        self.held: list[Call] = []
        self.count = 0
        """Of the calls that gave statistics."""
        self.digest = xxhash.xxh3_128()

    def stream(self, calls: Iterable[Call]) -> None:
        """Every fourth call is held out. If too many, every other goes back, and the gap doubles."""
        stride, room = _FIRST_STRIDE if self._layers else 1, 0
        for number, call in enumerate(calls):
            if not all(bool(one.isfinite().all()) for one in call.flatten()[0] if not _may_be_mask(one)):
                raise InputError(f"call {number} of the calibration data holds NaN or infinity")
            if (number - 1) % stride if self._layers else number % stride:
                self.add(call)
                continue
            self.hold(call)
            room = room or self._room_for(call)
            if len(self.held) > room:
                self.held, returned, stride = self.held[::2], self.held[1::2], 2 * stride
                for one in returned:
                    self.add(one)

    def hold(self, call: Call) -> None:
        self.held.append(call)
        self._note(call, b"held")

    def add(self, call: Call) -> None:
        if self._layers:
            self._note(call, b"seen")
            self._run(call, self._observe)
            self.count, size = self.count + 1, sum(tensor.nbytes for tensor in call.flatten()[0])
            if len(self.some) < _SOME_CALLS and len(self.some) * size < HELD_BYTES // _SOME_CALLS:
                self.some.append(call)

    def _run(self, call: Call, step: Step | None = None) -> list[torch.Tensor]:
        try:
            with disable_current_modes():  # The one that gives the data its random numbers is slow.
                return self._graphs.run(call, step)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(f"the model fails on the calibration data: {summary(error)}") from error

    def _room_for(self, call: Call) -> int:
        size = sum(tensor.nbytes for tensor in [*call.flatten()[0], *self._run(call)])
        return min(max(HELD_BYTES // max(size, 1), 2), HELD_CALLS)

    def _note(self, call: Call, role: bytes) -> None:
        tensors, structure = call.flatten()
        self.digest.update(role + repr((structure, [tensor.shape for tensor in tensors])).encode())
        for tensor in tensors:
            self.digest.update(as_bytes(tensor.cpu()).numpy().data)

    def _observe(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if (layer := self._layers.get(node)) and (given := layer.input_among(args, kwargs)).numel():
            if layer.key not in self.inputs:
                self.inputs[layer.key] = Inputs(layer)
            self.inputs[layer.key].add(given)
        result = node.target(*args, **kwargs)  # type: ignore[operator]
        for layer in self._ends.get(node, ()) if node in self._ends and result.numel() else ():
            value = result
            if node.target is aten.add.Tensor:  # What is lower than this, the ReLU makes 0 all the same.
                own, other = args if node.args[0] is layer.node else args[::-1]
                value = own.maximum(-other.relu())
            self.results.setdefault(layer.key, Ranges(True)).add(value)
        return result


def _residual_sum(node: fx.Node) -> fx.Node | None:
    """The sum that alone reads a value, if a ReLU alone reads that."""
    user = next(iter(node.users), node)
    if len(node.users) != 1 or user.target is not aten.add.Tensor or user.kwargs or len(user.args) != 2:
        return None
    alike = len(user.all_input_nodes) == 2 and all(
        ir.tensors(one) and same_sizes(one.meta["val"].shape, node.meta["val"].shape)
        for one in user.all_input_nodes
    )
    return user if alike and ir.op_name(after_clamp(user)) == "aten::relu" else None


def _may_be_mask(tensor: torch.Tensor) -> bool:
    """An additive mask holds minus infinity."""
    return not tensor.is_floating_point() or bool((tensor < torch.inf).all())
