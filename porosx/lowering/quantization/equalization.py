"""Shrink the outlying channels between convolutions, and make up for it in the weights that read them.

ReLU and max pooling commute with a positive factor, so the graph computes what it did, in floats too.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from porosx import ir
from porosx.lowering.quantization.calibration import Calibration
from porosx.passes.layers import Layer
from porosx.passes.quantizable import Quantizable

_OUTLYING, _LEVEL = 6, 4
"""Where a channel's peak is so many times the median peak, all are brought down to the second multiple.
Levelling them further leaves too little room for what calibration has not seen."""


def equalize(layers: Iterable[Quantizable], calibration: Calibration) -> set[str]:
    """Edit the graphs and the statistics. Returns the keys of the layers that now read smoothed values."""
    uses: dict[str, list[Quantizable]] = {}
    by_node = {one.node: one for one in layers if one.is_convolution and one.key in calibration.results}
    for layer in by_node.values():
        uses.setdefault(layer.key, []).append(layer)
    smoothed: set[str] = set()
    for key, writers in uses.items():
        peaks = calibration.results[key].peaks
        found = [_readers(writer.node, by_node) for writer in writers]
        if not all(found) or not 0 < _OUTLYING * peaks.median() < peaks.max() < torch.inf:
            continue
        readers = {reader for some in found for reader in some}
        if key in {one.key for one in readers} or any(set(uses[one.key]) - readers for one in readers):
            continue
        factor = (_LEVEL * peaks.median() / peaks).clamp(max=1)
        for one in writers:
            weight = one.weight * factor.reshape(-1, *[1] * (one.weight.ndim - 1))
            _set(one, weight, None if one.bias is None else one.bias * factor)
        for one in readers:
            groups = one.window[-1]
            by = factor.reshape(groups, -1).repeat_interleave(len(one.weight) // groups, 0)
            _set(one, one.weight / by.reshape(*by.shape, *[1] * (one.weight.ndim - 2)), one.bias)
        calibration.results[key].rescale(factor)
        for reader in {one.key for one in readers}:
            calibration.inputs[reader].rescale(factor)
            smoothed.add(reader)
    return smoothed


def _readers(node: fx.Node, layers: dict[fx.Node, Quantizable]) -> list[Quantizable]:
    """The convolutions that read a value, or none if anything else does."""
    found = []
    for user in (user for user in node.users if ir.op_name(user) != "aten::sym_size"):
        # A pool of one axis more would take the channels for its first.
        pool = f"aten::max_pool{node.meta['val'].ndim - 2}d"
        passes_on = ir.op_name(user) in ("aten::relu", pool)
        some = [layers[user]] if user in layers else _readers(user, layers) if passes_on else []
        if not some:
            return []
        found += some
    return found


def _set(layer: Quantizable, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    Layer(layer.node, ir.arguments(layer.node)).set(weight, bias)
