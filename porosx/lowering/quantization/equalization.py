"""Level the channels between convolutions, and make up for it in the weights that read them.

ReLU, max pooling and a sum commute with a positive factor, so the graph computes what it did, in floats too.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx

from porosx import ir
from porosx.lowering.quantization.calibration import Calibration
from porosx.lowering.quantization.statistics import UNSTEADY, Ranges
from porosx.passes.editing import aten, same_sizes
from porosx.passes.layers import Layer
from porosx.passes.quantizable import Quantizable

_OUTLYING, _LEVEL = 6, 4
"""Where a channel's peak is so many times the median peak, all are brought down to the second multiple."""
_STRENGTH, _STEADY = 0.75, 0.55
"""The power of its peak that a channel is divided by, from this `steadiness` on. Levelling further costs the
weights more than it gains, and leaves too little room for what calibration has not seen."""
_FLOOR = 0.25
"""Of the median peak. A channel in which calibration saw next to nothing is magnified no further."""


def equalize(layers: Iterable[Quantizable], calibration: Calibration) -> set[str]:
    """Edit the graphs and the statistics. Returns the keys of the layers that now read smoothed values."""
    uses: dict[str, list[Quantizable]] = {}
    by_node = {one.node: one for one in layers if one.is_convolution and one.key in calibration.results}
    for layer in by_node.values():
        uses.setdefault(layer.key, []).append(layer)
    smoothed: set[str] = set()
    done: set[str] = set()
    for key in uses:
        if key in done or not (found := _sharing(key, by_node, uses)):
            continue
        writers, readers = found
        done.update(writers)
        ranges = [
            *(calibration.results[one] for one in writers),
            *(calibration.inputs[one] for one in readers),
        ]
        if (factor := _factor(ranges)) is None:
            continue
        for one in (use for writer in writers for use in uses[writer]):
            weight = one.weight * factor.reshape(-1, *[1] * (one.weight.ndim - 1))
            _set(one, weight, None if one.bias is None else one.bias * factor)
        for one in (use for reader in readers for use in uses[reader]):
            groups = one.window[-1]
            by = factor.reshape(groups, -1).repeat_interleave(len(one.weight) // groups, 0)
            _set(one, one.weight / by.reshape(*by.shape, *[1] * (one.weight.ndim - 2)), one.bias)
        for statistics in ranges:
            statistics.rescale(factor)
        smoothed.update(readers)
    return smoothed


def _factor(ranges: Sequence[Ranges]) -> Tensor | None:
    peaks = torch.stack([one.peaks / one.peaks.max() for one in ranges]).amax(0)
    peaks = peaks / peaks.median()
    if not peaks.isfinite().all():
        return None
    trust = (min(one.steadiness for one in ranges) - UNSTEADY) / (_STEADY - UNSTEADY)
    factor = peaks.clamp(min=_FLOOR) ** -(_STRENGTH * min(max(trust, 0), 1))
    if peaks.max() > _OUTLYING:
        return factor.minimum(_LEVEL / peaks)
    return factor if trust > 0 else None


def _sharing(
    key: str, layers: dict[fx.Node, Quantizable], uses: dict[str, list[Quantizable]]
) -> tuple[list[str], list[str]] | None:
    """The layers that write the same channels as one, and those that read them, if nothing else does."""
    writers: dict[str, None] = {}
    readers: dict[str, None] = {}
    due, seen = [uses[key][0].node], set()
    while due:
        if (node := due.pop()) in seen:
            continue
        seen.add(node)
        if writer := layers.get(node):
            writers[writer.key] = None
            due += [one.node for one in uses[writer.key]]
        elif _commutes(node):
            due += filter(ir.tensors, node.all_input_nodes)
        else:
            return None
        for user in (user for user in node.users if ir.op_name(user) != "aten::sym_size"):
            if reader := layers.get(user):
                readers[reader.key] = None
            due += [one.input for one in uses[reader.key]] if reader else [user]
    return list(writers), list(readers)


def _commutes(node: fx.Node) -> bool:
    if node.target is aten.add.Tensor:
        shape = node.meta["val"].shape
        return all(
            isinstance(one, fx.Node) and ir.tensors(one) and same_sizes(one.meta["val"].shape, shape)
            for one in node.args[:2]
        )
    # A pool of one axis more would take the channels for its first.
    pools = (
        [f"aten::max_pool{one.ndim - 2}d" for one in ir.tensors(node)] if node.op == "call_function" else []
    )
    return bool(pools) and ir.op_name(node) in ("aten::relu", *pools)


def _set(layer: Quantizable, weight: Tensor, bias: Tensor | None) -> None:
    Layer(layer.node, ir.arguments(layer.node)).set(weight, bias)
