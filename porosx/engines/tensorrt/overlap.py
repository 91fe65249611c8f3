"""Guard against races from programmatic dependent launch: kernels that read inputs not yet written.

From Hopper on, TensorRT overlaps each kernel with the end of the last, and trusts it to wait before it reads.
Some kernels of TensorRT-RTX do not. The API cannot turn the overlap off, but a CUDA graph has it as edges.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch

from porosx.cuda import driver, hardware
from porosx.errors import EngineError
from porosx.utils.compat import current_device, is_capturing, raw_stream

_AT_RISK = "porosx: run kernels one after another"
_MAX_SHAPES_TESTED = 64
_TRIALS = 3


def mark_if_at_risk(trt: ModuleType, definition: Any) -> None:
    """A float32 convolution that is fused with an addition is known to read the other operand too soon."""
    layers = [definition.get_layer(index) for index in range(definition.num_layers)]
    kinds = {
        layer.type.name for layer in layers if layer.num_outputs and layer.get_output(0).dtype == trt.float32
    }
    if hasattr(trt, "IRuntimeCache") and "ELEMENTWISE" in kinds and kinds & {"CONVOLUTION", "DECONVOLUTION"}:
        definition.name = _AT_RISK  # The plan keeps it as the engine's name.


class Overlap:
    """Whether one engine's kernels may overlap."""

    def __init__(self, device: torch.device, engine_name: str) -> None:
        self._possible = torch.cuda.get_device_capability(device) >= (9, 0)
        self._tested: set[Hashable] = set()
        self.serial = self._possible and engine_name == _AT_RISK
        if self.serial and (reason := hardware.graph_limit(hardware.driver_version())):
            raise EngineError(f"its kernels must be kept from overlapping, in a graph, but {reason}")

    def test(
        self,
        enqueue: Callable[[], None],
        shapes: Hashable,
        scratch: torch.Tensor,
        outputs: Sequence[torch.Tensor],
    ) -> None:
        """Run a call both ways, and turn `serial` on if the results differ. It writes `outputs`."""
        if (
            self.serial
            or not self._possible
            or shapes in self._tested
            or len(self._tested) >= _MAX_SHAPES_TESTED
        ):
            return
        self._tested.add(shapes)
        try:
            serial, overlapping = (_record(enqueue, serial=way).instantiate() for way in (True, False))
        except EngineError:  # An engine that cannot be recorded cannot be made serial either.
            return

        def results(graph: driver.Graph) -> torch.Tensor:
            scratch.fill_(0xFF)  # NaN, so that a read too soon does not find the last run's right value.
            graph.launch(raw_stream(current_device()))
            return torch.cat([output.reshape(-1).view(torch.uint8) for output in outputs if output.numel()])

        expected = results(serial)
        if not all(torch.equal(results(overlapping), expected) for _ in range(_TRIALS)):
            self.serial = True


def run_serially(enqueue: Callable[[], None]) -> None:
    """Put the kernels on the current stream, or in the graph that it is recording, with no overlap."""
    graph, stream = _record(enqueue, serial=True), raw_stream(current_device())
    if is_capturing():
        graph.join_capture(stream)
    else:
        graph.instantiate().launch(stream)


def _record(enqueue: Callable[[], None], *, serial: bool) -> driver.Graph:
    stream = driver.take_stream(current_device())
    try:
        with torch.cuda.stream(stream):
            return driver.Graph(enqueue, serial=serial)
    finally:
        driver.return_stream(stream)
