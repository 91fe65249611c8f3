"""Accessors for TorchScript's IR (nodes, schemas and source locations), and inlining."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from porosx import ir
from porosx.errors import summary

# PyTorch's stubs for these classes leave out most of their methods.
Graph = Any
Block = Any
Node = Any
Value = Any
Type = Any
AttributePath = tuple[tuple[str, Type], ...]

_MODULE = "name_of_module"
_SUBMODULE = "porosx::Submodule"
_BLOCKS = {"prim::If": 2, "prim::Loop": 1}
_LOCATION = re.compile(r'File "(.+?)", line (\d+)|^(\S.*?)\((\d+)\): ', re.MULTILINE)
_TORCH = os.path.dirname(torch.__file__) + os.sep


class GraphBreak(Exception):
    """A node cannot be part of a straight-line graph. The report shows the message as the reason."""


def reason(error: Exception) -> str:
    return str(error) if isinstance(error, GraphBreak) else f"it cannot be traced: {summary(error, 200)}"


# Each of TorchScript's iterators ends with a C++ exception, which is slow. These five never get that far.


def inputs(node: Node) -> list[Value]:
    return [node.inputsAt(index) for index in range(node.inputsSize())]


def outputs(node: Node) -> list[Value]:
    return [node.outputsAt(index) for index in range(node.outputsSize())]


def results(block: Block) -> list[Value]:
    return inputs(block.returnNode())


def blocks(node: Node) -> list[Block]:
    count = _BLOCKS.get(node.kind())
    return list(itertools.islice(node.blocks(), count)) if count else []


def body(block: Block) -> list[Node]:
    """The nodes directly in a block."""
    found, start = [], block.paramNode()
    node = block.returnNode().prev()
    while node is not start:
        found.append(node)
        node = node.prev()
    return found[::-1]


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes and all that their blocks hold, in program order."""
    for node in nodes:
        yield node
        for block in blocks(node):
            yield from walk(body(block))


def inlined(graph: Graph, module: Any = None) -> Graph:
    """A copy of a graph with the bodies of all that it calls. For a method, pass its C++ module.

    Submodules are inlined here, because TorchScript's record of where a node came from leaves out
    the names of module lists.
    """
    graph, callees = _own_code(graph, module, ())
    for call, callee in zip(graph.findAllNodes(_SUBMODULE), callees, strict=True):
        _expand(graph, call, callee)
    return graph


class _Callee(NamedTuple):
    module: Any
    method: str
    path: tuple[str, ...]


def _expand(graph: Graph, call: Node, callee: _Callee) -> None:
    """From the top down, so that each node is copied into place once, however deep its module lies."""
    code, callees = _own_code(callee.module._get_method(callee.method).graph, callee.module, callee.path)
    before = call.prev()
    with graph.insert_point_guard(call):
        (result,) = graph.insertGraph(code, inputs(call))
    inner: list[Node] = []
    node = call.prev()
    while callees and node is not before:
        inner[:0] = [node] if node.kind() == _SUBMODULE else node.findAllNodes(_SUBMODULE)
        node = node.prev()
    call.output().replaceAllUsesWith(result)
    call.destroy()
    for pair in zip(inner, callees, strict=True):
        _expand(graph, *pair)


def _own_code(graph: Graph, module: Any, path: tuple[str, ...]) -> tuple[Graph, list[_Callee]]:
    """A copy with all calls inlined but those of submodules, which are marked, and listed in order."""
    graph, callees = graph.copy(), []
    root = next(graph.inputs()) if module is not None else None
    for call in graph.findAllNodes("prim::CallMethod"):
        steps = attribute_path(call.inputsAt(0), root)
        if steps is not None and (callee := _submodule(module, steps)) is not None:
            callees.append(_Callee(callee, call.s("name"), (*path, *(name for name, _ in steps))))
            mark = graph.create(_SUBMODULE, inputs(call)).insertBefore(call)
            call.output().replaceAllUsesWith(mark.output().setType(call.output().type()))
            call.destroy()
    left = None
    # One pass is not enough: a function that has run with optimisation off keeps the calls that it makes.
    while (calls := _calls(graph)) and calls != left:
        left = calls
        torch._C._jit_pass_inline_fork_wait(graph)
        torch._C._jit_pass_inline(graph)
    name = ".".join(path)
    for node in walk(body(graph.block())) if path else ():
        if node.kind() not in ("prim::Constant", "prim::GetAttr"):
            node.s_(_MODULE, name)
    return graph, callees


def _calls(graph: Graph) -> list[int]:
    kinds = ("prim::CallMethod", "prim::CallFunction", "prim::fork")
    return [call.output().unique() for kind in kinds for call in graph.findAllNodes(kind)]


