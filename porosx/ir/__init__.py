"""The intermediate representation: its invariants, and the operations on it that all stages share.

A graph is an `fx.GraphModule` whose

- placeholders are tensors, traced as contiguous, and whose output is one flat tuple of tensors and numbers;
- `call_function` nodes are op overloads before dispatch (`aten.conv2d.default`, not `aten.convolution`),
  `operator.getitem`, or arithmetic on symbolic numbers (`aten.sym_size.int`, `operator.mul`);
- `get_attr` nodes are tensors set directly on the module. They are constants, shared with the model and so
  never written, unless `meta["state"]` is set: those are the model's state, which calls read and write.

`node.meta` holds

    "val"     a fake tensor, a symbolic number, a tuple or list of them, or None; one fake mode for each graph
    "origin"  the `Origin`. Nodes that replace an op inherit it; a cast that a pass adds has none
    "keep"    why the op must stay in PyTorch, if it must. No pass fuses, decomposes or retypes such an op
    "range"   the `ShapeRange` of a tensor with symbolic sizes; None where it has no bound.
              Capture sets it on placeholders, and the marking pass everywhere else

The marking pass also sets `graph.meta["symbols"]`, the `Range` of each bounded sympy symbol.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from porosx.calls.signature import ShapeRange
from porosx.ir.fake_tensors import fake_of
from porosx.ir.result_cache import ResultCache
from porosx.process import may_draw, preserved_generators
from porosx.utils import compat
from porosx.utils.compat import FakeTensorMode, enable_python_dispatcher, tree_leaves

OpOverload = compat.OpOverload
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True, eq=False)
class Origin:
    """One op of the user's model. Nodes that share an `Origin` object count as one op."""

    op: str
    """As the model names it, without an in-place underscore: `aten::relu`."""
    module: str = ""
    """The path of the submodule that ran it: `layer1.0.conv1`."""
    source: str = ""
    """`file:line`."""


def origin(node: fx.Node) -> Origin | None:
    return node.meta.get("origin")


