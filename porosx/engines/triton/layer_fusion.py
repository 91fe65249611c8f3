"""Give each layer its kernel: products, convolutions, pooling, norms over images, and attention."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.attention import MAX_HEAD, Attention, WideAttention
from porosx.engines.triton.kernels.cache import IndexCopy
from porosx.engines.triton.kernels.common import FusedOp
from porosx.engines.triton.kernels.depthwise import MAX_TAPS, Depthwise
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.gemm import FEW_CHANNELS, Gemm, UpsampledConvolution
from porosx.engines.triton.kernels.layout import Embedding
from porosx.engines.triton.kernels.reductions import GlobalAvgPool, GroupStatistics
from porosx.engines.triton.kernels.resize import Resize, Taps
from porosx.engines.triton.patterns import (
    RESIZES,
    add_fused,
    as_floats,
    constant_weights,
    erase_unused,
    fake,
    geometry_of,
    has_attention_kernel,
    interpolation_matrices,
    is_block_average,
    is_cast,
    is_constant_or_none,
    is_doubling,
    is_dynamic,
    is_float,
    is_layout_op,
    only_user,
    pooling_window,
    without_casts,
)
from porosx.engines.triton.pointwise_fusion import (
    epilogue_of,
    program_of,
)
from porosx.engines.triton.recorder import empty
from porosx.engines.triton.symbolic import varies
from porosx.ir import aliasing
from porosx.passes.average_in_stages import is_mean_of_image
from porosx.passes.editing import aten, names, source
from porosx.passes.simplify_attention import open_keys

_CONVOLUTIONS = names("conv1d conv2d conv3d convolution _convolution")
_ON_ROWS = names("linear embedding scaled_dot_product_attention")
_VIEWS = names("reshape flatten unflatten squeeze unsqueeze permute transpose")
_MAX_GROUP = 4096


class Fuser:
    """Puts fused ops in the place of a graph's."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._module, self._graph = graph, graph.graph

    def _add(self, before: fx.Node, op: Any, operands: Sequence[Any], value: Any, **named: Any) -> fx.Node:
        with self._graph.inserting_before(before):
            return add_fused(self._graph, op, operands, value, **named)

    def _replace(self, node: fx.Node, op: FusedOp, operands: Sequence[Any], **named: Any) -> None:
        node.replace_all_uses_with(self._add(node, op, operands, fake(node), **named))
        erase_unused(node)

    def _fuse(
        self, node: fx.Node, kind: Callable[..., FusedOp], operands: Sequence[Any], *settings: Any
    ) -> None:
        """Replace an op and its epilogue."""
        after = epilogue_of(node)
        epilogue, extras = program_of(after, node)
        self._replace(after[-1] if after else node, kind(epilogue, *settings), operands, extras=extras)


