"""The read set of `forward`: the attributes that it may read, and what it may ask about its call."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import fx

from porosx import ir
from porosx.calls.attributes import ANY
from porosx.capture.location import is_users
from porosx.capture.objects import ORIGIN, _is_users, global_names, is_local

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_READS_ANYTHING = frozenset({"vars", "__dict__", "attrgetter", "asdict", "astuple", "eval", "dir"})
_GRADIENT_NAMES = frozenset({"requires_grad", "grad_fn", "is_leaf"})
_IDENTITY_NAMES = frozenset({"id", "is_", "is_not"})
_MODE_QUERIES = frozenset({"is_grad_enabled", "is_inference_mode_enabled", "get_default_dtype"})


class PythonReads(NamedTuple):
    """What the model's own code may ask in ways that no torch function mode sees."""

    identity: bool
    grad_mode: bool
    inference_mode: bool
    requires_grad: bool
    tensor_class: bool
    exact_class: frozenset[CodeType]
    """The code with a test such as `type(x) is torch.Tensor`, which is false of a fake."""
    asking_types: list[dict[str, Any]]
    """The globals of code that may call `type` on a size or a tensor."""
    names: frozenset[str]
    """All that may name an attribute. An installed library's code has too many to list, and adds `ANY`."""


class ReadSet:
    """It errs towards too many: a name counts for every object, wherever code that ran has it."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._affixes: set[str] = set()
        """Parts of names that are computed, as in `getattr(self, f"scale_{i}")`."""
        self._codes: set[CodeType] = set()
        self._asking_types: dict[int, dict[str, Any]] = {}
        self._valued: set[CodeType] = set()
        self._called: set[int] = set()
        """The ids of the built-in functions that ran."""
        self._anything = False
        self._asked: set[str] = set()
        """The functions that the model's own code has called, of those that tell about a call."""
        self.default_dtype: bool | None = None
        """Whether a traced graph depends on it. None if there is no such graph."""
        self.asks_for_absent_names = False

    @staticmethod
    def of_script(module: torch.jit.ScriptModule) -> ReadSet:
        reads, graph = ReadSet(), module._c._get_method("forward").inlined_graph
        reads._names = {node.s("name") for node in graph.findAllNodes("prim::GetAttr")}
        opaque = ("prim::PythonOp", "prim::CallMethod", "prim::fork", "prim::ModuleContainerIndex")
        reads._anything = any(map(graph.findNode, opaque)) or bool(
            module._forward_hooks or module._forward_pre_hooks
        )
        return reads

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str) or self.spells_out(name):
            return True
        affixes = tuple(self._affixes)
        return name.startswith(affixes) or name.endswith(affixes)

    def has_run(self, code: CodeType) -> bool:
        return not self._codes or code in self._codes

    def has_called(self, function: Any) -> bool:
        """Unlike `has_run`, it is false where nothing is known."""
        code = getattr(function, "__code__", None)
        return id(function) in self._called if code is None else code in self._codes

    def has_returned_value(self, function: Any) -> bool:
        """Whether a function that ran has given anything but None or a `bool`."""
        return not hasattr(function, "__code__") or function.__code__ in self._valued

    def assigns(self, name: str) -> bool:
        """Whether code that ran has an assignment to a global or an attribute of this name."""
        return any(
            name in _assigned(code)
            for code in list(self._codes)
            if name in code.co_names and is_users(code.co_filename)
        )

    def note_trace(self, graph: fx.GraphModule) -> None:
        asked = "get_default_dtype" in self._asked
        self.default_dtype = self.default_dtype or asked or any(map(_takes_default_dtype, graph.graph.nodes))

    def has_path(self, path: str) -> bool:
        """Whether the last attribute or variable in a path of `reachable` is read."""
        return all(name in self for name in re.findall(r"[.<]([^\W\d]\w*)", path)[-1:])

    def spells_out(self, name: str) -> bool:
        """As `in`, but for the names that may be computed."""
        return self._anything or not self._names or name in self._names

    def about_call(self) -> PythonReads:
        own = [code for code in self._codes if is_users(code.co_filename)]
        names = self._asked.union(*(code.co_names for code in own))
        local = [code for code in own if _is_users(code.co_filename)]
        asks_type = [code for code in local if "type" in global_names(code) or "__class__" in code.co_names]
        spelt = {name for code in local for name in (*code.co_names, *_strings(code.co_consts))}
        if self._anything or len(local) < len(own):
            spelt |= {name for code in own for name in _strings(code.co_consts) if name.startswith("_")}
        spelt = {name for name in spelt if name.isidentifier() and not name.startswith("__")}
        return PythonReads(
            identity=bool(_IDENTITY_NAMES & names) or any(map(compares_identity, own)),
            grad_mode="is_grad_enabled" in self._asked,
            inference_mode="is_inference_mode_enabled" in self._asked,
            requires_grad=bool(_GRADIENT_NAMES & names),
            tensor_class="Parameter" in names or bool(asks_type),
            exact_class=frozenset(filter(_compares_with_tensor, asks_type)),
            asking_types=list(self._asking_types.values()),
            names=frozenset(spelt | {ANY} if self._anything or len(local) < len(own) else spelt),
        )

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Add what this thread reads meanwhile."""
        if sys.getprofile() is not None:  # A profiler written in C could not be put back.
            self._anything = True
            self._asked |= {"id", "is_grad_enabled", "requires_grad"}
            yield
            return
        sys.setprofile(self._observe)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _observe(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if event == "return" and called is not None and type(called) is not bool:
            self._valued.add(code)
        if event == "c_call":
            self._called.add(id(called))
            if called.__name__ in _MODE_QUERIES and is_users(code.co_filename):
                self._asked.add(called.__name__)
        elif (
            code is torch.Tensor.__hash__.__code__
            and frame.f_back
            and is_users(frame.f_back.f_code.co_filename)
        ):
            self._asked.add("id")
        if event == "call" and code not in self._codes:
            self._codes.add(code)
            if "type" in code.co_names and _may_ask_type(code):
                (space, *_) = frame.f_globals.get(ORIGIN, [frame.f_globals])
                self._asking_types[id(space)] = space
            if not code.co_filename.startswith(_OWN_CODE):
                self._names.update(code.co_names, _strings(code.co_consts))
                self._anything |= _is_users(code.co_filename) and not _READS_ANYTHING.isdisjoint(
                    code.co_names
                )
        elif (called is getattr or called is hasattr) and not code.co_filename.startswith(_OWN_CODE):
            self._observe_lookup(frame)

    def _observe_lookup(self, frame: FrameType) -> None:
        """The name is not to be seen, so take every string that it may have come from."""
        variables, constants = frame.f_locals, frame.f_code.co_consts
        self._names.update(_strings(variables.values()))
        self.asks_for_absent_names |= is_local(frame.f_code.co_filename)
        if isinstance(owner := variables.get("self"), torch.nn.Module):
            self._names.update(_strings(vars(owner).values()))
        if _is_users(frame.f_code.co_filename) or isinstance(owner, torch.nn.Module):
            parts = (one.partition("{")[0].partition("%")[0] for one in _strings(constants))
            self._affixes.update(part for part in parts if part.strip("_") and part.isidentifier())
            named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            self._names.update(_strings(named))


@functools.lru_cache(maxsize=4096)
def compares_identity(code: CodeType) -> bool:
    """Whether it has an `is` on anything but a constant, such as None."""
    before = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IS_OP" and (before != "LOAD_CONST" or instruction.is_jump_target):
            return True
        before = instruction.opname
    return False


@functools.lru_cache(maxsize=4096)
def _assigned(code: CodeType) -> frozenset[str]:
    steps = dis.get_instructions(code)
    return frozenset(one.argval for one in steps if one.opname in ("STORE_GLOBAL", "STORE_ATTR"))


def _may_ask_type(code: CodeType) -> bool:
    if not is_users(code.co_filename) or "type" not in global_names(code):
        return False
    return is_local(code.co_filename) or not {"int", "float", "bool", "Tensor"}.isdisjoint(code.co_names)


def _takes_default_dtype(node: fx.Node) -> bool:
    """Whether an op gives floats without being given any, nor a dtype; or copies a literal, which did."""

    def has_floats(one: fx.Node) -> bool:
        return any(tensor.is_floating_point() or tensor.is_complex() for tensor in ir.tensors(one))

    if not isinstance(node.target, ir.OpOverload) or not has_floats(node):
        return False
    if ir.op_name(node).startswith("aten::lift_fresh"):
        return True
    is_told = any(isinstance(arg, torch.dtype) for arg in (*node.args, *node.kwargs.values()))
    return not is_told and not any(map(has_floats, node.all_input_nodes))


def _compares_with_tensor(code: CodeType) -> bool:
    steps = itertools.pairwise(dis.get_instructions(code))
    return any(a.argval == "Tensor" and b.opname in ("IS_OP", "COMPARE_OP") for a, b in steps)


def _strings(values: Any) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (tuple, list, frozenset):
            yield from (item for item in value if type(item) is str)
