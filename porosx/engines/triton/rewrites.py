"""Rewrites before fusion, which turn ops into equivalent ones that have kernels."""

from __future__ import annotations

import contextlib
import math
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from porosx import ir
from porosx.engines.triton.patterns import (
    LINEARS,
    activation,
    constant_weights,
    fake,
    geometry_of,
    has_few_rows,
    is_constant_or_none,
    is_float,
    is_layout_op,
    only_user,
)
from porosx.engines.triton.pointwise_fusion import epilogue_of
from porosx.engines.triton.spellings import respell
from porosx.engines.triton.symbolic import VariesError, varies
from porosx.engines.triton.view_rewrites import rewrite_views
from porosx.ir.quantization import LINEAR, rounding_of
from porosx.passes.editing import PERMUTES, aten, permutation, repeat_on, replace, source
from porosx.passes.layers import Layer
from porosx.passes.memory import Memory
from porosx.passes.space_to_depth import is_heavy_stem, on_blocks

_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def rewrite(graph: fx.GraphModule) -> None:
    respell(graph)
    rewrite_views(graph)
    if "sizes" in graph.meta:
        _stems_on_blocks(graph)
    for node in list(ir.calls(graph)):
        name = ir.op_name(node)
        if name in ("aten::addmm", "aten::mm", "aten::matmul") and is_float(node):
            _as_linear(graph, node)
        elif name.startswith("aten::conv_transpose") or (
            name in ("aten::convolution", "aten::_convolution") and ir.arguments(node)["transposed"]
        ):
            _as_plain_convolution(graph, node)
        elif name == "aten::batch_norm" and is_float(node):
            _as_affine(graph, node)
        elif node.target in _ARITHMETIC and is_float(node) and "sizes" in graph.meta:
            _cast_integers(graph, node)
        elif name == "aten::prelu" and fake(node).ndim > 1:
            with graph.graph.inserting_before(node):
                slopes = ir.add_call(
                    graph, aten.reshape.default, node.args[1], [-1, *[1] * (fake(node).ndim - 2)]
                )
                replace(node, ir.add_call(graph, aten._prelu_kernel.default, node.args[0], slopes))
    for rule in (_keep_rows, _split_gated_linear):
        graph.graph.eliminate_dead_code()
        for node in [one for one in ir.calls(graph) if one.target in LINEARS]:
            rule(graph, node)


def _stems_on_blocks(graph: fx.GraphModule) -> None:
    """`space_to_depth` for sides that vary, which that pass leaves. Here their formulas cost no op."""
    memory = Memory(graph)
    for node in list(ir.calls(graph)):
        if (layer := Layer.of(node, memory)) and is_float(node) and is_heavy_stem(layer):
            batch, _, *sides = fake(layer.input).shape
            if varies(*sides):
                with graph.graph.inserting_before(node), contextlib.suppress(VariesError):
                    replace(node, on_blocks(layer, batch, sides, fake(node).shape[2:]))


def _cast_integers(graph: fx.GraphModule, node: fx.Node) -> None:
    """As type promotion would, since the pointwise kernel reads only floats and masks."""
    for used in node.all_input_nodes:
        value = fake(used)
        if isinstance(value, torch.Tensor) and value.ndim and value.dtype in (torch.int32, torch.int64):
            with graph.graph.inserting_before(node):
                cast = ir.add_call(graph, aten._to_copy.default, used, dtype=fake(node).dtype)
            node.replace_input_with(used, cast)


def _as_linear(graph: fx.GraphModule, node: fx.Node) -> None:
    *added, x, weight = node.args
    if node.kwargs or not isinstance(weight, fx.Node) or not ir.is_constant(weight) or fake(weight).ndim != 2:
        return
    if not all(isinstance(one, fx.Node) and ir.is_constant(one) and fake(one).ndim == 1 for one in added):
        return
    with graph.graph.inserting_before(node):
        transposed = ir.add_constant(graph, ir.attribute(weight).t())
        replace(node, ir.add_call(graph, aten.linear.default, x, transposed, *added))


