"""The read set of `forward`: the names of the attributes that it may read."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch

from porosx.capture.objects import _is_users

_OWN_CODE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_READS_ANYTHING = frozenset({"vars", "__dict__", "attrgetter", "asdict", "astuple", "eval", "dir"})


class ReadSet:
    """It errs towards too many: a name counts for every object, wherever code that ran has it."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._affixes: set[str] = set()
        """Parts of names that are computed, as in `getattr(self, f"scale_{i}")`."""
        self._codes: set[CodeType] = set()
        self._anything = False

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
        if self._anything or not self._names or name in self._names or not isinstance(name, str):
            return True
        affixes = tuple(self._affixes)
        return name.startswith(affixes) or name.endswith(affixes)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Add what this thread reads meanwhile."""
        if sys.getprofile() is not None:  # A profiler written in C could not be put back.
            self._anything = True
            yield
            return
        sys.setprofile(self._observe)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _observe(self, frame: FrameType, event: str, called: Any) -> None:
        code = frame.f_code
        if event == "call" and code not in self._codes:
            self._codes.add(code)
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
        if isinstance(owner := variables.get("self"), torch.nn.Module):
            self._names.update(_strings(vars(owner).values()))
        if _is_users(frame.f_code.co_filename) or isinstance(owner, torch.nn.Module):
            parts = (one.partition("{")[0].partition("%")[0] for one in _strings(constants))
            self._affixes.update(part for part in parts if part.strip("_") and part.isidentifier())
            named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
            self._names.update(_strings(named))


def _strings(values: Any) -> Iterator[str]:
    for value in values:
        if type(value) is str:
            yield value
        elif type(value) in (tuple, list, frozenset):
            yield from (item for item in value if type(item) is str)
