"""Keep the meaning of finite attention masks in 16 bits. `lower_precision` uses this.

A mask such as `finfo.min` or -1e4 only has to be very negative while a row has an open key. In a row with
none its size decides the answer: in float32 -1e4 leaves the scores as they are, and -1e9 rounds them away.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes import precision_rules as rules
from porosx.passes.editing import aten, judge_peaks, names, operands, replace, static
from porosx.passes.memory import Memory

_LARGE = 256.0
"""Beside a larger number, float16 keeps too few of a score's digits."""
_ABSORBING = 2.0**26
"""Beside a larger number, float32 keeps none of an ordinary score's digits."""
_LOWEST = torch.finfo(torch.float32).min

_SOFTMAXES = names("softmax _softmax _safe_softmax log_softmax _log_softmax")
_SUMS = names("add sub rsub baddbmm")
_CARRIERS = rules.CARRY_MASKS | names("div neg to _to_copy type_as clamp clamp_min dropout")


def prepare_masks(graph: fx.GraphModule) -> list[fx.Node]:
    """attention(q, k, v, mask) → attention(q * factor, k, v, mask - the greatest of its row).

    The factor is 0 in the rows whose scores float32 would round away, and else 1. The factors are returned.
    """
    for node in masked_scores(graph):
        if node.target is aten.baddbmm.default and not node.meta.get("keep"):
            _split_product(graph, node)
    memory, large = Memory(graph), _LargeValues()
    prepared: dict[tuple[fx.Node, bool], tuple[fx.Node, fx.Node]] = {}
    for node in ir.calls(graph):
        mask = _mask_of(node)
        if (
            mask not in large
            or not _is_float32(mask)
            or node.meta.get("keep")
            or ir.arguments(node)["is_causal"]
        ):
            continue
        if not mask.meta["val"].ndim or (ir.is_constant(mask) and _all_rows_open(ir.attribute(mask))):
            continue
        key = mask, _drops_lowest_rows(node)
        with graph.graph.inserting_before(node):
            if key not in prepared or not memory.is_plain(mask):
                prepared[key] = _prepare(graph, *key)
            shifted, factor = prepared[key]
            node.update_arg(0, ir.add_call(graph, aten.mul.Tensor, node.args[0], factor))
        if "attn_mask" in node.kwargs:
            node.update_kwarg("attn_mask", shifted)
        else:
            node.update_arg(3, shifted)
        if ir.is_constant(mask) and not mask.users:
            graph.graph.erase_node(mask)
    return [factor for _, factor in prepared.values()]


def masked_scores(graph: fx.GraphModule) -> list[fx.Node]:
    """The ops from the addition of what may be a large mask to the softmax. They have to be float32.

    The examples cannot tell which these are, since they may mask nothing.
    """
    leading: set[fx.Node] = set()
    for node in reversed(graph.graph.nodes):
        name = _name(node)
        if name in _SOFTMAXES or (node in leading and name in _CARRIERS):
            leading.update(node.all_input_nodes)
        elif mask := _mask_of(node):
            leading.add(mask)
    large = _LargeValues()
    found: dict[fx.Node, None] = {}
    for node in ir.calls(graph):
        if node in leading and _is_float32(node):
            terms = node.all_input_nodes[:1] if _name(node) == "aten::baddbmm" else node.all_input_nodes
            adds_mask = _name(node) in _SUMS and any(term in large for term in terms)
            if adds_mask or (_name(node) in _CARRIERS and any(term in found for term in terms)):
                found[node] = None
    return list(found)


def _name(node: fx.Node) -> str:
    return ir.op_name(node) if node.op == "call_function" else ""


def _is_float32(node: fx.Node) -> bool:
    return any(tensor.dtype == torch.float32 for tensor in ir.tensors(node))


def _is_float(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() for tensor in ir.tensors(node))


def _mask_of(node: fx.Node) -> Any:
    return ir.arguments(node)["attn_mask"] if _name(node) == rules.ATTENTION else None


