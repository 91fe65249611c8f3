"""Hand-written attention → `scaled_dot_product_attention` with one mask.

Valid where only scales, biases, one `masked_fill`, casts and reshapes of the leading axes lie between the
two products, and nothing else reads the scores. A row whose biases are all -inf gives zeros, not NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import aten, is_lowered_in_fp16, names, replace, same_sizes, source, static
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory
from porosx.passes.products import Product, product_of
from porosx.passes.simplify_attention import evaluate

_SOFTMAXES = names("softmax _softmax _safe_softmax")
_CASTS = names("to _to_copy type_as")
_HIDDEN = -1e4
"""A score that is filled with this or less weighs nothing beside an ordinary one."""
Add = Callable[..., fx.Node]


class _Term(NamedTuple):
    """A bias, or with `fill` the mask of a `masked_fill`."""

    operand: fx.Node
    scale: float
    shape: torch.Size
    fill: float | None = None


@dataclass
class _Scores:
    product: Product
    scale: float
    terms: list[_Term]
    rows: fx.Node | None
    """A factor for each query, or for each head."""


def fuse_attention(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if not (values := product_of(node)) or not memory.is_free(node) or values.added is not None:
            continue
        softmax = values.left
        while _is_private(softmax, memory) and _only_regroups(softmax):
            softmax = source(softmax)
        if ir.op_name(softmax) not in _SOFTMAXES or not _is_private(softmax, memory) or values.left_order:
            continue
        rank = ir.value(softmax).ndim
        if ir.arguments(softmax)["dim"] % rank != rank - 1 or not is_lowered_in_fp16(node, context):
            continue
        scores = _trace(source(softmax), memory)
        if scores and ir.value(scores.product.left).dtype == ir.value(node).dtype:
            add = functools.partial(ir.add_call, graph, like=softmax)
            with graph.graph.inserting_before(node):
                if fused := _fused(graph, add, scores, values, memory):
                    replace(node, fused)


def _is_private(node: fx.Node, memory: Memory) -> bool:
    return len(node.users) == 1 and node.op == "call_function" and memory.is_free(node)


def _only_regroups(node: fx.Node) -> bool:
    """Whether it is a cast between floats, or a static reshape of the leading axes."""
    if ir.op_name(node) not in _CASTS and node.target is not aten.reshape.default:
        return False
    before, after = ir.value(source(node)), ir.value(node)
    if node.target is aten.reshape.default:
        return ir.is_static(before) and before.shape[-2:] == after.shape[-2:]
    return before.is_floating_point() and after.is_floating_point() and before.device == after.device


def _factor(node: fx.Node) -> float | None:
    """The positive number that an op multiplies its tensor by."""
    name = ir.op_name(node)
    if name not in ("aten::mul", "aten::div") or len(node.args) != 2 or node.kwargs:
        return None
    x, number = node.args
    if isinstance(number, fx.Node) and ir.is_constant(number) and not ir.value(number).ndim:
        number = float(ir.attribute(number))
    if not isinstance(number, int | float) or not 0 < number < math.inf or not isinstance(x, fx.Node):
        return None
    return (
        (number if name == "aten::mul" else 1 / number) if ir.value(x).dtype == ir.value(node).dtype else None
    )


def _scales_rows(factors: fx.Node, scores: fx.Node) -> bool:
    product, value = product_of(scores), ir.value(factors)
    if product is None or product.added is not None or not isinstance(value, torch.Tensor):
        return False
    return value.dtype == ir.value(scores).dtype and same_sizes(value.shape[-1:], [1] * bool(value.ndim))


def _trace(node: fx.Node, memory: Memory) -> _Scores | None:
    scale, terms, rows = 1.0, list[_Term](), None
    while _is_private(node, memory) and node.all_input_nodes:
        shape = ir.value(node).shape
        if product := product_of(node):
            if product.added is not None:
                terms.append(_Term(product.added, scale, shape))
            return None if product.result_order else _Scores(product, scale * product.scale, terms, rows)
        before, operand = source(node), node.args[1:2] and node.args[1]
        if not isinstance(ir.value(before), torch.Tensor):
            return None
        if factor := _factor(node):
            scale *= factor
        elif _only_regroups(node):
            pass
        elif not isinstance(operand, fx.Node) or not same_sizes(ir.value(before).shape, shape) or node.kwargs:
            return None
        elif node.target is aten.mul.Tensor and _scales_rows(operand, before):
            rows = operand
        elif node.target is aten.add.Tensor and ir.tensors(operand):
            terms.append(_Term(operand, scale, shape))
        elif node.target is aten.masked_fill.Scalar and isinstance(fill := node.args[2], int | float):
            terms.append(_Term(operand, scale, shape, fill * scale))
        else:
            return None
        node = before
    return None


def _fused(
    graph: fx.GraphModule, add: Add, scores: _Scores, values: Product, memory: Memory
) -> fx.Node | None:
    product, terms = scores.product, scores.terms
    shape, dtype = ir.value(product.node).shape, ir.value(values.node).dtype
    periodic = terms and ir.is_static(ir.value(product.node))
    if periodic and all(term.fill is None and ir.is_constant(term.operand) for term in terms):
        biases = [_periodic(ir.attribute(term.operand), term.shape) * term.scale for term in terms]
        heads = math.lcm(*map(len, biases))
        total = torch.stack([bias.repeat(heads // len(bias), 1, 1) for bias in biases]).sum(0)
        shape = torch.Size([int(math.prod(shape[:-2])) // heads, heads, *shape[-2:]])
        terms = [
            _Term(ir.add_constant(graph, total[None].to(ir.value(values.node).device, dtype)), 1.0, shape)
        ]
    elif (static(product.depth) or 1) % 8 or not _can_merge(terms, dtype):
        return None
    scale, found = scores.scale, []
    query, key, value = (*product.operands(add), values.operands(add)[1])
    if scores.rows is not None:
        query = add(aten.mul.Tensor, query, scores.rows)
    for operand in (query, key):
        while not product.is_permuted and _is_private(operand, memory):
            if factor := _factor(operand):
                scale *= factor
            elif operand.target is not aten.reshape.default or not _only_regroups(operand):
                break
            operand = source(operand)
        found.append(operand)
    query, key = found[0], add(aten.transpose.int, found[1], -2, -1)
    leading = (terms[0].shape if terms else ir.value(query).shape)[:-2] or torch.Size([1])
    grouped = [_by_head(add, one, leading) for one in (query, key, value)]
    if (len(leading) > 2 and terms) or not all(grouped):
        return None
    query, key, value = grouped  # type: ignore[assignment]
    query, mask = _masked(add, query, terms)
    fused = add(aten.scaled_dot_product_attention.default, query, key, value, mask, scale=scale)
    fused.meta["hand_written"] = True
    return values.result_from(add, fused)


def _periodic(bias: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """As [period, queries, keys]: it repeats along the flattened leading axes."""
    while bias.ndim > 2 and bias.shape[0] == 1:
        bias = bias[0]
    sizes = [int(size) for size in shape[-max(bias.ndim, 2) :]]
    return bias.expand(sizes).reshape(-1, *sizes[-2:])


def _can_merge(terms: list[_Term], dtype: torch.dtype) -> bool:
    fills = [term for term in terms if term.fill is not None]
    if len(fills) > 1 or not all(same_sizes(term.shape, terms[0].shape) for term in terms):
        return False
    if any(term.fill is None and ir.value(term.operand).dtype != dtype for term in terms):
        return False
    # In a row with no open key, a finite fill leaves the biases that follow it.
    return all(
        one.fill == -math.inf or (one.fill <= _HIDDEN and (len(terms) == 1 or _opens_each_row(one.operand)))  # type: ignore[operator]
        for one in fills
    )


def _opens_each_row(closed: fx.Node) -> bool:
    value = evaluate(closed)
    return value is not None and not value.all(-1).any()


def _by_head(add: Add, node: fx.Node, leading: torch.Size) -> fx.Node | None:
    """As [batch, heads, rows, columns]."""
    value = ir.value(node)
    if same_sizes(value.shape[:-2], leading) and len(leading) < 3:
        return _with_heads(add, node, len(leading))
    if not ir.is_static(value):
        return None
    *batch, heads = map(int, [*leading, 1] if len(leading) == 1 else leading)
    return add(aten.reshape.default, node, [math.prod(batch), heads, *map(int, value.shape[-2:])])


def _with_heads(add: Add, node: fx.Node, leading: int) -> fx.Node:
    """A tensor that broadcasts with scores of so many leading axes, for scores of two."""
    if leading == 1 and ir.value(node).ndim == 3:
        return add(aten.unsqueeze.default, node, 1)
    while ir.value(node).ndim < 4:
        node = add(aten.unsqueeze.default, node, 0)
    return node


def _masked(add: Add, query: fx.Node, terms: list[_Term]) -> tuple[fx.Node, Any]:
    """The query and the mask. As in eager, a row that is filled whole weighs all keys alike, or is NaN."""
    bias = seen = None
    for term in terms:
        operand = _with_heads(add, term.operand, len(term.shape) - 2)
        if term.fill is None:
            operand = operand if term.scale == 1 else add(aten.mul.Tensor, operand, term.scale)
            bias = operand if bias is None else add(aten.add.Tensor, bias, operand)
            continue
        seen = add(aten.logical_not.default, operand)
        if not _opens_each_row(term.operand):
            shut = add(aten.all.dim, operand, -1, True)
            query = add(aten.masked_fill.Scalar, query, shut, math.nan if term.fill == -math.inf else 0.0)
            seen = add(aten.logical_or.default, seen, shut)
    if bias is None or seen is None:
        return query, bias or seen
    return query, add(aten.where.ScalarOther, seen, bias, -math.inf)