def has_child(module: Any, name: str) -> bool:
    """Whether an attribute of a C++ module is a submodule."""
    return torch._C.ModuleDict(module).contains(name)  # type: ignore[attr-defined]


def forward_schema(module: Any) -> torch.FunctionSchema:
    return module.forward.schema


def _submodule(module: Any, steps: AttributePath) -> Any:
    for name, of in steps:
        if of.kind() != "ClassType" or not has_child(module, name):
            return None
        module = module.getattr(name)
    return module


def attribute_path(value: Value, root: Value) -> AttributePath | None:
    """The attributes that lead from `root` to `value`, or None if it is reached in another way."""
    if value is root:
        return ()
    node = value.node()
    before = attribute_path(node.input(), root) if node.kind() == "prim::GetAttr" else None
    return None if before is None else (*before, (node.s("name"), value.type()))


def reads(node: Node) -> list[Value]:
    """Every value that a node or its blocks use."""
    found = list(node.inputs())
    for block in blocks(node):
        for inner in [*block.nodes(), block.returnNode()]:
            found += reads(inner)
    return found


def defines(nodes: Iterable[Node]) -> set[Value]:
    """Every value that the nodes or their blocks make."""
    found: set[Value] = set()
    for node in walk(nodes):
        found.update(node.outputs(), *(block.inputs() for block in blocks(node)))
    return found


def schema(node: Node) -> torch.FunctionSchema | None:
    return parse(node.schema())


@functools.cache
def parse(text: str) -> torch.FunctionSchema | None:
    """A schema with `...` in it says nothing of use."""
    return None if text == "(no schema)" or "..." in text else torch._C.parse_schema(text)


def operator(node: Node) -> ir.OpOverload | None:
    """The overload that a node calls, whether the dispatcher has it or only TorchScript."""
    found = schema(node)
    if found is None:
        return None
    namespace, name = found.name.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), name, None), found.overload_name or "default", None)


def kinds(of: Type) -> set[str]:
    """The kinds of type that a type is made of, such as `ListType` and `TensorType`."""
    kind = of.kind()
    if kind in ("ClassType", "InterfaceType", "TensorType", "IntType", "BoolType"):
        return {kind}
    return {kind}.union(*map(kinds, of.containedTypes()))


def is_tensor(value: Value) -> bool:
    return value.type().kind() == "TensorType"


def holds_tensor(value: Value) -> bool:
    return "TensorType" in kinds(value.type())


def origin(node: Node) -> ir.Origin:
    path = node.s(_MODULE) if node.hasAttribute(_MODULE) else ""
    places = [f"{a or c}:{b or d}" for a, b, c, d in _LOCATION.findall(node.sourceRange())]
    # A trace records the whole Python stack, and the user's own line says more than PyTorch's.
    own = [place for place in places if not place.startswith((_TORCH, "code/"))]
    return ir.Origin(ir.out_of_place(node.kind()), path, next(iter(own or places), ""))


def is_users(node: Node) -> bool:
    """Whether a node is from the model's own code, and not from a layer of this or another copy of torch."""
    if place := node.sourceRange():
        return "/torch/nn/" not in place.replace(os.sep, "/")
    # Reading a tensor's property has no place of its own. What uses it has, or else the branch around that.
    users = [use.user for value in outputs(node) for use in value.uses()]
    users = [one.owningBlock().owningNode() if one.kind() == "prim::Return" else one for one in users]
    return any(one is None or not one.sourceRange() or is_users(one) for one in users)


def make_tuple(of: Type, items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the class that TorchScript would return."""
    if of.annotation_str.startswith("Tuple["):
        return tuple(items)
    # Only running a graph reveals the fields of a named tuple.
    graph: Graph = torch._C.Graph()
    empty = graph.create("prim::TupleConstruct", [graph.insertConstant(None) for _ in items])
    graph.registerOutput(graph.insertNode(empty).output().setType(of))
    with torch.jit.optimized_execution(False):
        return type(torch._C._create_function_from_graph("fields", graph)())(*items)


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    """The integer that stands for a dtype in TorchScript."""
    return torch.ops.aten.add.int(dtype, 0)


def split_arguments(op: ir.OpOverload, args: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    """A node's inputs as the positional and keyword arguments of its op."""
    pairs = list(zip(_keywords(op), args, strict=True))
    return [arg for name, arg in pairs if not name], {name: arg for name, arg in pairs if name}


@functools.cache
def _keywords(op: ir.OpOverload) -> list[str | None]:
    return [parameter.name if parameter.kwarg_only else None for parameter in op._schema.arguments]


def dtype_of(code: int) -> torch.dtype:
    return next(d for d in vars(torch).values() if isinstance(d, torch.dtype) and dtype_code(d) == code)
