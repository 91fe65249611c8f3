"""`layer(fake_quantize(x), weight)` → the layer in 8 bits, for a model from quantisation-aware training.

Valid where each output channel's weights are whole multiples of a step. They stay so when a batch norm is
folded into them, so the step is read from the weights and not from their quantiser.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.ir.quantization import FAKE_QUANTIZE, LINEAR, Rounding, rounding_of
from porosx.passes.editing import PERMUTES, RESHAPES, add_like, aten, drop_constants, names, replace, source
from porosx.passes.fold_batch_norm import fold_batch_norm
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory
from porosx.passes.quantizable import find_layers
from porosx.passes.quantize import POOLS, LayerWriter, Recipe

_KEEP_STEPS = RESHAPES | PERMUTES | POOLS | names("relu contiguous clone slice select")
_SAMPLED = 64
_OFF_STEP = 1e-3
_LARGEST_BIAS = 2.0**30


def fuse_quantizers(graph: fx.GraphModule, context: PassContext) -> None:
    if not any(node.target in (FAKE_QUANTIZE, LINEAR) for node in ir.calls(graph)):
        return
    if isinstance(kernels := context.kernels("int8"), str):
        return
    if kernels.weight_top < 127:
        for node in graph.graph.find_nodes(op="call_function", target=LINEAR):
            _split(graph, node)
    fold_batch_norm(graph, context)  # Training puts scales before it, which have only now been folded.
    memory, writer = Memory(graph), LayerWriter(graph)
    for layer in find_layers(graph):
        rounding = None if layer.obstacle else _rounding(layer.input, memory)
        if rounding is None or (scale := _step(layer.weight.flatten(1))) is None:
            continue
        scale = scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
        steps, bias, top = (layer.weight / scale).round(), layer.bias, kernels.weight_top
        fits = bias is None or bool((bias.abs() / scale.flatten() < _LARGEST_BIAS * rounding.scale).all())
        if fits and steps.max() <= top and steps.min() >= -top - (top == 127):
            writer.write(layer, Recipe(steps.to(torch.int8).contiguous(), scale, bias, rounding), rounding)


def _split(graph: fx.GraphModule, node: fx.Node) -> None:
    """A layer from `quantize_dynamic` as the sum of two in 7 bits, for kernels whose sums would overflow."""
    x, weight, scale, bias, *rounding = cast(Any, node.args)
    half = ir.attribute(weight) // 2
    with graph.graph.inserting_before(node):
        halves = [
            add_like(graph, node, LINEAR, x, ir.add_constant(graph, one), scale, offset, *rounding)
            for one, offset in ((half, bias), (ir.attribute(weight) - half, None))
        ]
        replace(node, add_like(graph, node, aten.add.Tensor, *halves))
    drop_constants(graph, [weight])


def _rounding(node: fx.Node, memory: Memory) -> Rounding | None:
    """The one that a value has been through, and that would not change it again."""
    while memory.is_plain(node) and ir.op_name(node) in _KEEP_STEPS:
        node = source(node)
    return rounding_of(node) if node.target is FAKE_QUANTIZE and memory.is_plain(node) else None


def _step(rows: Tensor) -> Tensor | None:
    """For each row, a step of which it holds whole multiples up to 128. The finest suits the bias."""
    peaks = rows.abs().amax(1)
    peaks = peaks.where(peaks > 0, peaks.max().clamp(min=1e-15))
    found, some = torch.zeros_like(peaks), rows[:, :: -(-rows.shape[1] // _SAMPLED)]

    def is_whole(values: Tensor, step: Tensor) -> Tensor:
        steps = values / step[:, None]
        return (steps - steps.round()).abs().amax(1) < _OFF_STEP

    for count in (*range(127, 0, -1), 128):
        open_rows = (is_whole(some, peaks / count) & (found == 0)).nonzero().flatten()
        step = peaks[open_rows] / count
        found[open_rows] = step * is_whole(rows[open_rows], step)
        if found.all():
            return found
    return None
