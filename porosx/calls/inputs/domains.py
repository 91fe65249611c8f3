"""The values that ops are defined for.

Outside its domain a kernel may read any memory, or on a GPU fail an assertion that ends CUDA for the process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from porosx.utils.compat import tree_leaves

Conditions = Iterator[tuple[torch.Tensor, str]]
"""Each is a tensor that must be true throughout, and what is wrong if it is not."""
Rule = Callable[..., Conditions]

_RULES: dict[str, Rule] = {}

_PYTORCH = {"aten", "prim", "prims", "profiler", "quantized", "_quantized", "mkl", "mkldnn", "onednn"}
_TOTAL = {"torchvision::nms", "torchvision::deform_conv2d", "flex_attention"}
# PyTorch's names for arguments that are only computed with. Integers by any other name may address memory.
_OPERANDS = frozenset(
    """self other input tensor tensors src source value values condition mask weight weights bias mat mat1
    mat2 vec batch1 batch2 boundaries sorted_sequence elements test_elements fill_value out
    zero_point""".split()  # noqa: SIM905
)


def op_name(op: Any) -> str:
    """One name for all overloads of an op, and for its private and in-place forms."""
    if not hasattr(op, "_schema"):  # A higher-order op.
        return op.name()
    namespace, _, name = op._schema.name.partition("::")
    return f"{namespace}::{name.strip('_').removeprefix('unsafe_')}"


def rule_for(op: Any) -> Rule | None:
    """The function from the op's arguments to the conditions on them."""
    name = op_name(op)
    return _RULES.get(name) or _RULES.get(f"{name}.{getattr(op, '_overloadname', '')}")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_integer(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def without_known_domain(op: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments of an op without a rule that might hold values which it is not defined for."""
    if op_name(op) in _TOTAL:
        return []
    if not hasattr(op, "_schema") or op.namespace not in _PYTORCH:
        return tensors_in((args, kwargs))
    if torch.Tag.pointwise in op.tags:
        return []
    named = {**dict(zip((one.name for one in op._schema.arguments), args, strict=False)), **kwargs}
    suspects = [value for name, value in named.items() if name not in _OPERANDS]
    return list(filter(is_integer, tensors_in(suspects)))


def _rule(names: str, namespace: str = "aten") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({f"{namespace}::{name}": rule for name in names.split()})
        return rule

    return register


def _within(index: torch.Tensor, low: int, high: int, what: str = "an index") -> tuple[torch.Tensor, str]:
    index = index.long() if is_integer(index) else index
    return (index >= low) & (index < high), f"{what} is outside {low}..{high - 1}"


def _size(tensor: torch.Tensor, axis: int) -> int:
    return tensor.shape[axis] if tensor.ndim else 1


@_rule("embedding embedding_renorm")
def _embedding(table: Any, index: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, 0, len(table))


@_rule("embedding_bag embedding_bag_forward_only")
def _embedding_bag(table: Any, index: Any, offsets: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, 0, len(table))
    yield _within(offsets, 0, len(index) + 1, "an offset")
    yield offsets[:1] == 0, "the first offset is not 0"
    yield offsets[1:] >= offsets[:-1], "the offsets are not in order"


@_rule("gather index_select index_add index_copy index_reduce scatter scatter_add scatter_reduce")
def _along_an_axis(x: Any, axis: int, index: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, 0, _size(x, axis))


@_rule("index_fill")
def _index_fill(x: Any, axis: int, index: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, -_size(x, axis), _size(x, axis))


@_rule("take put")
def _flat_index(x: Any, index: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, -x.numel(), x.numel())


@_rule("index index_put index_put_impl")
def _index(x: Any, indices: Any, *rest: Any, **named: Any) -> Conditions:
    axis = 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask and axis < x.ndim:
            yield _within(index, -x.shape[axis], x.shape[axis])
        axis += index.ndim if is_mask else 1


@_rule("masked_scatter")
def _masked_scatter(x: Any, mask: Any, source: Any, **named: Any) -> Conditions:
    selected = torch.broadcast_tensors(x, mask)[1].sum()
    yield selected <= source.numel(), "the mask selects more elements than the source has"


@_rule("max_unpool2d max_unpool3d")
def _unpool(x: Any, index: Any, sizes: Any, *rest: Any, **named: Any) -> Conditions:
    yield _within(index, 0, math.prod(sizes))


@_rule("repeat_interleave.Tensor")
def _repeats(repeats: Any, output_size: int | None = None) -> Conditions:
    yield repeats >= 0, "a count is negative"
    if output_size is not None:
        yield repeats.sum() == output_size, "the counts do not add up to output_size"


@_rule("pack_padded_sequence")
def _pack(x: Any, lengths: Any, batch_first: bool) -> Conditions:
    yield _within(lengths, 1, x.shape[batch_first] + 1, "a length")


@_rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> Conditions:
    yield _within(target[target != ignored], 0, x.shape[min(1, x.ndim - 1)], "a target")


@_rule("binary_cross_entropy")
def _probabilities(*args: Any, **named: Any) -> Conditions:
    for one in args[:2]:
        yield (one >= 0) & (one <= 1), "a probability is outside 0..1"


@_rule("bernoulli.default bernoulli.out")
def _bernoulli(p: Any, **named: Any) -> Conditions:
    return _probabilities(p)


@_rule("bernoulli.Tensor")
def _bernoulli_like(x: Any, p: Any, **named: Any) -> Conditions:
    return _probabilities(p)


@_rule("poisson")
def _poisson(rates: Any, *rest: Any, **named: Any) -> Conditions:
    yield rates >= 0, "a rate is negative"


@_rule("multinomial")
def _multinomial(weights: Any, *rest: Any, **named: Any) -> Conditions:
    yield (weights >= 0) & weights.isfinite(), "a probability is negative or not finite"
    yield weights.sum(-1) > 0, "the probabilities are all 0"


@_rule("assert_async")
def _assertion(condition: Any, message: str = "it does not hold") -> Conditions:
    yield condition != 0, message


@_rule("roi_align roi_pool ps_roi_align ps_roi_pool", "torchvision")
def _boxes(x: Any, boxes: Any, *rest: Any, **named: Any) -> Conditions:
    if boxes.ndim == 2 and not boxes.is_quantized:
        yield _within(boxes[:, :1].long(), 0, len(x), "the batch index of a box")
        yield boxes.isfinite(), "a box is not finite"
