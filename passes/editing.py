"""Small tools that the passes share for reading and editing a graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from porosx import ir
from porosx.ir.tape import decide
from porosx.passes.manager import PassContext
from porosx.utils.compat import tree_leaves

T = TypeVar("T")
aten = torch.ops.aten


def names(text: str) -> frozenset[str]:
    """A set of ATen ops, as `ir.op_name` gives them, from their names separated by spaces."""
    return frozenset(f"aten::{name}" for name in text.split())


CONVOLUTIONS = names("""conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution _convolution""")
MATRIX_PRODUCTS = names("matmul mm bmm mv addmm baddbmm addbmm addmv einsum tensordot linalg_matmul")
RESHAPES = names("view _unsafe_view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
PERMUTES = names("permute transpose t numpy_T mT swapaxes swapdims movedim moveaxis")
ACTIVATIONS = names("relu relu6 hardtanh leaky_relu elu gelu silu mish hardswish hardsigmoid sigmoid tanh")
SPLITS = names("split split_with_sizes chunk tensor_split unsafe_split unsafe_split_with_sizes unsafe_chunk")


def source(node: fx.Node) -> fx.Node:
    """The tensor that an op works on: its first argument."""
    return node.all_input_nodes[0]


def operands(node: fx.Node) -> list[float]:
    """The plain numbers that an op computes with, as opposed to its sizes and axes."""
    assert isinstance(node.target, ir.OpOverload)
    pairs = zip(node.target._schema.arguments, ir.arguments(node).values(), strict=True)
    return [given for one, given in pairs if isinstance(given, int | float) and "int" not in str(one.type)]


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of sizes are equal for every input. It adds no guard."""
    return len(first) == len(second) and all(
        statically_known_true(a == b) for a, b in zip(first, second, strict=True)
    )


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have the same type, device and shape, and their elements in the same order."""
    if (first.dtype, first.device, first.layout) != (second.dtype, second.device, second.layout):
        return False
    if first.layout != torch.strided or not same_sizes(first.shape, second.shape):
        return False
    return all(
        statically_known_true(size == 1) or statically_known_true(a == b)
        for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True)
    )


def static(size: Any) -> int | None:
    """A size as a plain number, or None if it varies."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def symbols(value: Any) -> set[sympy.Symbol]:
    """The symbols in the sizes and numbers of a fake value."""
    leaves = [value] if isinstance(value, torch.Tensor) else tree_leaves(value)
    found = (n for leaf in leaves for n in (leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]))
    return {symbol for n in found if isinstance(n, ir.SYMBOLIC) for symbol in n.node.expr.free_symbols}


def new_symbols(node: fx.Node) -> set[sympy.Symbol]:
    """The data-dependent sizes and numbers that an op, such as `nonzero` or `item`, introduces."""
    found = symbols(node.meta["val"])
    return found and found - symbols([used.meta["val"] for used in node.all_input_nodes])


def sizes(graph: fx.GraphModule, node: fx.Node) -> list[Any]:
    """A tensor's shape as arguments for an op, with new nodes for the sizes that vary."""
    return [
        ir.add_call(graph, aten.sym_size.int, node, axis) if size is None else size
        for axis, size in enumerate(map(static, node.meta["val"].shape))
    ]


def compute_dtype(node: fx.Node, context: PassContext) -> torch.dtype:
    """The type that a product is to run in."""
    dtype = node.meta["val"].dtype
    return (context.options.compute_dtype or dtype) if dtype == torch.float32 else dtype


def is_lowered_in_fp16(node: fx.Node, context: PassContext) -> bool:
    """Whether a product is headed for the engine in float16, the type that the speed passes are tuned for."""
    return compute_dtype(node, context) == torch.float16 and context.supports(node) is None


def permutation(node: fx.Node) -> list[int]:
    """The `dims` with which `aten.permute` does what one of `PERMUTES` does."""
    assert isinstance(node.target, ir.OpOverload)
    # Each axis gets a size of its own, by which it is recognised afterwards.
    probe = torch.empty([axis + 2 for axis in range(node.meta["val"].ndim)], device="meta")
    return [size - 2 for size in node.target(probe, *node.args[1:], **node.kwargs).shape]


def add_like(graph: fx.GraphModule, model: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new call that stands for `model`: it has its origin, and stays in PyTorch if that one must."""
    node = ir.add_call(graph, op, *args, like=model, **kwargs)
    if model.meta.get("keep"):
        node.meta["keep"] = model.meta["keep"]
    return node


def repeat_on(graph: fx.GraphModule, call: fx.Node, tensor: fx.Node) -> fx.Node:
    """The same call again, with another tensor as its first argument."""
    return add_like(graph, call, call.target, tensor, *call.args[1:], **call.kwargs)


def set_arguments(node: fx.Node, **changes: Any) -> None:
    """Change some arguments of an op, by their names in its schema."""
    assert isinstance(node.target, ir.OpOverload)
    order = [argument.name for argument in node.target._schema.arguments if not argument.kwarg_only]
    given = ir.arguments(node) | changes
    count = max([len(node.args), *(order.index(name) + 1 for name in changes if name in order)])
    node.args = tuple(given[name] for name in order[:count])
    node.kwargs = {name: given[name] for name in (*node.kwargs, *changes) if name not in order[:count]}


def replace(node: fx.Node, replacement: Any) -> None:
    """Erase a node, and give its users another node, or a number, in its place."""
    for user in list(node.users):
        given = (user.args, user.kwargs)
        user.args, user.kwargs = fx.node.map_arg(given, lambda used: replacement if used is node else used)
    node.graph.erase_node(node)


def drop_constants(graph: fx.GraphModule, nodes: Iterable[fx.Node]) -> None:
    """Erase those of the nodes that are constants with no user left."""
    for node in nodes:
        if node.op == "get_attr" and not node.users:
            graph.graph.erase_node(node)


def magnitude(tensor: torch.Tensor) -> torch.Tensor:
    """The largest absolute value among the finite elements, as a 0-d tensor."""
    if not tensor.numel():
        return tensor.new_zeros(())
    return tensor.abs().nan_to_num_(nan=0.0, posinf=0.0).amax()


def judge_peaks(rule: Callable[[float], T], tensors: Sequence[torch.Tensor]) -> list[T]:
    """`rule` of each tensor's `magnitude`, as for `decide`. One whose elements are finite is not copied."""
    found = decide(functools.partial(_of_extremes, rule), list(map(extremes, tensors)))
    return [(one or decide(rule, [[magnitude(t)]]))[0] for one, t in zip(found, tensors, strict=True)]


def _of_extremes(rule: Callable[[float], T], low: float, high: float) -> list[T]:
    return [rule(max(abs(low), abs(high)))] if math.isfinite(low) and math.isfinite(high) else []


def extremes(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """The least and the greatest element: NaN if it holds one, and 0 if it is empty."""
    return torch.aminmax(tensor) if tensor.numel() else [tensor.new_zeros(())] * 2