def _keep_rows(graph: fx.GraphModule, node: fx.Node) -> None:
    """Have a linear layer's rows in the order and shape of the tensors around it.

    It then reads its input where it lies, and its epilogue can reach past the views after it.
    """
    op: Any = node.target
    given = ir.arguments(node)
    (x, *rest), bias = given.values(), given["bias"]
    if fake(given["weight"]).ndim != 2 or (bias is not None and fake(bias).ndim > 1) or not is_float(node):
        return
    if has_few_rows(node) and sum(user.target in LINEARS for user in x.users) > 1:  # They share a kernel.
        return
    last, filters, views = node, fake(node).shape[-1], []
    while (user := only_user(last)) and (_permutes_rows(user) or _reshapes_rows(user, filters)):
        views.append(last := user)
    with graph.graph.inserting_before(last):
        if views:
            for view in views:
                sizes = (
                    [[*fake(view).shape[:-1], fake(x).shape[-1]]]
                    if view.target is aten.reshape.default
                    else view.args[1:]
                )
                x = ir.add_call(graph, view.target, x, *sizes)  # type: ignore[arg-type]
            replace(last, ir.add_call(graph, op, x, *rest))
        elif _permutes_rows(x) and len(x.users) == 1 and not epilogue_of(node):
            replace(node, repeat_on(graph, x, ir.add_call(graph, op, source(x), *rest)))


def _permutes_rows(node: fx.Node) -> bool:
    return ir.op_name(node) in PERMUTES and permutation(node)[-1:] == [fake(node).ndim - 1]


def _reshapes_rows(node: fx.Node, columns: int) -> bool:
    return node.target is aten.reshape.default and fake(node).shape[-1:] == (columns,)


