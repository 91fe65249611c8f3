"""The shell: the TorchScript that remains once each region is outlined into a module of its own."""

# No `from __future__ import annotations`: TorchScript reads those of `_call_region` as objects.
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from porosx.capture.torchscript import building, nodes
from porosx.capture.torchscript.nodes import Graph, Node, Value
from porosx.capture.torchscript.program import ScriptProgram
from porosx.capture.torchscript.region_formation import ScriptSubgraph
from porosx.errors import CaptureError, FileError
from porosx.ir.captured import ShellOp

ScriptModule = torch.jit.ScriptModule
_MODEL = "model"


class ScriptShell:
    """A module with the children `model`, `region_0`, `region_1`..., whose `forward` calls the regions.

    All of its state is the model's own.
    """

    def __init__(self, module: ScriptModule, ops: Sequence[ShellOp]) -> None:
        children = dict(module.named_children())
        if _MODEL not in children:
            raise FileError("this ScriptModule is not a shell around regions")
        self.ops = list(ops)
        self.model: Any = children.pop(_MODEL)
        self.regions: list[Any] = [children[f"region_{index}"] for index in range(len(children))]
        self._module: Any = module

    @staticmethod
    def from_script(module: ScriptModule) -> "ScriptShell":
        """The shell of what `to_script` returned, in this process or, through a file, in another."""
        return ScriptShell(module, [])

    def bind(self, regions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
        """The model's `forward`, with each region replaced by a Python callable."""
        return functools.partial(self._call, tuple(regions))

    def to_script(self, regions: Sequence[ScriptModule]) -> ScriptModule:
        """A module with no Python in it, which calls `regions`. Each has the schema of its original."""
        for index, (new, old) in enumerate(zip(regions, self.regions, strict=True)):
            given, wanted = (nodes.forward_schema(one).returns[0].type for one in (new, old))
            if not given.isSubtypeOf(wanted):
                raise CaptureError(f"region {index} must return {wanted}, and returns {given}")
        children = _children(self.model, regions)
        graph: Graph = self._module.forward.graph.copy()
        count = len(list(graph.inputs()))
        inputs = {name: graph.addInput().setType(child._c._type()) for name, child in children.items()}
        for use in list(next(graph.inputs()).uses()):
            use.user.output().replaceAllUsesWith(inputs[use.user.s("name")])
            use.user.destroy()
        graph.permuteInputs([0, *range(count, count + len(children)), *range(1, count)])
        graph.eraseInput(0)
        return building.module_with(children, graph, self._parameters)

    @functools.cached_property
    def _parameters(self) -> list[Any]:
        return nodes.forward_schema(self._module).arguments[1:]

    @functools.cached_property
    def _function(self) -> Any:
        """`forward`, with each call of a region going to `_call_region`."""
        graph: Graph = self._module.forward.graph.copy()
        for index, call in _region_calls(graph):
            with graph.insert_point_guard(call):
                arguments = list(call.inputs())[1:]
                packed = building.pack(graph, arguments)
                (result,) = graph.insertGraph(_python_call(), [graph.insertConstant(index), packed])
            call.output().replaceAllUsesWith(result.setType(call.output().type()))
            call.destroy()
        torch._C._jit_pass_dce(graph)
        return torch._C._create_function_from_graph("forward", graph)

    def _call(self, regions: Sequence[Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
        for parameter in self._parameters[len(args) :]:
            if parameter.name not in kwargs and not parameter.has_default_value():
                raise TypeError(f"forward() is missing the argument {parameter.name!r}")
            args += (kwargs.pop(parameter.name, parameter.default_value),)
        if kwargs:
            raise TypeError(f"forward() got an unexpected argument {next(iter(kwargs))!r}")
        frame = _Frame(regions)
        token = _frame.set(frame)
        try:
            # TorchScript's own optimiser would only profile and recompile what is left here.
            with torch.jit.optimized_execution(False), torch.no_grad():
                return self._function(self._module, *args)
        except RuntimeError:
            if frame.error is None:
                raise
        finally:
            _frame.reset(token)
        raise frame.error


@dataclass
class _Frame:
    regions: Sequence[Callable[..., Any]]
    error: BaseException | None = None


_frame: contextvars.ContextVar[_Frame] = contextvars.ContextVar("porosx_shell")


def _call_region(index: int, args: Any) -> Any:
    frame = _frame.get()
    try:
        return frame.regions[index](*args)
    except BaseException as error:  # TorchScript would turn it into a RuntimeError.
        frame.error = error
        raise


@functools.cache
def _python_call() -> Graph:
    """A graph of one node, which calls `_call_region`."""
    source = "def call(index: int, args: Any) -> Any:\n    return call_region(index, args)\n"
    unit = torch.jit.CompilationUnit()
    unit.define(source, {"call_region": torch.jit.ignore(_call_region)}.get)
    return unit.call.graph.copy()


def _region_calls(graph: Graph) -> Iterator[tuple[int, Node]]:
    for use in list(next(graph.inputs()).uses()):
        if (name := use.user.s("name")) != _MODEL:
            yield from ((int(name.removeprefix("region_")), call.user) for call in use.user.output().uses())


def _children(model: ScriptModule, regions: Sequence[ScriptModule]) -> dict[str, ScriptModule]:
    return {_MODEL: model, **{f"region_{index}": region for index, region in enumerate(regions)}}


def build_shell(
    program: ScriptProgram, subgraphs: Sequence[ScriptSubgraph], ops: Sequence[ShellOp]
) -> ScriptShell:
    """Move each subgraph into a module of its own. This uses up the program's graph."""
    graph = program.graph
    regions = [_region_module(program, subgraph) for subgraph in subgraphs]
    count = len(list(graph.inputs()))
    views = _unwritten_views(program, subgraphs)
    results: dict[Value, Value] = {}
    for subgraph, region in zip(subgraphs, regions, strict=True):
        callee = graph.addInput().setType(region._c._type())
        types = [value.type() for value in subgraph.outputs]
        with graph.insert_point_guard(subgraph.nodes[0]):
            call = building.add(graph, "prim::CallMethod", [callee, *subgraph.inputs], torch.TupleType(types))
            call.s_("name", "forward")
            if types:
                unpacked = building.add(graph, "prim::TupleUnpack", call.outputs(), *types)
                results.update(zip(subgraph.outputs, unpacked.outputs(), strict=True))
    for old, new in results.items():
        old.replaceAllUsesWith(new)
    for subgraph in reversed(subgraphs):
        for node in reversed(subgraph.nodes):
            node.destroy()
    for node in views:  # An engine may lay out a result otherwise than PyTorch, and `view` would refuse it.
        with graph.insert_point_guard(node):
            node.replaceAllUsesWith(building.add(graph, "aten::reshape", node.inputs(), node.output().type()))
        node.destroy()
    graph.permuteInputs([0, *range(count, count + len(regions)), *range(1, count)])
    torch._C._jit_pass_dce(graph)
    parameters = nodes.forward_schema(program.module).arguments[1:]
    return ScriptShell(building.module_with(_children(program.module, regions), graph, parameters), ops)


def _region_module(program: ScriptProgram, subgraph: ScriptSubgraph) -> ScriptModule:
    graph: Graph = torch._C.Graph()
    values = {
        old: graph.addInput().setType(old.type()) for old in [next(program.graph.inputs()), *subgraph.inputs]
    }
    for node in [*subgraph.recomputed, *subgraph.nodes]:
        clone = graph.insertNode(graph.createClone(node, values.__getitem__))
        values.update(zip(node.outputs(), clone.outputs(), strict=True))
    graph.registerOutput(building.pack(graph, [values[value] for value in subgraph.outputs]))
    return building.module_with({_MODEL: program.module}, graph)


def _unwritten_views(program: ScriptProgram, subgraphs: Sequence[ScriptSubgraph]) -> list[Node]:
    """The shell's calls of `view` that might as well copy."""
    aliases = program.aliases
    written = set().union(*(aliases.sources(value) for _, value in aliases.tensor_writes))
    covered = {node for subgraph in subgraphs for node in nodes.walk(subgraph.nodes)}
    return [
        node
        for node in program.graph.findAllNodes("aten::view")
        if node not in covered
        and node.inputsAt(1).type().kind() == "ListType"
        and written.isdisjoint(aliases.sources(node.output()))
    ]
