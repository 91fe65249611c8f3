"""Run a user's pass, then restore the conventions of `porosx.ir`, which it need not know."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from porosx import ir
from porosx.errors import summary
from porosx.ir.fake_tensors import fake_of
from porosx.passes.editing import replace
from porosx.passes.manager import PassContext
from porosx.process import isolated_trace
from porosx.utils.compat import enable_python_dispatcher, tree_leaves, tree_map_only


@dataclass(frozen=True)
class Registration:
    """A user's pass, and the pass that it runs next to."""

    function: Callable[..., Any]
    name: str
    before: str | None
    after: str | None


class UserPass:
    def __init__(self, registration: Registration) -> None:
        self.function = registration.function
        self.__name__ = registration.name

    def __call__(self, graph: fx.GraphModule, context: PassContext) -> None:
        inputs = [dict(node.meta) for node in ir.placeholders(graph)]
        attributes = graph.graph.find_nodes(op="get_attr")
        state = {str(node.target): ir.attribute(node) for node in attributes if not ir.is_constant(node)}
        # Constants are shared with the model, and this pass might write to them.
        for name in {str(node.target) for node in attributes} - state.keys():
            graph.register_buffer(name, getattr(graph, name).detach().clone())
        before = {node: _call(node) for node in ir.calls(graph)}
        graph.recompile()

        result = self.function(graph, context) if self._takes_context() else self.function(graph)
        result = getattr(result, "graph_module", result)  # torch.fx's own passes return a PassResult
        holder = result if isinstance(result, fx.GraphModule) else graph
        if isinstance(result, fx.GraphModule | fx.Graph):
            graph.graph = result if isinstance(result, fx.Graph) else result.graph
        elif result is not None and not isinstance(result, int):
            raise TypeError(f"it returned a {type(result).__name__}; return a GraphModule, or None")

        if len(ir.placeholders(graph)) != len(inputs):
            raise ValueError(
                f"it changed the number of inputs from {len(inputs)} to {len(ir.placeholders(graph))}"
            )
        for node, meta in zip(ir.placeholders(graph), inputs, strict=True):
            node.meta = meta
        graph.graph.output_node().args = (tuple(tree_leaves(graph.graph.output_node().args[0])),)
        _adopt_attributes(graph, holder, state)
        _propagate(graph, holder, before)

    def _takes_context(self) -> bool:
        signature = inspect.signature(getattr(self.function, "forward", self.function))
        try:
            signature.bind(None, None)
        except TypeError:
            return False
        second = list(signature.parameters.values())[:2][-1]
        return second.default is second.empty or second.name in ("context", "ctx")


def _call(node: fx.Node) -> tuple[Any, ...]:
    """All that a node's fake value depends on. The last item keeps alive the values that the ids are of."""
    values = [id(used.meta.get("val")) for used in node.all_input_nodes]
    return node.target, repr((node.args, node.kwargs)), values, ir.value(node.all_input_nodes)


def _adopt_attributes(graph: fx.GraphModule, holder: fx.GraphModule, state: dict[str, torch.Tensor]) -> None:
    """Make each tensor that the graph reads a constant of its own, or the very state that it was."""
    for node in graph.graph.find_nodes(op="get_attr"):
        if node.target in state:
            node.meta["state"] = True
            if "val" not in node.meta:
                node.meta["val"] = fake_of(ir.fake_mode(graph), ir.attribute(node))
            continue
        with graph.graph.inserting_before(node):
            replace(node, ir.add_constant(graph, operator.attrgetter(str(node.target))(holder)))


def _propagate(graph: fx.GraphModule, holder: fx.GraphModule, before: dict[fx.Node, tuple[Any, ...]]) -> None:
    for node in graph.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        try:
            with graph.graph.inserting_before(node):
                _refresh(graph, holder, node, before.get(node))
        except Exception as error:
            raise ValueError(f"node {node.name} ({ir.op_name(node)}) cannot run: {summary(error)}") from error


def _refresh(
    graph: fx.GraphModule, holder: fx.GraphModule, node: fx.Node, old: tuple[Any, ...] | None
) -> None:
    node.args, node.kwargs = fx.node.map_aggregate(
        (node.args, node.kwargs),
        lambda one: ir.add_constant(graph, one) if isinstance(one, torch.Tensor) else one,
    )
    # Running an unchanged op again would give a data-dependent size a new symbol.
    if old is not None and old[:3] == _call(node)[:3]:
        return
    takes_tensors = any(isinstance(used.meta["val"], torch.Tensor) for used in node.all_input_nodes)
    is_arithmetic = node.op == "call_function" and not takes_tensors and _is_python(node.target)
    if not isinstance(node.target, ir.OpOverload) and not is_arithmetic:
        _inline(graph, holder, node)
        return
    with ir.fake_mode(graph), enable_python_dispatcher():
        # Detached, since an op such as `unsqueeze_` changes the fake value that it is given.
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, ir.value((node.args, node.kwargs)))
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
    if old is not None and old[0] is not node.target:
        node.meta.pop("keep", None)
    if old is None or old[0] is not node.target:
        _name_origin(node, ir.origin(node))


def _is_python(target: Any) -> bool:
    module = getattr(target, "__module__", None)
    return module in ("_operator", "math", "builtins") or getattr(target, "__name__", "").startswith("sym_")


def _name_origin(node: fx.Node, place: ir.Origin | None) -> None:
    if isinstance(node.target, ir.OpOverload) and not ir.is_scalar(node):
        place = place or ir.Origin("")
        node.meta["origin"] = ir.Origin(ir.op_name(node), place.module, place.source)


def _inline(graph: fx.GraphModule, holder: fx.GraphModule, node: fx.Node) -> None:
    """Replace a call of a torch function, a method or a module by the ATen ops that it runs."""
    module = holder.get_submodule(str(node.target)) if node.op == "call_module" else None
    weights = {} if module is None else dict(module.named_parameters()) | dict(module.named_buffers())
    used = [*node.all_input_nodes, *(ir.add_constant(graph, tensor) for tensor in weights.values())]

    def call(*values: Any) -> Any:
        args, kwargs = fx.node.map_arg(
            (node.args, node.kwargs), dict(zip(used, values, strict=True)).__getitem__
        )
        if module is not None:
            fakes = dict(zip(weights, values[len(values) - len(weights) :], strict=True))
            return torch.func.functional_call(module, fakes, args, kwargs)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    with isolated_trace(), ir.fake_mode(graph):
        fakes = tree_map_only(torch.Tensor, torch.Tensor.detach, ir.value(used))
        traced = make_fx(call, pre_dispatch=True)(*fakes)
    copies = dict(zip(ir.placeholders(traced), used, strict=True))
    for step in traced.graph.nodes:
        if step.op == "get_attr":
            copies[step] = ir.add_constant(graph, ir.attribute(step))
        elif step.op == "call_function":
            args, kwargs = fx.node.map_arg((step.args, step.kwargs), copies.__getitem__)
            copies[step] = ir.add_call(graph, step.target, *args, **kwargs)
            _name_origin(copies[step], ir.origin(node))
    _substitute(node, fx.node.map_arg(traced.graph.output_node().args[0], copies.__getitem__))


def _substitute(node: fx.Node, result: Any) -> None:
    """Replace a node by a node, a number, or a sequence of those that its users index."""
    for user in list(node.users):
        if isinstance(result, list | tuple) and ir.is_getitem(user) and user.args[0] is node:
            _substitute(user, result[user.args[1]])  # type: ignore[index]
    replace(node, result)
