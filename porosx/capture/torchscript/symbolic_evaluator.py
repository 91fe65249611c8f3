"""The symbolic evaluator: runs a node without blocks on fake tensors and symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import torch

from porosx import ir
from porosx.capture import prequantized
from porosx.capture.torchscript import canonical_ops, nodes, primitives
from porosx.capture.torchscript.attention import NestedTensorRewriter
from porosx.capture.torchscript.concrete_evaluator import ConcreteEvaluator
from porosx.capture.torchscript.nodes import GraphBreak, Node
from porosx.capture.torchscript.objects import ObjectRef
from porosx.capture.torchscript.op_builder import OpBuilder
from porosx.capture.torchscript.program import ScriptProgram
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.ir.fake_tensors import undispatched
from porosx.utils.compat import tree_leaves, tree_map_only

aten = torch.ops.aten
_CPU = torch.device("cpu")
_AS_NUMBER: primitives.Table = {
    "aten::Int": torch.sym_int,
    "aten::IntImplicit": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::FloatImplicit": torch.sym_float,
    "aten::ScalarImplicit": lambda number: number,
    "aten::item": lambda number: number,
}
_TAKES_NUMBER = ("aten::add", "aten::sub", "aten::mul", "aten::div", "aten::floor_divide")
_REASONS = {
    "prim::PythonOp": "it calls Python",
    "prim::CallMethod": "it calls a method of an object",
    "prim::Print": "it prints",
    "aten::manual_seed": "it seeds the random generator",
    "aten::stride": "it reads strides, which may differ from call to call",
    "aten::is_contiguous": "it reads strides, which may differ from call to call",
    "aten::storage_offset": "it reads strides, which may differ from call to call",
}


class SymbolicString(str):
    """Text with sizes or tensors in it. It is good only for an error that is never raised."""


class SymbolicEvaluator(ConcreteEvaluator):
    """Runs nodes on fake tensors, and raises `GraphBreak` at any that a graph cannot hold."""

    def __init__(self, program: ScriptProgram, fakes: FakeEvaluator, exact_values: bool = False) -> None:
        """`exact_values` asks that every intermediate value be the model's own, not only the results."""
        super().__init__(program)
        self.builder = OpBuilder(fakes, self._state)
        self.fakes, self.constants = fakes, self.builder.constants
        self.padding = None if exact_values else NestedTensorRewriter(self.builder)

    def decide(self, condition: Any) -> bool:
        decided = self.fakes.sizes.decide(condition)
        if decided is None:
            raise GraphBreak("it branches on a size, and the range of shapes takes both branches")
        return decided

    def _result(self, node: Node, kind: str, args: list[Any]) -> Any:
        compares = kind in ("aten::__is__", "aten::__isnot__")
        if compares and all(isinstance(arg, torch.Tensor) for arg in args) and nodes.is_users(node):
            raise GraphBreak("it asks whether two tensors are one, which may differ from call to call")
        return super()._result(node, kind, args)

    def _constant(self, node: Node) -> Any:
        return self._lift_all(super()._constant(node))

    def _lift_all(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.builder.lift(value)
        is_nested = isinstance(value, list | tuple | dict)
        return tree_map_only(torch.Tensor, self.builder.lift, value) if is_nested else value

    def _get(self, node: Node, owner: Any) -> Any:
        if self.program.changes(node) or not isinstance(owner, ObjectRef):
            raise GraphBreak("it reads an attribute that the model assigns")
        name, of = node.s("name"), node.output().type()
        with contextlib.nullcontext() if owner.is_loaded(name, of) else self.fakes.suspended():
            found = owner.get(name, of)
        return self._lift_all(found)

    def _set(self, node: Node, owner: Any, value: Any) -> None:
        raise GraphBreak("it assigns an attribute")

    def _operate(self, node: Node, args: list[Any]) -> Any:
        kind = node.kind()
        leaves = tree_leaves(args)
        if self.padding and (result := self.padding.intercept(kind, args)) is not NotImplemented:
            return self._marked(node, result)
        if kind in _REASONS:
            raise GraphBreak(_REASONS[kind])
        if kind in ("prim::Enter", "prim::Exit"):
            raise GraphBreak("it is part of a `with` block")
        if kind in ("aten::format", "aten::str") or any(isinstance(leaf, SymbolicString) for leaf in leaves):
            return self._text(node, args)
        if kind in _AS_NUMBER and isinstance(args[0], torch.Tensor):
            number = self.constants.number(args[0])
            if number is not None:
                return _AS_NUMBER[kind](number)
        if any(map(nodes.holds_tensor, nodes.outputs(node))):
            return self._marked(node, self._tensor_op(node, args))
        if any(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return self._read_tensors(node, args)
        if not any(isinstance(leaf, ir.SYMBOLIC) for leaf in leaves):
            return self._plain(node, args)
        if kind not in primitives.ON_SYMBOLS:
            raise GraphBreak("it needs a fixed number, and gets a size that varies")
        result = primitives.ON_SYMBOLS[kind](*args)
        is_float = node.output().type().kind() == "FloatType"
        return primitives.plain(torch.sym_float(result) if is_float else result)

    def _marked(self, node: Node, result: Any) -> Any:
        self.fakes.mark(nodes.origin(node))
        return result

    def _text(self, node: Node, args: list[Any]) -> Any:
        if node.outputsSize() != 1 or node.output().type().kind() != "StringType":
            raise GraphBreak("it works on text that varies")
        if all(type(arg) in (str, int) for arg in args):
            return self._plain(node, args)
        return SymbolicString(args[0] if isinstance(args[0], str) else "")

    def _plain(self, node: Node, args: list[Any]) -> Any:
        if not node.kind().startswith(("aten::", "prim::")) or node.isNondeterministic():
            raise GraphBreak("its result may differ from call to call")
        if (schema := nodes.schema(node)) and schema.is_mutable and node.kind() != "aten::sort":
            raise GraphBreak("it edits a list or dict in a way that porosx does not know")
        only_numbers = all(type(arg) in (bool, int, float) for arg in args)
        with undispatched() if only_numbers else self.fakes.suspended():
            return super()._operate(node, args)

    def _read_tensors(self, node: Node, args: list[Any]) -> Any:
        """An op that takes tensors and gives none: it reads their values, or is there for its effect."""
        op = nodes.operator(node)
        if op is not None and not node.outputsSize() and (op.namespace != "aten" or op._schema.is_mutable):
            return self._marked(node, self._tensor_op(node, args))
        thunk = self.constants.thunk(args)
        if thunk is None:
            raise GraphBreak("it reads the value of a tensor")
        with self.fakes.suspended():
            return self._plain(node, thunk())

    def _tensor_op(self, node: Node, args: list[Any]) -> Any:
        if node.kind() == "prim::NumToTensor":
            return self._number_tensor(args[0])
        if (name := node.kind().partition("::")[2]) in prequantized.NAMES:
            with self.fakes.suspended():
                given = [one.unwrapped() if isinstance(one, ObjectRef) else one for one in args]
            if (
                result := prequantized.rewrite(name, given, {}, self.fakes, self._state)
            ) is not NotImplemented:
                return result
        op = nodes.operator(node)
        if op is None or any(isinstance(leaf, ObjectRef) for leaf in tree_leaves(args)):
            raise GraphBreak("it works on an object" if op else "porosx does not know this TorchScript op")
        positional, keywords = nodes.split_arguments(op, args)
        if (number := self.constants.arithmetic(op, positional, keywords)) is not None:
            if not op._schema.is_mutable:
                return self._number_tensor(primitives.plain(number))
            result = self.builder.op(op, *positional, **keywords)
            self.constants.add_number(result, primitives.plain(number))
            return result
        if (result := canonical_ops.canonicalize(self.builder, op, args)) is not NotImplemented:
            return result
        for name, arg in zip((p.name for p in op._schema.arguments), args, strict=True):
            if name in _fixed_parameters(op) and any(isinstance(x, ir.SYMBOLIC) for x in tree_leaves(arg)):
                raise GraphBreak(f"its argument {name} must be fixed, and is a size that varies")
        if ir.out_of_place(op._schema.name) in _TAKES_NUMBER:
            positional[1] = self._as_number(*positional[:2])
        return self.builder.op(op, *positional, **keywords)

    def _number_tensor(self, number: Any) -> torch.Tensor:
        is_bool, is_int = isinstance(number, bool | torch.SymBool), isinstance(number, int | torch.SymInt)
        dtype = torch.bool if is_bool else torch.int64 if is_int else torch.float64
        tensor = self.builder.op(aten.scalar_tensor.default, number, dtype=dtype, device=_CPU)
        self.constants.add_number(tensor, number)
        return tensor

    def _as_number(self, x: Any, other: Any) -> Any:
        """A trace holds numbers as tensors on the CPU, which would keep the op out of a GPU engine."""
        if not isinstance(x, torch.Tensor) or not isinstance(other, torch.Tensor) or not x.ndim:
            return other
        keeps_type = x.dtype.is_floating_point or (other.dtype == torch.int64 and x.dtype != torch.bool)
        number = self.constants.number(other) if keeps_type and not other.dtype.is_complex else None
        return other if number is None else number


@functools.cache
def _fixed_parameters(op: ir.OpOverload) -> set[str]:
    """The parameters that PyTorch turns into plain numbers, which would fix a symbol for the whole graph."""
    parameters = str(op._schema).rpartition(") ->")[0]
    return set(re.findall(r"\b(?:int|float|bool)(?:\[\d*\])?\?? (\w+)", parameters))