class LayerFuser(Fuser):
    def update(self, node: fx.Node) -> None:
        cache, axis, index, new = ir.arguments(node).values()
        self._replace(node, IndexCopy(Epilogue(fake(node).dtype), axis), [cache, index, new])

    def layer(self, node: fx.Node) -> None:
        if isinstance(op := node.target, Gemm | Depthwise):  # In 8 bits, and still without an epilogue.
            return self._fuse(node, op.ending_in, node.args)
        rule = {
            **dict.fromkeys(_CONVOLUTIONS, self._convolution),
            **dict.fromkeys(names("max_pool2d max_pool3d avg_pool2d avg_pool3d"), self._pool),
            **dict.fromkeys(names("adaptive_avg_pool2d adaptive_avg_pool3d mean"), self._mean),
            **dict.fromkeys(names("group_norm instance_norm"), self._group_norm),
            **dict.fromkeys(RESIZES, self._resize),
            "aten::linear": self._linear,
            "aten::embedding": self._embedding,
            "aten::scaled_dot_product_attention": self._attention,
        }.get(name := ir.op_name(node))
        if rule is None or not is_float(source(node)):
            return
        if name in _ON_ROWS or not varies(*fake(source(node)).shape[1:2]):  # An image's channels are fixed.
            rule(node, ir.arguments(node))

    def _embedding(self, node: fx.Node, given: dict[str, Any]) -> None:
        if not is_dynamic(node):
            self._fuse(node, Embedding, [given["weight"], given["indices"]])

    def _resize(self, node: fx.Node, given: dict[str, Any]) -> None:
        user = only_user(node)
        if not (user and _follows_doubling(user)) and (matrices := interpolation_matrices(node)):
            self._fuse(node, Resize, [without_casts(source(node), exact=True)], *map(Taps.of, matrices))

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
        after = only_user(node)
        if _follows_doubling(node):
            small = window._replace(out=tuple(fake(source(x)).shape[2:]))
            self._fuse(node, UpsampledConvolution, [source(x)], *weights, small)
        elif groups == 1 and weight.ndim == 4 and after and after.target is aten.pixel_shuffle.default:
            self._fuse(after, Gemm, [x], *weights, window, 1, after.args[1])
        elif groups == 1 and channels <= FEW_CHANNELS:
            self._fuse(node, Gemm, [without_casts(x)], *weights, window)
        elif groups == 1:
            self._fuse(node, Gemm, _gated(x) if window.is_pointwise else [x], *weights, window)
        elif not groups == channels == len(weight):
            self._fuse(node, Gemm, [x], *weights, window, groups)
        elif weight[0].numel() <= MAX_TAPS:
            self._fuse(node, Depthwise, [x], *weights, window)

    def _pool(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, name = source(node), ir.op_name(node)
        if (window := pooling_window(node)) is None or (is_block_average(node) and _is_only_averaged(node)):
            return
        if name.startswith("aten::max"):
            least = torch.full(fake(x).shape[1:2], -math.inf, dtype=fake(x).dtype, device=fake(x).device)
            return self._fuse(node, Depthwise, [x], None, least, window)
        if varies(*fake(x).shape[2:]):
            if not (any(window.padding) or given["ceil_mode"]):
                share = 1 / (given["divisor_override"] or math.prod(window.taps))
                weight = torch.full(
                    (fake(x).shape[1], 1, *window.taps), share, dtype=torch.float32, device=fake(x).device
                )
                self._fuse(
                    node,
                    Depthwise,
                    [without_casts(x, exact=True)],
                    weight,
                    weight.new_zeros(len(weight)),
                    window,
                )
            return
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

    def _group_norm(self, node: fx.Node, given: dict[str, Any]) -> None:
        """Its statistics, and pointwise ops that go on to fuse with what follows."""
        x, vectors = without_casts(source(node), exact=True), (given["weight"], given["bias"])
        (images, channels, *extent), module = fake(x).shape, self._module
        groups = given.get("num_groups", channels)
        own_statistics = given.get("use_input_stats", True) and given.get("running_mean") is None
        if (
            not (extent and own_statistics and all(map(is_constant_or_none, vectors)))
            or channels > groups * _MAX_GROUP
        ):
            return
        ones = torch.ones(channels, dtype=torch.float32, device=fake(x).device)
        op = GroupStatistics(
            Epilogue(ones.dtype),
            as_floats(vectors[0], ones),
            as_floats(vectors[1], ones * 0),
            groups,
            given["eps"],
        )
        with ir.fake_mode(module):
            value = fake(x).new_empty((3, images, channels, *[1] * len(extent)), dtype=ones.dtype)
        statistics = self._add(node, op, [x], value)
        with self._graph.inserting_before(node):
            mean, scale, shift = (
                ir.add_call(module, aten.select.int, statistics, 0, index) for index in range(3)
            )
            result = ir.add_call(
                module, aten.addcmul.default, shift, ir.add_call(module, aten.sub.Tensor, x, mean), scale
            )
            if fake(node).dtype != ones.dtype:
                result = ir.add_call(module, aten._to_copy.default, result, dtype=fake(node).dtype)
        node.replace_all_uses_with(result)
        erase_unused(node)

    def _attention(self, node: fx.Node, given: dict[str, Any]) -> None:
        operands = [given[name] for name in ("query", "key", "value")]
        (q, k, v), padded = (fake(one).shape for one in operands), node.meta.get("padded")
        if not has_attention_kernel(node, math.inf):
            return
        scale, last = q[3] ** -0.5 if given["scale"] is None else given["scale"], node
        if q[3] > MAX_HEAD:
            if q[1] == k[1] and given["attn_mask"] is None and not given["is_causal"]:
                self._replace(node, WideAttention(Epilogue(fake(node).dtype), scale), operands)
            return
        after = None if padded else only_user(node)
        if after and q[1] == k[1] and all(one.target is aten.reshape.default for one in (*operands, after)):
            before = [source(one) for one in operands]
            wanted = [(*fake(after).shape[:2], *shape[2:]) for shape in (q, k, v)]
            if [fake(one).shape for one in (*before, after)] == [*wanted, wanted[0]]:
                operands, last = before, after
        query = operands[0]
        scaled = ir.op_name(query) == "aten::mul" and isinstance(query.args[1], int | float)
        if scaled and fake(source(query)).dtype == fake(query).dtype:
            operands[0], scale = source(query), scale * query.args[1]
        fused_op = Attention(
            Epilogue(fake(node).dtype), scale, (q[0], q[1]), given["is_causal"], _reachable(node), padded
        )
        operands += [given["attn_mask"], node.kwargs.get("starts")]
        if not padded and (merged := _with_heads_merged(last)) and epilogue_of(merged):
            fused_op.merged = tuple(fake(merged).shape)
            self._fuse(merged, fused_op.ending_in, operands)
        else:
            self._replace(last, fused_op, operands)


def _follows_doubling(node: fx.Node) -> bool:
    """Whether it is a plain 3×3 convolution that alone reads an image whose pixels were doubled."""
    if ir.op_name(node) not in _CONVOLUTIONS or not is_float(node):
        return False
    given = ir.arguments(node)
    if (
        given.get("transposed")
        or given["groups"] != 1
        or isinstance(given["padding"], str)
        or not constant_weights(given)
    ):
        return False
    window = (
        fake(node).ndim == 4
        and geometry_of(node, fake(given["weight"]).shape[2:], given["stride"], given)[:4]
    )
    return (
        window == ((3, 3), (1, 1), (1, 1), (1, 1))
        and len(given["input"].users) == 1
        and is_doubling(given["input"])
    )


def _with_heads_merged(attention: fx.Node) -> fx.Node | None:
    """The view of its result that has a row for each query, with the heads side by side."""
    if is_dynamic(attention):
        return None
    node, shape = attention, fake(attention).shape
    view = empty(shape, torch.half, [0, 2, 1, 3])
    while (user := only_user(node)) and ir.op_name(user) in _VIEWS and is_layout_op(user):
        node, before, view = user, view, user.target(view, *user.args[1:], **user.kwargs)  # type: ignore[operator]
        if aliasing.storage(view) != aliasing.storage(before):
            return None
    return node if view.is_contiguous() and view.shape[-1:] == (shape[1] * shape[3],) else None


def _reachable(node: fx.Node) -> torch.Tensor | None:
    """Which keys each query may see in any head, where a constant mask hides most of them."""
    given = ir.arguments(node)
    seen = None if given["is_causal"] or is_dynamic(node) else open_keys(given["attn_mask"])
    if seen is None:
        return None
    shape = (fake(given["query"]).shape[-2], fake(given["key"]).shape[-2])
    seen = seen[None, None, None].flatten(0, -3).any(0).expand(shape)
    return seen if 3 * int(seen.sum()) < 2 * seen.numel() else None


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