def _as_plain_convolution(graph: fx.GraphModule, node: fx.Node) -> None:
    """A transposed convolution is one filter for each phase of the stride, with the results interleaved."""
    given = ir.arguments(node)
    plain = is_float(node) and given["groups"] == 1 and set(given["dilation"]) == {1}
    if not plain or not (weights := constant_weights(given, filter_axis=1)):
        return
    weight, bias = weights
    if weight.ndim != fake(node).ndim:
        return
    sizes, strides, paddings, _, wanted = geometry_of(node, weight.shape[2:], given["stride"], given)
    axes, taps, margins, starts = len(sizes), [], [], []
    for size, stride, padding, length, out in zip(
        sizes, strides, paddings, fake(source(node)).shape[2:], wanted, strict=True
    ):
        count = max(math.ceil(size / stride), int(math.ceil((padding + out) / stride) - length + 1))
        spare = int((length + count - 1) * stride - padding - out)
        unread = min(padding // stride, spare // stride, count - 1)
        taps.append(count)
        margins.append(count - 1 - unread)
        starts.append(padding - unread * stride)

    pads = [(0, count * stride - size) for count, stride, size in zip(taps, strides, sizes, strict=True)]
    split = [number for pair in zip(taps, strides, strict=True) for number in pair]
    tap_axes, phase_axes = range(2, 2 + 2 * axes, 2), range(3, 3 + 2 * axes, 2)
    weight = F.pad(weight, sum(reversed(pads), ())).reshape(*weight.shape[:2], *split).flip(*tap_axes)
    weight = weight.permute(*phase_axes, 1, 0, *tap_axes).flatten(0, axes)
    with graph.graph.inserting_before(node):
        bias = bias.repeat(math.prod(strides)).to(weight.dtype)
        constants = (ir.add_constant(graph, one) for one in (weight, bias))
        y = ir.add_call(graph, _CONVOLUTIONS[axes - 1], source(node), *constants, [1] * axes, margins)
        if math.prod(strides) > 1:
            y = _interleaved(graph, y, strides)
        for axis, (start, out) in enumerate(zip(starts, wanted, strict=True), 2):
            if fake(y).shape[axis] != out:
                y = ir.add_call(graph, aten.slice.Tensor, y, axis, start, start + out)
    replace(node, y)


def _interleaved(graph: fx.GraphModule, y: fx.Node, strides: tuple[int, ...]) -> fx.Node:
    (batch, _, *lengths), axes = fake(y).shape, len(strides)
    y = ir.add_call(graph, aten.reshape.default, y, [batch, *strides, -1, *lengths])
    order = [axis for index in range(axes) for axis in (axes + 2 + index, 1 + index)]
    y = ir.add_call(graph, aten.permute.default, y, [0, axes + 1, *order])
    grown = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    return ir.add_call(graph, aten.reshape.default, y, [batch, -1, *grown])


def _as_affine(graph: fx.GraphModule, node: fx.Node) -> None:
    x, *vectors, training, _, eps, _ = ir.arguments(node).values()
    if training or not all(map(is_constant_or_none, vectors)):
        return
    defaults = (1.0, 0.0, 0.0, 1.0)
    weight, bias, mean, variance = (
        d if one is None else ir.attribute(one).double() for one, d in zip(vectors, defaults, strict=True)
    )
    scale = weight / (variance + eps) ** 0.5
    with graph.graph.inserting_before(node):
        shape = (-1, *[1] * (fake(x).ndim - 2))
        factor, shift = (
            ir.add_constant(graph, torch.as_tensor(one).float().view(shape))
            for one in (scale, bias - mean * scale)
        )
        result = ir.add_call(graph, aten.addcmul.default, shift, x, factor)
        replace(node, ir.add_call(graph, aten._to_copy.default, result, dtype=fake(node).dtype))


def _split_gated_linear(graph: fx.GraphModule, node: fx.Node) -> None:
    """A layer whose halves gate each other becomes two, so that the gating is the epilogue of one."""
    if node.target is LINEAR:
        return
    x, weight, bias = ir.arguments(node).values()
    halves = list(node.users)
    if (
        len(halves) != 2
        or not (ir.is_constant(weight) and is_constant_or_none(bias))
        or fake(weight).ndim != 2
    ):
        return
    given = [ir.arguments(half) for half in halves if half.target is aten.slice.Tensor]
    along_filters = [one for one in given if one["dim"] in (-1, fake(node).ndim - 1) and one["step"] == 1]
    if len(along_filters) != 2 or not any(activation(only_user(half)) for half in halves):
        return
    for half, one in zip(halves, given, strict=True):
        part = slice(one["start"], one["end"])
        with graph.graph.inserting_before(half):
            constants = [
                ir.attribute(weight)[part],
                *([ir.attribute(bias).expand(len(fake(weight)))[part]] if bias else []),
            ]
            replace(
                half,
                ir.add_call(graph, aten.linear.default, x, *(ir.add_constant(graph, c) for c in constants)),
            )
    graph.graph.erase_node(node)


def merge_parallel_linears(graph: fx.GraphModule) -> None:
    """Horizontal fusion: linear layers of one tensor, such as Q, K and V, become slices of one."""
    for node in list(graph.graph.nodes):
        kinds: dict[Any, list[fx.Node]] = {}
        for user in node.users:
            if _is_bare_linear(user) and user.args[0] is node and not _is_only_returned(user):
                kinds.setdefault(rounding_of(user) if user.target is LINEAR else (), []).append(user)
        for rounding, layers in kinds.items():
            if len(layers) > 1:
                _merge(graph, layers, rounding)


def _merge(graph: fx.GraphModule, layers: list[fx.Node], rounding: tuple[Any, ...]) -> None:
    def by_filter(layer: fx.Node) -> list[torch.Tensor]:
        given = ir.arguments(layer)
        weight, bias = ir.attribute(given["weight"]), given["bias"]
        scales = [ir.attribute(given["weight_scale"]).expand(len(weight), 1)] if rounding else []
        zeros = (scales or [weight])[0].new_zeros(len(weight))
        return [weight, *scales, zeros if bias is None else ir.attribute(bias).expand(len(weight))]

    op: Any = layers[0].target
    widths = [fake(layer).shape[-1] for layer in layers]
    with graph.graph.inserting_before(min(layers)):
        joined = [
            ir.add_constant(graph, torch.cat(parts)) for parts in zip(*map(by_filter, layers), strict=True)
        ]
        merged = ir.add_call(graph, op, source(layers[0]), *joined, *rounding)
        for layer, width, end in zip(layers, widths, accumulate(widths), strict=True):
            layer.replace_all_uses_with(ir.add_call(graph, aten.slice.Tensor, merged, -1, end - width, end))
    for layer in layers:
        graph.graph.erase_node(layer)


def _is_only_returned(node: fx.Node) -> bool:
    """Such a result needs a buffer of its own, so merging its layer would hold it twice."""
    moves = (user for user in node.users if user.op != "output")
    return all(is_layout_op(user) and _is_only_returned(user) for user in moves)


def _is_bare_linear(node: fx.Node) -> bool:
    if node.target not in LINEARS or not is_float(node) or fake(node).shape[-1] % 8:
        return False
    weight, bias = (ir.arguments(node)[name] for name in ("weight", "bias"))
    fixed = ir.is_constant(weight) and (bias is None or (ir.is_constant(bias) and fake(bias).ndim == 1))
    return fixed and fake(weight).ndim == 2 and not epilogue_of(node)
