"""The cache key of a ScriptModule: everything that decides what it computes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from porosx.calls.structure import flatten, walk
from porosx.capture.torchscript.nodes import Graph, forward_schema

# Code that the inlined graph does not show: Python, an interface, another thread, an object.
_HIDDEN = re.compile(r"\^\w+\(|prim::(PythonOp|CallMethod|CallFunction|fork|awaitable|CreateObject)")
_MANGLED = re.compile(r"___torch_mangle_\d+\.")


def script_cache_key(module: torch.jit.ScriptModule) -> list[Any] | None:
    """Strings and tensors that are equal for equal modules, or None where some of it is out of sight."""
    graph: Graph = module.inlined_graph
    code = _MANGLED.sub("", f"{forward_schema(module)}\n{graph}")
    if _HIDDEN.search(code) or module._c._get_forward_hooks() or module._c._get_forward_pre_hooks():
        return None
    try:
        constants = [node.output().toIValue() for node in graph.findAllNodes("prim::Constant")]
        tensors, structure = flatten([constants, list(_attributes(module, graph))])
    except RuntimeError:  # An enumeration or an object whose class has no source here.
        return None
    if any(part[0] == "opaque" for _, part in walk(structure)):
        return None
    return [code, repr(structure), *tensors]


def _attributes(module: torch.jit.ScriptModule, graph: Graph) -> Iterator[Any]:
    """The value of each attribute that the graph reads."""
    holders = {next(graph.inputs()).unique(): module._c}
    for node in graph.findAllNodes("prim::GetAttr"):
        holder = holders.get(node.input().unique())
        value = object() if holder is None else holder.getattr(node.s("name"))
        if isinstance(value, torch._C.ScriptModule):
            holders[node.output().unique()] = value
        else:
            yield value
