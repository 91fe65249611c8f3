"""`torch.compile(model, backend="porosx", options={...})`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from porosx.frontends.backend.counters import hoist_counters
from porosx.frontends.backend.dispatch import GraphDispatcher


def backend(
    graph: fx.GraphModule, example_inputs: Sequence[Any], *, options: Any = None, mode: str | None = None
) -> Callable[..., Any]:
    """The entry point that Dynamo calls for each graph. `options` holds fields of `PorosOptions`.

    The work waits for the first call, where the inputs are real and Dynamo does not wrap porosx's errors.
    `mode` chooses among Inductor's settings, and means nothing here.
    """
    with_counters = hoist_counters(graph)
    return with_counters(GraphDispatcher(graph, example_inputs, options).call)
