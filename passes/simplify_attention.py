"""A constant mask of `scaled_dot_product_attention` → none, `is_causal`, or folded; repeated heads → GQA.

A mask goes where it hides nothing, or exactly the later keys. Kernels then skip what they would have masked.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.editing import aten, names, same_sizes, set_arguments, source
from porosx.passes.manager import PassContext

_MAX_ELEMENTS, _MAX_FOLDED, _MAX_OPS = 1 << 28, 1 << 22, 64
_RESHAPES = names("reshape view _unsafe_view flatten")


def simplify_attention(graph: fx.GraphModule, context: PassContext) -> None:
    masks: dict[fx.Node, torch.Tensor | None] = {}
    folded: dict[fx.Node, fx.Node] = {}
    for node in graph.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        given = ir.arguments(node)
        query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
        if node.meta.get("keep") or not all(ir.is_static(one.meta["val"]) for one in (query, key, value)):
            continue
        if mask is not None and not given["is_causal"]:
            if mask not in masks:
                masks[mask] = open_keys(mask, only_masks=True)
            _drop_mask(node, masks[mask], ir.value(query).shape[-2], ir.value(key).shape[-2])
            if (mask := ir.arguments(node)["attn_mask"]) and not ir.is_constant(mask):
                folded[mask] = folded.get(mask) or _folded(graph, mask)
                set_arguments(node, attn_mask=folded[mask])
        shared = [before_repeating(one) for one in (key, value)]
        if all(shared) and len({ir.value(one).shape[1] for one in shared}) == 1:
            set_arguments(node, key=shared[0], value=shared[1], enable_gqa=True)


def _drop_mask(node: fx.Node, seen: torch.Tensor | None, queries: int, keys: int) -> None:
    if seen is None:
        return
    if seen.all():
        set_arguments(node, attn_mask=None)
    elif (
        queries == keys
        and (seen == torch.ones(keys, keys, dtype=torch.bool, device=seen.device).tril()).all()
    ):
        set_arguments(node, attn_mask=None, is_causal=True)


def _folded(graph: fx.GraphModule, mask: fx.Node) -> fx.Node:
    """As a constant, if it depends on no input and is small without its repeats along the leading axes."""
    if (value := evaluate(mask)) is None:
        return mask
    for axis in range(value.ndim - 1):
        first = value.narrow(axis, 0, min(1, value.shape[axis]))
        value = first if torch.equal(value, first.expand_as(value)) else value
    if value.numel() > _MAX_FOLDED:
        return mask
    with graph.graph.inserting_before(mask):
        return ir.add_constant(graph, value.clone(memory_format=torch.contiguous_format))


def open_keys(mask: fx.Node | None, *, only_masks: bool = False) -> torch.Tensor | None:
    """Where a mask that depends on no input lets a query see a key. `only_masks` refuses one with a bias."""
    value = None if mask is None else evaluate(mask)
    if value is None or value.dtype == torch.bool:
        return value
    # Beside a key with no bias, the least number of its type weighs exactly nothing.
    hidden = (value == -torch.inf) | (
        (value <= torch.finfo(value.dtype).min) & (value == 0).any(-1, keepdim=True)
    )
    return None if only_masks and not (hidden | (value == 0)).all() else ~hidden


def evaluate(last: fx.Node) -> torch.Tensor | None:
    """The value of a node that constant folding has left, since it is large."""
    needed, pending = {last}, [last]
    while pending:
        node = pending.pop()
        pure = aliasing.is_aten(node) and not aliasing.has_effect(node) and not aliasing.is_random(node)
        small = all(ir.is_static(one) and one.numel() <= _MAX_ELEMENTS for one in ir.tensors(node))
        written = any(aliasing.written(user) for user in node.users)
        if not (pure or ir.is_constant(node)) or not small or written or len(needed) > _MAX_OPS:
            return None
        pending += set(node.all_input_nodes) - needed
        needed.update(node.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    with contextlib.suppress(RuntimeError):
        for node in sorted(needed):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = ir.attribute(node) if ir.is_constant(node) else node.target(*args, **kwargs)  # type: ignore[operator]
    return values.get(last)


def before_repeating(node: fx.Node) -> fx.Node | None:
    """The tensor whose heads `x[:, :, None].expand(...).reshape(...)` repeats."""
    if ir.op_name(node) not in _RESHAPES or ir.op_name(expanded := source(node)) != "aten::expand":
        return None
    if (inner := source(expanded)).target is not aten.unsqueeze.default:
        return None
    before, spread, wide, after = (ir.value(one).shape for one in (source(inner), inner, expanded, node))
    if len(before) != 4 or not same_sizes(spread, (*before[:2], 1, *before[2:])) or len(wide) != 5:
        return None
    repeats = same_sizes(wide, (*before[:2], wide[2], *before[2:]))
    merges = same_sizes(after, (before[0], before[1] * wide[2], *before[2:]))
    return source(inner) if repeats and merges else None
