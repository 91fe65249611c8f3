"""What the arguments of a Dynamo graph are, and the same graph with some of them built in."""

from __future__ import annotations

import copy
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from porosx import ir
from porosx.utils.compat import enter_autocast, exit_autocast, set_grad_enabled


class Role(enum.Enum):
    INPUT = enum.auto()
    WEIGHT = enum.auto()
    STATE = enum.auto()
    """A weight that the graph turns out to write."""
    NUMBER = enum.auto()
    """A size or a Python number. Dynamo passes a float as a 0-d tensor."""
    OTHER = enum.auto()


class Place(NamedTuple):
    """One size of one of the graph's arguments."""

    argument: int
    axis: int


def roles(graph: fx.GraphModule, examples: Sequence[Any]) -> list[Role]:
    """To be called while Dynamo compiles: it drops what it knows of the arguments afterwards."""
    return [_role(node, example) for node, example in zip(ir.placeholders(graph), examples, strict=True)]


def _role(node: fx.Node, example: Any) -> Role:
    wrapped = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
    if wrapped or isinstance(example, (*ir.SYMBOLIC, int, float)):
        return Role.NUMBER
    if type(example) not in (torch.Tensor, nn.Parameter) or example.layout != torch.strided:
        return Role.OTHER
    # A static key-value cache is marked as a module's tensors are, but comes as an argument.
    is_static = hasattr(example, "_dynamo_static_input_type")
    of_module = is_static and node.meta["grapharg"].source.guard_source.is_unspecialized_nn_module()
    return Role.WEIGHT if of_module or isinstance(example, nn.Parameter) else Role.INPUT


def specialise(
    graph: fx.GraphModule, fixed: Mapping[int, Any], autocast: Mapping[str, torch.dtype]
) -> nn.Module:
    """A graph for inference that takes only the arguments whose positions are not in `fixed`.

    One that is fixed to a `Place` is read from that tensor's shape.
    """
    module = fx.GraphModule(graph, copy.deepcopy(graph.graph), "DynamoGraph").eval()
    body, placeholders = module.graph, ir.placeholders(module)
    with body.inserting_before(next(node for node in body.nodes if node.op != "placeholder")):
        for index, value in fixed.items():
            if isinstance(value, Place):
                value = body.call_method("size", (placeholders[value.argument], value.axis))
            _fix(module, placeholders[index], value)
        entered = [body.call_function(enter_autocast, pair) for pair in autocast.items()]
    with body.inserting_before(body.output_node()):
        for context in reversed(entered):
            body.call_function(exit_autocast, (context,))
    for index in fixed:
        body.erase_node(placeholders[index])
    for node in body.find_nodes(op="call_function", target=set_grad_enabled):
        body.erase_node(node)
    for node in body.nodes:
        node.target = _TRACEABLE.get(node.target, node.target)
        # Dynamo's fake values and types describe the graph as it was.
        node.meta, node.type = {key: node.meta[key] for key in _ORIGIN if key in node.meta}, None
    module.recompile()
    return module


def _enter_autocast(*settings: Any) -> torch.autocast:
    context = torch.autocast(*settings)
    context.__enter__()
    return context


def _exit_autocast(context: torch.autocast) -> None:
    context.__exit__(None, None, None)


# Under a tracer, torch's own two only leave a node behind, and switch nothing.
_TRACEABLE = {enter_autocast: _enter_autocast, exit_autocast: _exit_autocast}
_ORIGIN = ("stack_trace", "nn_module_stack")


def _fix(module: fx.GraphModule, node: fx.Node, value: Any) -> None:
    if isinstance(value, torch.Tensor):
        for user in list(node.users):
            if user.op == "call_method" and user.target == "item":
                _substitute(user, value.item())
                module.graph.erase_node(user)
        if node.users:
            module.register_buffer(f"fixed_{node.name}", value)
            value = module.graph.get_attr(f"fixed_{node.name}")
    _substitute(node, value)


def _substitute(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.node.map_arg(
            (user.args, user.kwargs), lambda n: value if n is node else n
        )
