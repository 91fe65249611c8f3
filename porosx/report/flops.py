"""An estimate of each op's arithmetic, for the shares in a report. A multiply-add counts as two."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.utils.compat import tree_leaves, tree_map_only

Arguments = list[Any]
"""An op's arguments in the order of its schema, with each tensor replaced by its shape."""

# Ops that only create or move data. Views are known by their schemas.
_MOVES = frozenset(
    """_pack_padded_sequence _pad_packed_sequence
    _to_copy _unsafe_view arange cat channel_shuffle clone concat constant_pad_nd copy dropout embedding
    empty empty_like expand_copy fill flip full full_like gather index index_put index_select lift_fresh_copy
    new_empty new_full new_ones new_zeros ones ones_like pad pixel_shuffle pixel_unshuffle repeat roll
    scalar_tensor scatter select_scatter slice_scatter stack tile type_as zeros zeros_like""".split()  # noqa: SIM905
)


def flops(node: fx.Node) -> int:
    """The floating-point operations of one node at the optimum sizes.

    Convolutions, matrix products, attention and recurrent layers are counted by formula. Any other arithmetic
    counts one for each element of its first input or of its result, whichever is larger.
    """
    if not isinstance(node.target, ir.OpOverload) or not (results := ir.tensors(node)):
        return 0
    arguments = list(fx.node.map_arg(list(ir.arguments(node).values()), _shape))
    first = next(filter(None, map(_shape, node.all_input_nodes)), (0,))
    return _count(node.target, arguments, first, _shape(node) or tuple(map(_size, results[0].shape)))


def flops_of_call(op: ir.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """The same for an op that has run on real tensors."""

    def shape(tensor: torch.Tensor) -> tuple[int, ...]:
        return (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)

    def shapes(value: Any) -> list[tuple[int, ...]]:
        return [shape(leaf) for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]

    if not (results := shapes(result)):
        return 0
    rest = [kwargs.get(one.name, one.default_value) for one in op._schema.arguments[len(args) :]]
    arguments = tree_map_only(torch.Tensor, shape, [*args, *rest])
    return _count(op, arguments, next(filter(None, shapes(args)), (0,)), results[0])


def _count(op: ir.OpOverload, arguments: Arguments, first: Sequence[int], result: Sequence[int]) -> int:
    name = ir.out_of_place(op._schema.name).removeprefix("aten::")
    if op.is_view or name in _MOVES:
        return 0
    if name in _FORMULAS:
        return _FORMULAS[name](arguments, math.prod(result))
    return max(math.prod(result), math.prod(first))


def _shape(node: fx.Node) -> tuple[int, ...]:
    tensor = node.meta.get("val")
    if not isinstance(tensor, torch.Tensor):
        return ()
    known = node.meta.get("range")
    return tuple(known.opt if known else map(_size, tensor.shape))


def _size(size: int | torch.SymInt) -> int:
    """Reads the hint, since `int(size)` would add a guard. A size that depends on data has none."""
    if isinstance(size, int):
        return size
    return 1 if size.node.hint is None else int(size.node.hint)


def _convolution(arguments: Arguments, result: int) -> int:
    return 2 * result * math.prod(arguments[1][1:])


def _transposed_convolution(arguments: Arguments, result: int) -> int:
    return 2 * math.prod(arguments[0]) * math.prod(arguments[1][1:])


def _any_convolution(arguments: Arguments, result: int) -> int:
    transposed = arguments[6]
    return (_transposed_convolution if transposed else _convolution)(arguments, result)


def _product(left: int) -> Callable[[Arguments, int], int]:
    """A product that sums over the last axis of the argument at `left`."""
    return lambda arguments, result: 2 * result * math.prod(arguments[left][-1:])


def _attention(arguments: Arguments, result: int) -> int:
    query, key, value = arguments[:3]
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrent(arguments: Arguments, result: int) -> int:
    # A packed sequence has its batch sizes before the state, so the weights come one place later.
    weights = arguments[2] if isinstance(arguments[3], bool) else arguments[3]
    steps = math.prod(arguments[0][:-1])
    return 2 * steps * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _cell(arguments: Arguments, result: int) -> int:
    return 2 * math.prod(arguments[0][:-1]) * sum(math.prod(weight) for weight in arguments[2:4])


def _fused_layer(weights: Sequence[int]) -> Callable[[Arguments, int], int]:
    """PyTorch's own fast path for self-attention, with its weights at these positions."""

    def count(arguments: Arguments, result: int) -> int:
        *rows, width = arguments[0]
        per_row = sum(math.prod(arguments[index]) for index in weights) + 2 * math.prod(rows[-1:]) * width
        return 2 * math.prod(rows) * per_row

    return count


def _tensordot(arguments: Arguments, result: int) -> int:
    return 2 * result * math.prod(arguments[0][axis] for axis in arguments[2])


def _einsum(arguments: Arguments, result: int) -> int:
    equation, operands = arguments[:2]
    sizes: dict[str | int, int] = {}
    for term, shape in zip(equation.replace(" ", "").split("->")[0].split(","), operands, strict=True):
        head, _, tail = term.partition("...")
        broadcast = range(len(shape) - len(head) - len(tail), 0, -1)
        for label, size in zip([*head, *broadcast, *tail], shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return min(len(operands), 2) * math.prod(sizes.values())


_FORMULAS: dict[str, Callable[[Arguments, int], int]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], _transposed_convolution),
    **dict.fromkeys(["convolution", "_convolution"], _any_convolution),
    **dict.fromkeys(["linear", "matmul", "mm", "bmm", "mv", "dot"], _product(0)),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _product(1)),
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], _recurrent),
    "scaled_dot_product_attention": _attention,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "bilinear": lambda arguments, result: 2 * result * math.prod(arguments[2][1:]),
    **dict.fromkeys(["lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"], _cell),
    **dict.fromkeys(["cdist", "_int_mm", "quantized::linear", "quantized::linear_dynamic"], _product(0)),
    "porosx::quantized_linear": _product(0),
    "porosx::quantized_conv": _convolution,
    "_native_multi_head_attention": _fused_layer([5, 7]),
    "_transformer_encoder_layer_fwd": _fused_layer([3, 5, 14, 16]),
}
