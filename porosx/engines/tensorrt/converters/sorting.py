"""Top-k and sorting."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.tensorrt.converters.indexing import gather_elements
from porosx.engines.tensorrt.converters.logic import isnan
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.predicates import fakes
from porosx.engines.tensorrt.registry import converter
from porosx.engines.tensorrt.shape_ops import product
from porosx.engines.tensorrt.value import Size, Value
from porosx.passes.decompositions import size_bounds

aten = torch.ops.aten

MAX_K = 3840


def keeps_too_many(node: fx.Node) -> str | None:
    result, graph = ir.tensors(node)[0], node.graph.owning_module
    assert graph is not None
    most = size_bounds(graph, result.shape[fakes(node).get("dim", 0)])[1] if result.ndim else 1
    return f"TensorRT orders at most {MAX_K} elements" if most is None or most > MAX_K else None


@converter(aten.topk, unless=keeps_too_many)
def topk(net: Network, x: Value, k: Size, dim: int, largest: bool, ordered: bool) -> tuple[Value, Value]:
    if not x.ndim:
        return x, net.constant(0)
    keys = net.movedim(_keys(net, x), dim, -1)
    rows = net.reshape(keys, [product(keys.shape[:-1]), keys.size(-1)])
    operation = net.trt.TopKOperation.MAX if largest else net.trt.TopKOperation.MIN
    if isinstance(k, int):
        layer = net.layer("topk", rows, operation, k, 1 << 1)
    else:
        layer = net.layer("topk", rows, operation, 1, 1 << 1, inputs={1: k.to(torch.int32)})
    indices = net.movedim(net.reshape(net.wrap(layer.get_output(1)), [*keys.shape[:-1], k]), -1, dim)
    return gather_elements(net, x, dim, indices), indices.to(torch.int64)


@converter(aten.sort.default, aten.sort.stable, unless=keeps_too_many)
def sort(net: Network, x: Value, *, dim: int, descending: bool, stable: Any = None) -> tuple[Value, Value]:
    return topk(net, x, x.size(dim) if x.ndim else 1, dim, descending, True)


@converter(aten.argsort.default, aten.argsort.stable, unless=keeps_too_many)
def argsort(net: Network, x: Value, *, dim: int, descending: bool, stable: Any = None) -> Value:
    return sort(net, x, dim=dim, descending=descending)[1]


@converter(aten.msort, unless=keeps_too_many)
def msort(net: Network, x: Value) -> Value:
    return sort(net, x, dim=0, descending=False)[0]


def _keys(net: Network, x: Value) -> Value:
    """Finite numbers in PyTorch's order, where NaN is above infinity."""
    if not x.is_floating_point:
        return x.to(torch.int32) if x.dtype == torch.bool else x
    top = torch.finfo(torch.float32).max
    return net.where(isnan(net, x), top * 0.75, net.clamp(x.widened() * 0.25, -top / 2, top / 2))