def value(arg: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return fx.node.map_arg(arg, lambda node: node.meta["val"])


def tensors(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that a node produces."""
    found = node.meta.get("val")
    if isinstance(found, torch.Tensor):
        return [found]
    return [leaf for leaf in tree_leaves(found) if isinstance(leaf, torch.Tensor)]


def out_of_place(name: str) -> str:
    """`aten::relu_` as `aten::relu`, and `aten::__iand__` as `aten::__and__`."""
    if name.endswith("__"):
        return name.replace("::__i", "::__") if not name.endswith("::__invert__") else name
    return name.removesuffix("_")


def op_name(node: fx.Node) -> str:
    """The name of what a node calls, without overload or in-place underscore."""
    if isinstance(node.target, OpOverload):
        return _name_of(node.target)
    return getattr(node.target, "__name__", str(node.target))


@functools.cache
def _name_of(op: OpOverload) -> str:
    return out_of_place(op._schema.name)


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An op's arguments by their names in its schema, in order, with defaults filled in."""
    assert isinstance(node.target, OpOverload)
    args, kwargs = node.args, node.kwargs
    return {
        name: args[index] if index < len(args) else kwargs.get(name, copy.copy(default))
        for index, (name, default) in enumerate(_parameters(node.target))
    }


def is_scalar(node: fx.Node) -> bool:
    """Whether the node is a number, such as a size, rather than a tensor."""
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_getitem(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_constant(arg: Any) -> bool:
    return isinstance(arg, fx.Node) and arg.op == "get_attr" and not arg.meta.get("state")


def is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) or size.node.expr.is_number for size in tensor.shape)


def attribute(node: fx.Node) -> torch.Tensor:
    """The real tensor behind a `get_attr` node."""
    return getattr(node.graph.owning_module, str(node.target))


def shape_range(node: fx.Node) -> ShapeRange | None:
    """The shapes that a tensor takes, or None where they have no bound."""
    tensor = node.meta["val"]
    if is_static(tensor):
        shape = tuple(map(int, tensor.shape))
        return ShapeRange(shape, shape, shape)
    return node.meta.get("range")


def placeholders(graph: fx.GraphModule) -> list[fx.Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def outputs(graph: fx.GraphModule) -> list[Any]:
    return list(graph.graph.output_node().args[0])  # type: ignore[arg-type]


def calls(graph: fx.GraphModule) -> Iterator[fx.Node]:
    """The `call_function` nodes, in order. The graph may be edited meanwhile."""
    return (node for node in graph.graph.nodes if node.op == "call_function")


def constants(graph: fx.GraphModule) -> list[torch.Tensor]:
    """The real tensors of a graph's constants, in the order of their nodes."""
    return [attribute(node) for node in graph.graph.nodes if is_constant(node)]


def state(graph: fx.GraphModule) -> list[torch.Tensor]:
    """The real tensors of the model's state that a graph uses."""
    return [attribute(node) for node in graph.graph.find_nodes(op="get_attr") if node.meta.get("state")]


@contextlib.contextmanager
def preserving(graphs: Iterable[fx.GraphModule], device: torch.device) -> Iterator[None]:
    """Undo afterwards all that running the graphs can change: their state, and torch's generators."""
    graphs = list(graphs)
    draws = any(may_draw(node.target) for graph in graphs for node in calls(graph))
    saved = [(tensor, tensor.clone()) for graph in graphs for tensor in state(graph)]
    try:
        with preserved_generators() if draws else contextlib.nullcontext():
            yield
    finally:
        for tensor, before in saved:
            tensor.detach().copy_(before)


def fake_mode(graph: fx.GraphModule) -> FakeTensorMode:
    if "fake_mode" not in graph.meta:
        modes = (getattr(t, "fake_mode", None) for node in graph.graph.nodes for t in tensors(node))
        graph.meta["fake_mode"] = next(filter(None, modes), None) or FakeTensorMode(shape_env=ShapeEnv())
    return graph.meta["fake_mode"]


@contextlib.contextmanager
def caching_results(graph: fx.GraphModule) -> Iterator[None]:
    """Inside, `add_call` works out each distinct call on symbolic sizes only once."""
    graph.meta["results"] = ResultCache(fake_mode(graph))
    try:
        yield
    finally:
        graph.meta.pop("results", None)


def add_call(
    graph: fx.GraphModule, op: Callable[..., Any], *args: Any, like: fx.Node | None = None, **kwargs: Any
) -> fx.Node:
    """A new node at the graph's insertion point, with its fake value, and the origin of `like`."""
    mode, fakes, named = fake_mode(graph), value(args), value(kwargs)

    def run() -> Any:
        with mode, enable_python_dispatcher():
            return op(*fakes, **named)

    cache = graph.meta.get("results")
    compute = functools.partial(cache.call, op, fakes, named, run) if cache else run
    result = ResultCache(mode, symbolic=False).call(op, fakes, named, compute)
    node = graph.graph.call_function(op, args, kwargs)
    node.meta["val"] = result
    if like is not None and origin(like) is not None:
        node.meta["origin"] = origin(like)
    return node


def add_constant(graph: fx.GraphModule, tensor: torch.Tensor) -> fx.Node:
    """A new constant at the graph's insertion point."""
    number = graph.meta.get("constants", 0)
    while hasattr(graph, f"constant_{number}"):
        number += 1
    graph.meta["constants"] = number + 1
    tensor = tensor.detach()
    graph.register_buffer(f"constant_{number}", tensor)
    node = graph.graph.get_attr(f"constant_{number}")
    node.meta["val"] = fake_of(fake_mode(graph), tensor)
    return node


def execute(
    graph: fx.GraphModule, inputs: Any, step: Callable[[fx.Node, Any, Any], Any] | None = None
) -> list[Any]:
    """Run a graph node by node, freeing values as it goes. `step(node, args, kwargs)` replaces each call."""
    values: dict[fx.Node, Any] = dict(zip(placeholders(graph), inputs, strict=True))
    uses = {node: len(node.users) for node in graph.graph.nodes}
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            values[node] = attribute(node)
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = step(node, args, kwargs) if step else node.target(*args, **kwargs)
            for used in node.all_input_nodes:
                uses[used] -= 1
                if not uses[used]:
                    del values[used]
    return list(fx.node.map_arg(outputs(graph), values.__getitem__))


_PRODUCTS = re.compile(
    r"aten::_?(conv.*|.*linear|.*mm|.*mv|.*matmul|.*dot|einsum|.*attention.*|(lstm|gru|rnn_relu|rnn_tanh)(_cell)?)"
    r"|porosx::quantized_.*"
)


def is_product(node: fx.Node) -> bool:
    """Whether an op is a convolution or a matrix product, or is built on them."""
    return _PRODUCTS.fullmatch(op_name(node)) is not None


def engine_call(index: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Marks where the `index`-th lowered segment runs. The runtime puts a session in its place."""
    raise TypeError("an assembled graph runs only through a porosx Program")
