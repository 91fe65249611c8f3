"""`copy.deepcopy` of a compiled model: the same engines, with state of its own."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, cast

import torch
from torch import fx

from porosx import ir
from porosx.capture import Source
from porosx.capture.copying import Move, private_copy
from porosx.capture.python_shell import PythonShell
from porosx.runtime.compiled import Compiled, CompiledRegion
from porosx.runtime.program import Program, with_constants_on
from porosx.storage.bundle import Bundle


def duplicate(bundle: Bundle) -> Bundle:
    compiled = bundle.compiled
    with torch.inference_mode(False), torch.no_grad():
        return Bundle(_copy(compiled), copy.deepcopy(bundle.report), bundle.options.replace())


def _copy(compiled: Compiled) -> Compiled:
    move = Move(None, None)
    copies: dict[int, Any] = {}
    source, original, shell = compiled.source, compiled.original, compiled.shell
    if source is not None:
        compiled.reload()
        original = private_copy(source.module, move, copies)
        reads, source = cast(Source, source).reads, Source(original, source.name)
        source.reads = reads
    originals: list[Any] = [None] * len(compiled.regions)
    if isinstance(shell, PythonShell):
        shell = shell.copy(copies)
        originals = shell.originals

    def with_own_state(shared: fx.GraphModule) -> fx.GraphModule:
        graph = with_constants_on(shared, lambda node: ir.attribute(node).device)
        for node in graph.graph.find_nodes(op="get_attr"):
            if node.meta.get("state"):
                tensor = ir.attribute(node)
                setattr(graph, node.target, copies.setdefault(id(tensor), move.tensor(tensor)))
        return graph

    def program(one: Program) -> Program:
        if not one.state:
            return one
        return one.with_graphs(with_own_state(one.graph), one.parts, one.views and with_own_state(one.views))

    regions = [
        CompiledRegion(region.name, list(map(program, region.programs)), fallback)
        for region, fallback in zip(compiled.regions, originals, strict=True)
    ]
    result = dataclasses.replace(compiled, regions=regions, original=original, shell=shell, source=source)
    result.weights = {
        key: weight._replace(tensor=copies.get(id(weight.tensor), weight.tensor))
        for key, weight in compiled.weights.items()
    }
    result.info = copy.deepcopy(compiled.info)
    result.offload()
    return result
