"""Build a layer alone, to see that its kernel is exact and faster than the one that it would replace."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.cuda.timing import least_seconds, measure
from porosx.engines import Engine
from porosx.ir.fake_tensors import fake_of
from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR
from porosx.lowering.build import GraphSegment, build_segment
from porosx.passes.editing import aten
from porosx.passes.quantizable import Quantizable
from porosx.passes.quantize import Recipe
from porosx.process import timing
from porosx.verify.measure import relative_error

KERNEL_BOUND = 2e-3
"""One layer may differ from its reference only where a value lies on the edge between two steps."""
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 40


def race(
    work: Sequence[Callable[[], Any]],
    device: torch.device,
    seconds: float,
    around: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> list[float]:
    """The least time of each, over turns that take about `seconds` together."""
    best, spent = [math.inf] * len(work), 0.0
    for number in range(_MOST_ROUNDS):
        for index, function in enumerate(work):
            with around(), timing():
                taken = least_seconds(lambda function=function: function, device, 1, 1.0)  # type: ignore[misc]
            best[index], spent = min(best[index], taken), spent + taken
        if number + 1 >= _LEAST_ROUNDS and spent > seconds:
            break
    return best


class LayerTimer:
    """Layers of the same sizes are built and timed once."""

    def __init__(self, engine: Engine, one_row: bool) -> None:
        """With `one_row`, a linear layer is timed as decoding runs it."""
        self._engine, self._one_row = engine, one_row
        self._known: dict[Hashable, Sequence[float] | str] = {}

    def seconds(self, layer: Quantizable, recipe: Recipe) -> Sequence[float] | str:
        """As it is and with the recipe; or why the engine cannot run that."""
        shapes = ir.shape_range(layer.input)
        if shapes is None or 0 in shapes.opt:
            return "its input is empty, or has a size with no bound"
        shape = (1, shapes.opt[-1]) if self._one_row else shapes.opt
        key = (shape, recipe.weight.shape, repr(layer.window), recipe.input.scaling)
        if key not in self._known:
            self._known[key] = self._measure(layer, recipe, shape)
        return self._known[key]

    def _measure(self, layer: Quantizable, recipe: Recipe, shape: Sequence[int]) -> Sequence[float] | str:
        engine, rounding = self._engine, recipe.input
        noise = torch.randn(
            shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        x = (noise * rounding.scale * rounding.top / 4).to(engine.device, layer.node.meta["val"].dtype)
        wide = [None if one is None else one.to(x.dtype).contiguous() for one in (layer.weight, layer.bias)]
        narrow = [recipe.weight, recipe.weight_scale, recipe.bias_for(rounding), *rounding, *layer.window]
        convolution = getattr(aten, f"conv{recipe.weight.ndim - 2}d", None)
        steps = [
            [(convolution.default if convolution else aten.linear.default, *wide, *layer.window)],
            [
                (CONV if convolution else LINEAR, *narrow),
                *([(FAKE_QUANTIZE, *recipe.output)] if recipe.output else []),
            ],
        ]
        graphs, sessions = [_chain(x, one) for one in steps], []
        for graph in graphs:
            refusal = next(filter(None, map(engine.supports, ir.calls(graph))), None)
            built = refusal or build_segment(GraphSegment(graph, lambda: [[x]], None), engine, None)
            if isinstance(built, str):
                return built
            sessions.append(built.executable.session())
        error = relative_error(sessions[1]([x])[0], ir.execute(graphs[1], [x])[0])
        if error > max(KERNEL_BOUND, 2 * torch.finfo(engine.options.compute_dtype or x.dtype).eps):
            return f"{engine.name}'s 8-bit kernel differs from its reference by {error:.2g}"
        work, device = [functools.partial(one, [x]) for one in sessions], engine.device
        return measure(work, device, replayed=True) if device.type == "cuda" else race(work, device, 0.05)


def _chain(x: torch.Tensor, steps: Sequence[Sequence[Any]]) -> fx.GraphModule:
    """Each step is an op, and its arguments after the first."""
    graph = fx.GraphModule(torch.nn.Module(), fx.Graph())
    node = graph.graph.placeholder("x")
    node.meta["val"] = fake_of(ir.fake_mode(graph), x)
    for op, *rest in steps:
        given = [ir.add_constant(graph, one) if isinstance(one, torch.Tensor) else one for one in rest]
        node = ir.add_call(graph, op, node, *given)
    graph.graph.output((node,))
    return graph
