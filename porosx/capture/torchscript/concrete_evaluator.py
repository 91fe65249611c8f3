"""The concrete evaluator: runs a node without blocks on real values."""

from __future__ import annotations

import functools
from typing import Any

import torch

from porosx import ir
from porosx.calls.inputs.domain_check import DomainCheck, Trust
from porosx.capture.torchscript import building, nodes, primitives
from porosx.capture.torchscript.alias_analysis import is_generic
from porosx.capture.torchscript.nodes import GraphBreak, Node, Type
from porosx.capture.torchscript.objects import EnumMember, LocalObject, ObjectRef, member_of
from porosx.capture.torchscript.program import ScriptProgram
from porosx.ir.aliasing import storage
from porosx.utils.compat import tree_leaves, tree_map_only

_CLASSES: dict[str, Any] = {
    "TensorType": torch.Tensor,
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "StringType": str,
    "NoneType": type(None),
    "ListType": list,
    "TupleType": tuple,
    "DictType": dict,
    "AnyListType": list,
    "AnyTupleType": tuple,
    "DeviceObjType": torch.device,
}


class ModelRaised(Exception):
    """The model reached a `raise` or a failed `assert`."""


class ConcreteEvaluator:
    """Runs nodes on real tensors. It keeps its own copy of whatever state they change."""

    def __init__(self, program: ScriptProgram) -> None:
        self.program = program
        self.attributes: dict[tuple[ObjectRef, str], Any] = {}
        self.speculative = False
        """Whether it runs code that the model was never meant to reach with these values."""
        self._state = {storage(tensor) for tensor in program.state}

    def decide(self, condition: Any) -> bool:
        return bool(condition)

    def apply(self, node: Node, args: list[Any]) -> list[Any]:
        """The outputs of a node."""
        count = node.outputsSize()
        if node.kind() in ("prim::ListUnpack", "prim::TupleUnpack"):
            if len(args[0]) != count:
                raise ModelRaised(f"expected {count} values to unpack, but found {len(args[0])}")
            return list(args[0])
        result = self._result(node, node.kind(), args)
        return [result] if count == 1 else list(result) if count else []

    def _result(self, node: Node, kind: str, args: list[Any]) -> Any:
        match kind:
            case "prim::Constant":
                return None if node.output().type().kind() == "FunctionType" else self._constant(node)
            case "prim::GetAttr":
                return (
                    args[0].fields[node.s("name")]
                    if isinstance(args[0], LocalObject)
                    else self._get(node, *args)
                )
            case "prim::SetAttr" if isinstance(args[0], LocalObject):
                args[0].fields[node.s("name")] = args[1]
                return None
            case "prim::SetAttr":
                return self._set(node, *args)
            case "prim::CreateObject":
                return LocalObject()
            case "prim::TupleConstruct":
                return nodes.make_tuple(node.output().type(), args)
            case "prim::isinstance":
                return any(_is_instance(args[0], node.input().type(), of) for of in node.tys("types"))
            case "prim::RaiseException":
                raise ModelRaised(args[0])
        if kind in primitives.ALWAYS:
            return primitives.ALWAYS[kind](*args)
        if args and isinstance(args[0], list | dict | EnumMember) and kind in primitives.ON_CONTAINERS:
            return primitives.ON_CONTAINERS[kind](*args)
        if args and isinstance(args[0], torch.Tensor) and kind in primitives.ON_TENSORS:
            return primitives.ON_TENSORS[kind](*args)
        return self._operate(node, args)

    def _constant(self, node: Node) -> Any:
        return member_of(node) if node.output().type().kind() == "EnumType" else node.output().toIValue()

    def _get(self, node: Node, owner: Any) -> Any:
        name = node.s("name")
        if not isinstance(owner, ObjectRef):
            return getattr(owner, name)
        if (owner, name) in self.attributes:
            return self.attributes[owner, name]
        found = owner.get(name, node.output().type())
        tensors = [leaf for leaf in tree_leaves(found) if isinstance(leaf, torch.Tensor)]
        if self.program.changes(node) or not self._state.isdisjoint(map(storage, tensors)):
            found = self.attributes[owner, name] = tree_map_only(torch.Tensor, torch.clone, found)
        return found

    def _set(self, node: Node, owner: Any, value: Any) -> None:
        self.attributes[owner, node.s("name")] = value

    def _operate(self, node: Node, args: list[Any]) -> Any:
        kind = node.kind()
        if kind in ("prim::Print", "prim::Enter", "prim::Exit", "aten::set_grad_enabled"):
            return None
        if kind == "aten::sort" and isinstance(args[0], list):
            return args[0].sort(reverse=args[1])
        if self.speculative and kind in ("prim::PythonOp", "prim::CallMethod"):
            raise GraphBreak("it may have effects that cannot be undone")
        args = tree_map_only(ObjectRef, ObjectRef.unwrapped, args)
        op = nodes.operator(node)
        if op is None or is_generic(node):
            run = functools.partial(_interpret, node)
        elif self.speculative:
            with DomainCheck().checking():
                return _call(op, args)
        else:
            run = functools.partial(_call, op)
        if not self.attributes or not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args)):
            return run(args)
        # The state moves on from call to call, and may have no room for this one, as a full cache has not.
        check = DomainCheck()
        try:
            with check.checking(Trust.ALL):
                return run(args)
        finally:
            if check.refused:
                self.attributes = {}  # The next call starts afresh.


def _interpret(node: Node, args: list[Any]) -> Any:
    results = building.function_of(node)(*dict(zip(node.inputs(), args, strict=True)).values())
    return results[0] if len(results) == 1 else results


def _call(op: ir.OpOverload, args: list[Any]) -> Any:
    positional, keywords = nodes.split_arguments(op, args)
    return op(*positional, **keywords)


def _is_instance(value: Any, declared: Type, of: Type) -> bool:
    if declared.isSubtypeOf(of):
        return True
    kind = of.kind()
    if kind in ("OptionalType", "UnionType"):
        options = of.containedTypes()
        return (value is None and kind == "OptionalType") or any(
            _is_instance(value, declared, o) for o in options
        )
    if kind not in _CLASSES:
        raise GraphBreak("it tests the class of an object")
    if not isinstance(value, _CLASSES[kind]) or (kind == "IntType" and isinstance(value, bool)):
        return False
    if kind not in ("ListType", "DictType", "TupleType"):
        return True
    # An empty container does not show its type, so the declaration has to leave only one.
    candidates = [option for option in declared.containedTypes() if option.kind() == kind]
    if declared.kind() not in ("OptionalType", "UnionType") or len(candidates) != 1:
        raise GraphBreak("it tests the type of a container")
    return candidates[0].isSubtypeOf(of)
