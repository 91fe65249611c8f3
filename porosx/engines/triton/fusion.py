"""Operator fusion: replace a graph's ops by fused ops. An op with no kernel here runs in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.attention import MAX_HEAD, Attention
from porosx.engines.triton.kernels.common import Epilogue, FusedOp
from porosx.engines.triton.kernels.depthwise import MAX_TAPS, Depthwise
from porosx.engines.triton.kernels.gemm import FEW_CHANNELS, Gemm
from porosx.engines.triton.kernels.layout import LayoutTransform
from porosx.engines.triton.kernels.pointwise import Pointwise
from porosx.engines.triton.kernels.reductions import MAX_ROW_LENGTH, GlobalAvgPool, LayerNorm
from porosx.engines.triton.patterns import (
    HALVES,
    as_floats,
    constant_weights,
    fake,
    geometry_of,
    is_block_average,
    is_cast,
    is_constant_or_none,
    is_float,
    is_layout_op,
    match_epilogue,
    only_user,
    without_casts,
)
from porosx.engines.triton.pointwise_fusion import group_ending_at, to_instructions
from porosx.engines.triton.rewrites import rewrite
from porosx.engines.triton.tuning import TileTuner
from porosx.passes.average_in_stages import is_mean_of_image
from porosx.passes.editing import aten, names, source


def fuse(graph: fx.GraphModule, tuner: TileTuner) -> None:
    rewrite(graph)
    fuser = _Fuser(graph, tuner)
    for rules, direction in ((fuser.layers, 1), (fuser.pointwise, -1), (fuser.layout_ops, 1)):
        for node in list(ir.calls(graph))[::direction]:
            if node.users and is_float(node) and not node._erased:
                rules(node)
    for node in list(graph.graph.find_nodes(op="get_attr")):
        if not node.users:
            graph.graph.erase_node(node)
    kept = {node.target for node in graph.graph.find_nodes(op="get_attr")}
    for name in {name for name, _ in graph.named_buffers(remove_duplicate=False)} - kept:
        delattr(graph, name)


class _Fuser:
    def __init__(self, graph: fx.GraphModule, tuner: TileTuner) -> None:
        self._graph, self._tuner = graph.graph, tuner

    def _replace(self, node: fx.Node, fused_op: FusedOp, operands: Sequence[Any], **named: fx.Node) -> None:
        function: Any = fused_op
        with self._graph.inserting_before(node):
            name = type(fused_op).__name__.lower()
            fused = self._graph.create_node("call_function", function, tuple(operands), dict(named), name)
        fused.meta["val"] = fake(node)
        node.replace_all_uses_with(fused)
        pending = [node]
        while pending:
            unused = pending.pop()
            if unused.op == "call_function" and not unused.users and not unused._erased:
                pending += unused.all_input_nodes
                self._graph.erase_node(unused)

    def _fuse(
        self, node: fx.Node, kind: Callable[..., FusedOp], operands: Sequence[Any], *settings: Any
    ) -> None:
        """Replace an op and its epilogue."""
        last, epilogue, residual = match_epilogue(node)
        fused_op = kind(self._tuner, epilogue, *settings)
        self._replace(last, fused_op, operands, **({"residual": residual} if residual else {}))

    def layers(self, node: fx.Node) -> None:
        rule = {
            **dict.fromkeys(names("conv1d conv2d conv3d convolution _convolution"), self._convolution),
            **dict.fromkeys(names("max_pool2d max_pool3d avg_pool2d avg_pool3d"), self._pool),
            "aten::linear": self._linear,
            "aten::adaptive_avg_pool2d": self._mean,
            "aten::adaptive_avg_pool3d": self._mean,
            "aten::mean": self._mean,
            "aten::layer_norm": self._layer_norm,
            "aten::scaled_dot_product_attention": self._attention,
        }.get(ir.op_name(node))
        if rule is not None and is_float(source(node)):
            rule(node, ir.arguments(node))

    def _linear(self, node: fx.Node, given: dict[str, Any]) -> None:
        if (weights := constant_weights(given)) and weights[0].ndim == 2:
            self._fuse(node, Gemm, [given["input"]], *weights, None)

    def _convolution(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, weights = given["input"], constant_weights(given)
        if not weights or given.get("transposed") or isinstance(given["padding"], str):
            return
        weight, channels = weights[0], fake(x).shape[1]
        if weight.ndim != fake(x).ndim:
            return
        window, groups = geometry_of(node, weight.shape[2:], given["stride"], given), given["groups"]
        if groups == 1 and channels <= FEW_CHANNELS:
            self._fuse(node, Gemm, [without_casts(x)], *weights, window)
        elif groups == 1:
            self._fuse(node, Gemm, _gated(x) if window.is_pointwise else [x], *weights, window)
        elif not groups == channels == len(weight):
            self._fuse(node, Gemm, [x], *weights, window, groups)
        elif weight[0].numel() <= MAX_TAPS:
            self._fuse(node, Depthwise, [x], *weights, window)

    def _pool(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, name = source(node), ir.op_name(node)
        if fake(node).ndim != 2 + int(name[-2]) or (is_block_average(node) and _is_only_averaged(node)):
            return
        window = geometry_of(node, given["kernel_size"], given["stride"] or given["kernel_size"], given)
        if math.prod(window.taps) > MAX_TAPS:
            return
        if name.startswith("aten::max"):
            return self._fuse(node, Depthwise, [x], None, None, window)
        # What each sum is divided by depends on several options, and an image of ones shows it.
        ones, channels = torch.ones(1, 1, *fake(x).shape[2:], dtype=torch.float64), fake(x).shape[1]
        pool: Any = node.target
        settings = list(given.values())[1:]
        factors = (pool(ones, *settings) / pool(ones, *settings[:-1], 1)).flatten().float()
        constants = (torch.ones(channels, 1, *window.taps), torch.zeros(channels), factors)
        weight, bias, factors = (one.to(fake(x).device) for one in constants)
        return self._fuse(node, Depthwise, [without_casts(x, exact=True)], weight, bias, window, factors)

    def _mean(self, node: fx.Node, given: dict[str, Any]) -> None:
        of_volume = fake(node).shape[2:] == (1, 1, 1) and node.target is aten.adaptive_avg_pool3d.default
        if of_volume or is_mean_of_image(node):
            x = without_casts(source(node), exact=True)
            self._fuse(
                node, GlobalAvgPool, [source(x) if is_block_average(x) else x], tuple(fake(node).shape)
            )

    def _layer_norm(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, shape = source(node), given["normalized_shape"]
        weight, bias = given["weight"], given["bias"]
        if len(shape) == 1 and shape[0] <= MAX_ROW_LENGTH and all(map(is_constant_or_none, (weight, bias))):
            ones = torch.ones(shape, device=fake(x).device)
            factors = as_floats(weight, ones), as_floats(bias, ones * 0)
            self._fuse(node, LayerNorm, [without_casts(x, exact=True)], *factors, given["eps"])

    def _attention(self, node: fx.Node, given: dict[str, Any]) -> None:
        operands = [given[name] for name in ("query", "key", "value")]
        q, k, v = (fake(one).shape for one in operands)
        plain = len(q) == 4 and k == v and (q[0], q[3:]) == (k[0], k[3:]) and fake(node).dtype in HALVES
        if not plain or q[1] % k[1] or given["dropout_p"] or q[3] > MAX_HEAD or q[3] % 8:
            return
        scale, last = q[3] ** -0.5 if given["scale"] is None else given["scale"], node
        after = only_user(node)
        if after and q[1] == k[1] and all(one.target is aten.reshape.default for one in (*operands, after)):
            before = [source(one) for one in operands]
            wanted = [(*fake(after).shape[:2], *shape[2:]) for shape in (q, k, v)]
            if [fake(one).shape for one in (*before, after)] == [*wanted, wanted[0]]:
                operands, last = before, after
        query = operands[0]
        scaled = ir.op_name(query) == "aten::mul" and isinstance(query.args[1], int | float)
        if scaled and fake(source(query)).dtype == fake(query).dtype:
            operands[0], scale = source(query), scale * query.args[1]
        fused_op = Attention(self._tuner, Epilogue(fake(node).dtype), scale, (q[0], q[1]), given["is_causal"])
        self._replace(last, fused_op, [*operands, given["attn_mask"]])

    def pointwise(self, node: fx.Node) -> None:
        if (group := group_ending_at(node)) and not _fits_layout_kernel(group):
            tensors, code, numbers = to_instructions(group)
            self._replace(node, Pointwise(self._tuner, Epilogue(fake(node).dtype), code, numbers), tensors)

    def layout_ops(self, node: fx.Node) -> None:
        if not is_layout_op(node):
            return
        chain = [node]
        while (user := only_user(chain[-1])) and is_layout_op(user):
            chain.append(user)
        ops = [(one.target, one.args[1:], one.kwargs) for one in chain if not is_cast(one)]

        def transform(tensor: torch.Tensor) -> torch.Tensor:
            for op, args, kwargs in ops:
                tensor = op(tensor, *args, **kwargs)  # type: ignore[operator]
            return tensor

        readers = [user.target for user in match_epilogue(chain[-1])[0].users]
        for_images = any(isinstance(one, GlobalAvgPool) or getattr(one, "window", None) for one in readers)
        self._fuse(chain[-1], LayoutTransform, [source(node)], transform, for_images)


def _fits_layout_kernel(group: Sequence[fx.Node]) -> bool:
    """Whether a layout kernel can do all of these ops, as its epilogue or its casts."""
    first = next((node for node in group if not is_cast(node)), None)
    if first is None:
        return True
    moved = [
        one for one in first.all_input_nodes if is_layout_op(one) and match_epilogue(one)[0] is group[-1]
    ]
    return any(all(is_cast(node) or node > one for node in group) for one in moved)


def _is_only_averaged(node: fx.Node) -> bool:
    user = only_user(node)
    user = only_user(user) if user and is_cast(user) and fake(user).dtype == torch.float32 else user
    return user is not None and is_mean_of_image(user)


def _gated(x: fx.Node) -> list[fx.Node]:
    """`[image, gate]` if `x` is an image scaled per channel, as in squeeze-excite. Else `[x]`."""
    if x.target is aten.mul.Tensor and len(x.users) == 1 and len(x.all_input_nodes) == 2:
        for image, gate in (x.all_input_nodes, x.all_input_nodes[::-1]):
            shapes = fake(image).shape, fake(gate).shape
            alike = fake(image).dtype == fake(gate).dtype == fake(x).dtype
            if alike and shapes == (fake(x).shape, (*fake(x).shape[:2], *[1] * (fake(x).ndim - 2))):
                return [image, gate]
    return [x]
