"""Buffer donation: where an engine may write a result over the input that it replaces.

`remove_mutation` leaves an append to a cache as `new = index_copy(x, ...)` and, last of all, `x.copy_(new)`.
An engine that is given `x` as the memory of `new` writes only the rows, and the `copy_` then does nothing.
Only the graphs' structure is read, so this holds for a loaded program too.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir.aliasing import storage

aten = torch.ops.aten


def write_backs(graph: fx.GraphModule) -> list[tuple[fx.Node, fx.Node]]:
    """Each `copy_` into an input or state that one other op reads, with the value that it writes."""
    copies: list[Any] = graph.graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not copies:
        return []
    held = Counter(map(storage, ir.state(graph)))

    def is_alone(x: fx.Node) -> bool:
        return x.op == "placeholder" or (x.op == "get_attr" and held[storage(ir.attribute(x))] == 1)

    return [
        (copy, copy.args[1])
        for copy in copies
        if is_alone(copy.args[0]) and len(_readers(copy.args[0])) == 2 and isinstance(copy.args[1], fx.Node)
    ]


def is_update_of(node: fx.Node, x: Any) -> bool:
    """Whether `node` only overwrites a part of `x`. To do that twice, as after a failure, does no harm."""
    return node.target is aten.index_copy.default and node.args[0] is x and x not in node.args[1:]


def donations(program: fx.GraphModule, segments: list[fx.GraphModule | None]) -> dict[int, dict[int, int]]:
    """For each engine of an assembled graph, the outputs that may take the memory of one of its inputs."""
    found: dict[int, dict[int, int]] = {}
    for write, result in write_backs(program):
        x, (call, output) = write.args[0], result.args if ir.is_getitem(result) else (None, None)
        if not isinstance(call, fx.Node) or call.target is not ir.engine_call:
            continue
        number, inputs = call.args
        assert isinstance(number, int) and isinstance(output, int) and isinstance(inputs, list)
        segment = segments[number]
        # PyTorch might return the result, or a view of it, which must not be `x`.
        is_private = all(user is write or user.target is ir.engine_call for user in _readers(result))
        if segment is not None and is_private and inputs.count(x) == 1:
            given = ir.placeholders(segment)[inputs.index(x)]
            if is_update_of(ir.outputs(segment)[output], given) and len(_readers(given)) == 1:
                found.setdefault(number, {})[output] = inputs.index(x)
    return found


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if user.target is not aten.sym_size.int]
