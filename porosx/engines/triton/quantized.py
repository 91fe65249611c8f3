"""The ops of `porosx.ir.quantization` as 8-bit GEMMs between pointwise ops, which fuse with their neighbours.

In the graph a quantised value keeps its float type. A kernel that ends in `Quantize` stores it in 8 bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton.expressions import Dequantize, Quantize
from porosx.engines.triton.kernels.depthwise import Depthwise
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.gemm import Gemm
from porosx.engines.triton.patterns import (
    add_fused,
    as_floats,
    erase_unused,
    fake,
    geometry_of,
    pooling_window,
)
from porosx.engines.triton.symbolic import varies
from porosx.ir.quantization import CONV, FAKE_QUANTIZE, LINEAR, Rounding, rounding_of
from porosx.passes.editing import aten, source

_FP8_MAX, _INT8_MAX = 448, 127


def lower_quantized(graph: fx.GraphModule) -> None:
    nodes = [node for node in ir.calls(graph) if node.target in (FAKE_QUANTIZE, LINEAR, CONV)]
    lowering = _Lowering(graph)
    for node in nodes:
        with graph.graph.inserting_before(node):
            (lowering.rounding if node.target is FAKE_QUANTIZE else lowering.layer)(node)
        graph.graph.erase_node(node)
    for node in [*lowering.origins, *lowering.rounded_values]:
        erase_unused(node)


def _quantize(rounding: Rounding) -> Quantize:
    """Where its integers do not fit int8 as they are, they are stored shifted."""
    if rounding.format == "fp8":
        return Quantize(torch.float8_e4m3fn, -_FP8_MAX, _FP8_MAX, 0)
    if rounding.scaling == "token":
        return Quantize(torch.int8, -_INT8_MAX, _INT8_MAX, 0)
    low, high = -rounding.zero_point, rounding.top - rounding.zero_point
    return Quantize(torch.int8, low, high, max(-128 - low, min(0, _INT8_MAX - high)))


class _Lowering:
    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph = graph
        self._quantized: dict[tuple[fx.Node, Rounding], list[fx.Node]] = {}
        self.origins: dict[fx.Node, tuple[fx.Node, Rounding]] = {}
        """What each dequantised value is the rounding of."""

    @property
    def rounded_values(self) -> list[fx.Node]:
        return [x for x, _ in self._quantized]

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return ir.add_call(self._graph, op, *args, **kwargs)

    def _constant(self, tensor: torch.Tensor) -> fx.Node:
        return ir.add_constant(self._graph, tensor)

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        return node if fake(node).dtype == dtype else self._call(aten._to_copy.default, node, dtype=dtype)

    def _quantize(self, x: fx.Node, rounding: Rounding) -> list[fx.Node]:
        """The 8-bit tensor, and its step or that of each row."""
        if (origin := self.origins.get(x)) and origin[1] == rounding:
            x = origin[0]
        if (x, rounding) not in self._quantized:
            op = _quantize(rounding)
            if rounding.scaling == "token":
                sizes = self._call(aten.abs.default, self._cast(x, torch.float32))
                peak = self._call(aten.clamp.default, self._call(aten.amax.default, sizes, [-1], True), 1e-30)
                step = self._call(aten.div.Tensor, peak, op.high)
            else:
                step = self._constant(
                    torch.tensor(rounding.scale, dtype=torch.float32, device=fake(x).device)
                )
            read = source(x) if op.low == 0 and x.target is aten.relu.default else x  # It clamps anyway.
            self._quantized[x, rounding] = [add_fused(self._graph.graph, op, [read, step], fake(x)), step]
        return self._quantized[x, rounding]

    def _rounded(self, x: fx.Node, rounding: Rounding) -> fx.Node:
        if rounding.scaling == "none":
            return x
        op = Dequantize(_quantize(rounding).shift)
        node = add_fused(self._graph.graph, op, self._quantize(x, rounding), fake(x))
        self.origins[node] = x, rounding
        return node

    def rounding(self, node: fx.Node) -> None:
        """Each reader dequantises for itself, so that it can do so as it loads."""
        x, rounding = source(node), rounding_of(node)
        if rounding.scaling != "none":
            self._quantize(x, rounding)
        for user in list(node.users):
            if not self._pooled(user, x, rounding):
                user.replace_input_with(node, self._rounded(x, rounding))

    def _pooled(self, node: fx.Node, x: fx.Node, rounding: Rounding) -> bool:
        """Whether `node` is a max pooling that now reads the integers."""
        is_pool = ir.op_name(node) in ("aten::max_pool2d", "aten::max_pool3d")
        if not is_pool or (rounding.format, rounding.scaling) != ("int8", "static"):
            return False
        if varies(fake(x).shape[1]) or (window := pooling_window(node)) is None:
            return False
        (integers, step), graph = self._quantize(x, rounding), self._graph.graph
        least = torch.full(fake(x).shape[1:2], -128, dtype=torch.int8, device=fake(x).device)
        pooled = add_fused(
            graph, Depthwise(Epilogue(torch.int8), None, least, window), [integers], fake(node)
        )
        op = Dequantize(_quantize(rounding).shift)
        node.replace_all_uses_with(add_fused(graph, op, [pooled, step], fake(node)))
        graph.erase_node(node)
        return True

    def layer(self, node: fx.Node) -> None:
        given, rounding, result = ir.arguments(node), rounding_of(node), fake(node)
        weight, groups = ir.attribute(given["weight"]), given.get("groups", 1)
        scales = ir.attribute(given["weight_scale"]).float().flatten().expand(len(weight))
        scales = scales.where(scales != 0, 1)
        bias = as_floats(given["bias"], torch.zeros_like(scales))
        window = geometry_of(node, weight.shape[2:], given["stride"], given) if node.target is CONV else None
        op = None if rounding.scaling == "none" else _quantize(rounding)
        # Padding is read as 0, which a shifted tensor has for another value.
        if window and (groups > 1 or op is None or (op.shift and any(window.padding))):
            return self._in_floats(node, bias)
        x, *steps = self._quantize(source(node), rounding) if op else [source(node)]
        if rounding.scaling == "static":
            scales, steps = scales * rounding.scale, []
        exact = weight.half()
        inner = torch.zeros_like(bias) if steps else bias / scales
        inner = inner - (op.shift if op else 0) * exact.flatten(1).sum(1, dtype=torch.float32)
        gemm = Gemm(Epilogue(torch.float32), exact, inner, window, weight_dtype=weight.dtype)
        with ir.fake_mode(self._graph):
            y = add_fused(self._graph.graph, gemm, [x], result.new_empty(result.shape, dtype=torch.float32))
        factors = self._constant(scales.view(-1, *[1] * (weight.ndim - 2)))
        if steps:
            y = self._call(aten.mul.Tensor, self._call(aten.mul.Tensor, y, factors), steps[0])
            y = self._cast(
                self._call(aten.add.Tensor, y, self._constant(bias)) if bias.any() else y, result.dtype
            )
        else:  # With no cast, an epilogue goes on in float32.
            y = add_fused(self._graph.graph, Dequantize(0), [y, factors], result)
        node.replace_all_uses_with(y)
        return None

    def _in_floats(self, node: fx.Node, bias: torch.Tensor) -> None:
        given, dtype = ir.arguments(node), fake(node).dtype
        weight = ir.attribute(given["weight"]).float() * ir.attribute(given["weight_scale"])
        window = [*(given[name] for name in ("stride", "padding", "dilation")), False]
        node.replace_all_uses_with(
            self._call(
                aten.convolution.default,
                self._rounded(source(node), rounding_of(node)),
                *(self._constant(one.to(dtype)) for one in (weight, bias)),
                *window,
                [0] * len(given["stride"]),
                given["groups"],
            )
        )
