"""Replace the ops of a graph by fused steps. An op with no kernel here stays, and runs as PyTorch's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.kernels.attention import MAX_HEAD, Attend
from porosx.engines.triton.kernels.common import Ending, Step
from porosx.engines.triton.kernels.product import FEW_CHANNELS, Product
from porosx.engines.triton.kernels.rearrange import Rearrange
from porosx.engines.triton.kernels.reductions import MAX_NORMALISED, Mean, Normalise
from porosx.engines.triton.kernels.window import MAX_TAPS, Slide, Window
from porosx.engines.triton.patterns import (
    HALVES,
    ending_after,
    fake,
    is_block_average,
    is_cast,
    is_float,
    is_move,
    merge_siblings,
    only_user,
    without_casts,
)
from porosx.engines.triton.tuning import Tuner
from porosx.passes.average_in_stages import is_mean_of_image
from porosx.passes.editing import aten, replace, source


def fuse(graph: fx.GraphModule, tuner: Tuner) -> None:
    for node in ir.calls(graph):  # Steps choose their own layouts, and nothing in a segment is written.
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        elif node.target in (aten.contiguous.default, aten.clone.default):
            replace(node, source(node))
    merge_siblings(graph)
    fuser = _Fuser(graph, tuner)
    for rules in (fuser.arithmetic, fuser.moves):
        for node in list(ir.calls(graph)):
            if node.users and is_float(node) and not node._erased:
                rules(node)
    for node in list(graph.graph.find_nodes(op="get_attr")):
        if not node.users:
            graph.graph.erase_node(node)
    kept = {node.target for node in graph.graph.find_nodes(op="get_attr")}
    for name in {name for name, _ in graph.named_buffers(remove_duplicate=False)} - kept:
        delattr(graph, name)


class _Fuser:
    def __init__(self, graph: fx.GraphModule, tuner: Tuner) -> None:
        self._graph, self._tuner = graph.graph, tuner

    def _replace(self, node: fx.Node, step: Step, operands: Sequence[Any], **named: fx.Node) -> None:
        function: Any = step
        with self._graph.inserting_before(node):
            name = type(step).__name__.lower()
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
        self, node: fx.Node, kind: Callable[..., Step], operands: Sequence[Any], *settings: Any
    ) -> None:
        """Replace an op, and those after it that can end its kernel."""
        last, ending, residual = ending_after(node)
        step = kind(self._tuner, ending, *settings)
        self._replace(last, step, operands, **({"residual": residual} if residual else {}))

    def arithmetic(self, node: fx.Node) -> None:
        rule = {
            "aten::conv2d": self._convolution,
            "aten::convolution": self._convolution,
            "aten::_convolution": self._convolution,
            "aten::linear": self._linear,
            "aten::max_pool2d": self._max_pool,
            "aten::adaptive_avg_pool2d": self._mean,
            "aten::mean": self._mean,
            "aten::layer_norm": self._layer_norm,
            "aten::scaled_dot_product_attention": self._attention,
        }.get(ir.op_name(node))
        if rule is not None and is_float(source(node)):
            rule(node, ir.arguments(node))

    def _linear(self, node: fx.Node, given: dict[str, Any]) -> None:
        if (weights := _weights(given)) and weights[0].ndim == 2:
            self._fuse(node, Product, [given["input"]], *weights, None)

    def _convolution(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, weights = given["input"], _weights(given)
        if not weights or given.get("transposed") or isinstance(given["padding"], str):
            return
        weight, channels = weights[0], fake(x).shape[1]
        if weight.ndim != 4 or fake(x).ndim != 4:
            return
        window = _window(node, weight.shape[2:], given["stride"], given)
        if given["groups"] == 1 and channels <= FEW_CHANNELS:
            self._fuse(node, Product, [without_casts(x)], *weights, window)
        elif given["groups"] == 1:
            self._fuse(node, Product, _gated(x) if window.is_pointwise else [x], *weights, window)
        elif given["groups"] == channels == len(weight) and weight[0].numel() <= MAX_TAPS:
            self._fuse(node, Slide, [x], *weights, window)

    def _max_pool(self, node: fx.Node, given: dict[str, Any]) -> None:
        if fake(node).ndim == 4:
            window = _window(node, given["kernel_size"], given["stride"] or given["kernel_size"], given)
            if window.taps[0] * window.taps[1] <= MAX_TAPS:
                self._fuse(node, Slide, [source(node)], None, None, window)

    def _mean(self, node: fx.Node, given: dict[str, Any]) -> None:
        if is_mean_of_image(node):
            x = without_casts(source(node), exact=True)
            self._fuse(node, Mean, [source(x) if is_block_average(x) else x], tuple(fake(node).shape))

    def _layer_norm(self, node: fx.Node, given: dict[str, Any]) -> None:
        x, shape = source(node), given["normalized_shape"]
        weight, bias = given["weight"], given["bias"]
        if len(shape) == 1 and shape[0] <= MAX_NORMALISED and all(map(_is_fixed, (weight, bias))):
            ones = torch.ones(shape, device=fake(x).device)
            factors = _floats(weight, ones), _floats(bias, ones * 0)
            self._fuse(node, Normalise, [without_casts(x, exact=True)], *factors, given["eps"])

    def _attention(self, node: fx.Node, given: dict[str, Any]) -> None:
        operands = [given[name] for name in ("query", "key", "value")]
        q, k, v = (fake(one).shape for one in operands)
        plain = len(q) == 4 and k == v and (q[:2], q[3:]) == (k[:2], k[3:]) and fake(node).dtype in HALVES
        if not plain or given["dropout_p"] or given["is_causal"] or q[3] > MAX_HEAD or q[3] % 8:
            return
        scale, last = q[3] ** -0.5 if given["scale"] is None else given["scale"], node
        after = only_user(node)
        if after and all(one.target is aten.reshape.default for one in (*operands, after)):
            before = [source(one) for one in operands]
            wanted = [(*fake(after).shape[:2], *shape[2:]) for shape in (q, k, v)]
            if [fake(one).shape for one in (*before, after)] == [*wanted, wanted[0]]:
                operands, last = before, after
        query = operands[0]
        scaled = ir.op_name(query) == "aten::mul" and isinstance(query.args[1], int | float)
        if scaled and fake(source(query)).dtype == fake(query).dtype:
            operands[0], scale = source(query), scale * query.args[1]
        step = Attend(self._tuner, Ending(fake(node).dtype), scale, (q[0], q[1]))
        self._replace(last, step, [*operands, given["attn_mask"]])

    def moves(self, node: fx.Node) -> None:
        if not is_move(node):
            return
        chain = [node]
        while (user := only_user(chain[-1])) and is_move(user):
            chain.append(user)
        ops = [(one.target, one.args[1:], one.kwargs) for one in chain if not is_cast(one)]

        def moves(tensor: torch.Tensor) -> torch.Tensor:
            for op, args, kwargs in ops:
                tensor = op(tensor, *args, **kwargs)  # type: ignore[operator]
            return tensor

        readers = [user.target for user in ending_after(chain[-1])[0].users]
        for_images = any(isinstance(one, Mean) or getattr(one, "window", None) for one in readers)
        self._fuse(chain[-1], Rearrange, [source(node)], moves, for_images and fake(chain[-1]).ndim == 4)


def _is_fixed(node: fx.Node | None) -> bool:
    return node is None or ir.is_constant(node)


def _floats(node: fx.Node | None, default: torch.Tensor) -> torch.Tensor:
    return default if node is None else ir.attribute(node).float().expand_as(default).contiguous()


def _weights(given: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A layer's weight and its bias in float32, if they are constants and the layer is a 16-bit one."""
    weight, bias = given["weight"], given["bias"]
    if not (_is_fixed(weight) and _is_fixed(bias)) or fake(weight).dtype not in HALVES:
        return None
    if bias is not None and fake(bias).ndim > 1:
        return None
    return ir.attribute(weight), _floats(bias, torch.zeros(len(fake(weight)), device=fake(weight).device))


def _window(node: fx.Node, taps: Any, stride: Any, given: dict[str, Any]) -> Window:
    def pair(numbers: Any) -> tuple[int, ...]:
        numbers = [numbers] if isinstance(numbers, int) else numbers
        return int(numbers[0]), int(numbers[-1])

    return Window(*map(pair, (taps, stride, given["padding"], given["dilation"], fake(node).shape[2:])))


def _gated(x: fx.Node) -> list[fx.Node]:
    """An image as its two factors, where it is a product with one number for each channel."""
    if x.target is aten.mul.Tensor and len(x.users) == 1 and len(x.all_input_nodes) == 2:
        for image, gate in (x.all_input_nodes, x.all_input_nodes[::-1]):
            shapes = fake(image).shape, fake(gate).shape
            alike = fake(image).dtype == fake(gate).dtype == fake(x).dtype
            if alike and shapes == (fake(x).shape, (*fake(x).shape[:2], 1, 1)):
                return [image, gate]
    return [x]
