"""Rewrites before fusion, which turn ops into equivalent ones that have kernels."""

from __future__ import annotations

import math
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import fx

from porosx import ir
from porosx.engines.triton.patterns import (
    constant_weights,
    fake,
    geometry_of,
    is_float,
    match_epilogue,
    only_user,
)
from porosx.passes.editing import aten, replace, source

_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv3d.default)


def rewrite(graph: fx.GraphModule) -> None:
    for node in ir.calls(graph):  # Fused ops choose their layouts, and a segment mutates nothing.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.contiguous.default, aten.clone.default):
            replace(node, source(node))
    for node in list(ir.calls(graph)):
        name = ir.op_name(node)
        if name in ("aten::addmm", "aten::mm", "aten::matmul") and is_float(node):
            _as_linear(graph, node)
        elif name.startswith("aten::conv_transpose") or (
            name in ("aten::convolution", "aten::_convolution") and ir.arguments(node)["transposed"]
        ):
            _as_plain_convolution(graph, node)
    graph.graph.eliminate_dead_code()
    _merge_parallel_linears(graph)


def _as_linear(graph: fx.GraphModule, node: fx.Node) -> None:
    *added, x, weight = node.args
    if node.kwargs or not isinstance(weight, fx.Node) or not ir.is_constant(weight) or fake(weight).ndim != 2:
        return
    if not all(isinstance(one, fx.Node) and ir.is_constant(one) and fake(one).ndim == 1 for one in added):
        return
    last, after = node, only_user(node)
    # Rows that are flattened only for the GEMM keep their shape, so that its epilogue can add a residual.
    if isinstance(x, fx.Node) and after and x.target is after.target is aten.reshape.default:
        rows, (depth, filters) = fake(source(x)).shape[:-1], fake(weight).shape
        if (fake(source(x)).shape, fake(after).shape) == ((*rows, depth), (*rows, filters)):
            x, last = source(x), after
    with graph.graph.inserting_before(node):
        turned = ir.add_constant(graph, ir.attribute(weight).t())
        replace(last, ir.add_call(graph, aten.linear.default, x, turned, *added))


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
        count = max(math.ceil(size / stride), math.ceil((padding + out) / stride) - length + 1)
        spare = (length + count - 1) * stride - padding - out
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


def _merge_parallel_linears(graph: fx.GraphModule) -> None:
    """Horizontal fusion: linear layers of one tensor, such as Q, K and V, become slices of one."""
    for node in list(graph.graph.nodes):
        layers = [user for user in node.users if _is_bare_linear(user) and user.args[0] is node]
        if len(layers) < 2:
            continue
        weights = [ir.attribute(ir.arguments(layer)["weight"]) for layer in layers]
        biases = [
            weight.new_zeros(len(weight)) if bias is None else ir.attribute(bias).expand(len(weight))
            for weight, bias in zip(weights, (ir.arguments(layer)["bias"] for layer in layers), strict=True)
        ]
        with graph.graph.inserting_before(min(layers)):
            constants = [ir.add_constant(graph, torch.cat(parts)) for parts in (weights, biases)]
            merged = ir.add_call(graph, aten.linear.default, node, *constants)
            for layer, weight, end in zip(layers, weights, accumulate(map(len, weights)), strict=True):
                layer.replace_all_uses_with(
                    ir.add_call(graph, aten.slice.Tensor, merged, -1, end - len(weight), end)
                )
        for layer in layers:
            graph.graph.erase_node(layer)


def _is_bare_linear(node: fx.Node) -> bool:
    if node.target is not aten.linear.default or not is_float(node) or fake(node).shape[-1] % 8:
        return False
    _, weight, bias = ir.arguments(node).values()
    fixed = ir.is_constant(weight) and (bias is None or (ir.is_constant(bias) and fake(bias).ndim == 1))
    return fixed and fake(weight).ndim == 2 and match_epilogue(node)[0] is node