class _LargeValues:
    """The values that may hold large finite numbers: what is made of inputs or such constants."""

    def __init__(self) -> None:
        self._known: dict[fx.Node, bool] = {}

    def __contains__(self, node: fx.Node | None) -> bool:
        if node is None:
            return False
        pending = [node]
        while pending:  # A residual stream is too deep for recursion.
            sources = self._sources(pending[-1])
            if missing := [source for source in sources if source not in self._known]:
                pending += missing
            elif (one := pending.pop()) not in self._known:
                self._known[one] = any(self._known[source] for source in sources) or self._is_large(one)
        return self._known[node]

    @staticmethod
    def _sources(node: fx.Node) -> list[fx.Node]:
        carries = _name(node) in _CARRIERS or ir.is_getitem(node)
        return node.all_input_nodes if carries and _is_float(node) else []

    @staticmethod
    def _is_large(node: fx.Node) -> bool:
        if not _is_float(node):
            return False
        if ir.is_constant(node):
            return _has_large(ir.attribute(node).to_dense().float())
        if not aliasing.is_aten(node):
            return not ir.is_getitem(node)
        return _name(node) != "aten::div" and any(_LARGE <= abs(one) < math.inf for one in operands(node))


def _all_rows_open(mask: torch.Tensor) -> bool:
    """Rows of -inf count as open: that means the same in every type."""
    return not mask.numel() or not _has_large(mask.amax(-1))


def _has_large(tensor: torch.Tensor) -> bool:
    return judge_peaks(lambda peak: peak >= _LARGE, [tensor])[0]


def _drops_lowest_rows(node: fx.Node) -> bool:
    """Whether PyTorch gives this attention zeros for a row of `finfo.min`, rather than the values' mean.

    Some of its GPU kernels scale the masked scores by log2(e), which takes that number to -inf.
    """
    given = ir.arguments(node)
    fakes = [given[name].meta["val"] for name in ("query", "key", "value")]

    def small(fake: torch.Tensor) -> torch.Tensor:
        sizes = [*([1] * (fake.ndim - 3)), *fake.shape[-3:-2], 8, fake.shape[-1]]
        return torch.ones([static(size) or 8 for size in sizes], dtype=torch.float32, device=fake.device)

    if not fakes[0].is_cuda or node.meta.get("hand_written"):
        return False
    mask = torch.full((8, 8), _LOWEST, dtype=torch.float32, device=fakes[0].device)
    try:
        result = aten.scaled_dot_product_attention(*map(small, fakes), mask, enable_gqa=given["enable_gqa"])
    except RuntimeError:  # The stand-ins for dynamic sizes do not fit together.
        return False
    return not result.any()


def _prepare(graph: fx.GraphModule, mask: fx.Node, drops_lowest: bool) -> tuple[fx.Node, fx.Node]:
    if not ir.is_constant(mask):
        return _shifted(functools.partial(ir.add_call, graph), mask, drops_lowest)
    shifted, factor = _shifted(
        lambda op, *args, **kwargs: op(*args, **kwargs), ir.attribute(mask), drops_lowest
    )
    return ir.add_constant(graph, shifted), ir.add_constant(graph, factor)


def _shifted(call: Callable[..., Any], mask: Any, drops_lowest: bool) -> tuple[Any, Any]:
    top = call(aten.amax.default, mask, [-1], True)
    factor = call(aten._to_copy.default, call(aten.gt.Scalar, top, -_ABSORBING), dtype=torch.float32)
    shifted = call(aten.sub.Tensor, mask, call(aten.clamp.default, top, _LOWEST))  # A row of -inf stays one.
    if drops_lowest:
        dropped = call(aten.lt.Scalar, top, _LOWEST * math.log(2))
        shifted = call(aten.masked_fill.Scalar, shifted, dropped, -math.inf)
    return shifted, factor


def _split_product(graph: fx.GraphModule, node: fx.Node) -> None:
    """baddbmm(mask, a, b) → mask + bmm(a, b), so that the product can still run in 16 bits."""
    mask, first, second, beta, alpha = ir.arguments(node).values()
    if beta == 1:
        with graph.graph.inserting_before(node):
            scores = ir.add_call(graph, aten.bmm.default, first, second, like=node)
            if alpha != 1:
                scores = ir.add_call(graph, aten.mul.Tensor, scores, alpha, like=node)
            replace(node, ir.add_call(graph, aten.add.Tensor, scores, mask, like=node))
