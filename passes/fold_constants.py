"""Compute at compile time what depends on no input: static sizes, and pure ops on constants.

An op whose result is far larger than its arguments, such as a big `expand`, is left to run.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.ir import aliasing
from porosx.passes.editing import (
    CONVOLUTIONS,
    MATRIX_PRODUCTS,
    aten,
    drop_constants,
    names,
    replace,
    static,
    symbols,
)
from porosx.passes.manager import PassContext, plain_arithmetic
from porosx.passes.memory import Memory
from porosx.utils.compat import tree_map_only

MAX_GROWTH = 1 << 22
"""How many more elements than its arguments a folded result may have."""
MAX_BROADCAST = 1 << 16
"""The same for a result that only repeats values, which an engine need not store at all."""

_SHAPE_ONLY = names("""zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty""")
_SECOND_SHAPE_ONLY = names("expand_as view_as reshape_as type_as")
_UNINITIALISED = names("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
_BROADCASTS = _SHAPE_ONLY | _UNINITIALISED | names("expand expand_as broadcast_to zeros ones full")
_PRODUCTS = CONVOLUTIONS | MATRIX_PRODUCTS | names("linear bilinear")


def fold_constants(graph: fx.GraphModule, context: PassContext) -> None:
    _inline_static_numbers(graph)
    memory = Memory(graph)
    values: dict[fx.Node, Any] = {}
    waiting: dict[fx.Node, int] = {}
    folded: list[fx.Node] = []
    for node in graph.graph.nodes:
        if ir.is_constant(node) and memory.is_plain(node):
            values[node] = ir.attribute(node)
        elif _is_foldable(node, values, memory) and (result := _evaluate(node, values)) is not None:
            values[node], waiting[node] = result, len(node.users)
            folded.append(node)
            for used in node.all_input_nodes:
                if used in waiting:
                    waiting[used] -= 1
                    if not waiting[used]:
                        del values[used]
    _copy_outputs(graph, folded)
    for node in reversed(folded):
        if node.users and isinstance(values[node], torch.Tensor):
            with graph.graph.inserting_before(node):
                node.replace_all_uses_with(ir.add_constant(graph, _compact(values.pop(node))))
        if not node.users:
            used = node.all_input_nodes
            graph.graph.erase_node(node)
            drop_constants(graph, used)


def _inline_static_numbers(graph: fx.GraphModule) -> None:
    for node in ir.calls(graph):
        if node.target is aten._assert_scalar.default and node.args[0] is True:
            graph.graph.erase_node(node)
        elif ir.is_scalar(node) and (number := _static_number(node)) is not None:
            replace(node, number)


def _static_number(node: fx.Node) -> Any:
    is_arithmetic = not isinstance(node.target, ir.OpOverload)
    if is_arithmetic and not node.all_input_nodes:
        return node.target(*node.args, **node.kwargs)  # type: ignore[operator]
    is_size = ir.op_name(node) in ("aten::sym_size", "aten::sym_numel") or (
        is_arithmetic and not ir.is_getitem(node)
    )
    return static(node.meta["val"]) if is_size and type(node.meta["val"]) in (int, torch.SymInt) else None


def _is_foldable(node: fx.Node, values: dict[fx.Node, Any], memory: Memory) -> bool:
    if node.op != "call_function":
        return False
    name = ir.op_name(node)
    for index, used in enumerate(node.all_input_nodes):
        shape_only = name in (_SECOND_SHAPE_ONLY if index else _SHAPE_ONLY) and not ir.is_scalar(used)
        if used not in values and not (shape_only and ir.is_static(used.meta["val"])):
            return False
    results = ir.tensors(node)
    if not results or symbols(results) or not memory.is_free(node):
        return False
    given = sum(
        tensor.numel() for used in node.all_input_nodes if used in values for tensor in ir.tensors(used)
    )
    growth = sum(tensor.numel() for tensor in results) - given
    small = growth <= (MAX_BROADCAST if name in _BROADCASTS else MAX_GROWTH)
    return bool(small) and all(tensor.layout == torch.strided for tensor in results)


def _evaluate(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """An op's result, or None if it fails: the error is then the call's to raise."""

    def real(used: fx.Node) -> Any:
        if used in values:
            return values[used]
        fake = used.meta["val"]
        return torch.empty((), dtype=fake.dtype, device=fake.device).expand([*map(int, fake.shape)])

    name, expected = ir.op_name(node), node.meta["val"]
    arguments = fx.node.map_arg((node.args, node.kwargs), real)
    # Float32 products follow global flags such as TF32, which are not ours to change. Float64 ones do not.
    widened = name in _PRODUCTS and expected.dtype == torch.float32
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.double, arguments) if widened else arguments
    try:
        with plain_arithmetic():
            result = node.target(*args, **kwargs)  # type: ignore[operator]
    except (RuntimeError, IndexError, ValueError):
        return None
    if name in _UNINITIALISED:
        result.zero_()  # so that the same model always gives the same engine
    return result.to(expected.dtype) if isinstance(result, torch.Tensor) else result


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in memory of just its size, so that a slice does not keep the whole alive."""
    fits = tensor.untyped_storage().nbytes() == tensor.nbytes and 0 not in tensor.stride()
    return (tensor if fits else tensor.clone()).resolve_conj().resolve_neg()


def _copy_outputs(graph: fx.GraphModule, folded: list[fx.Node]) -> None:
    """Clone each output that is about to become a constant or a view of one: the caller may write to it."""
    constant = set(folded)
    for node in ir.calls(graph) if folded else ():
        if any(used in constant for used in aliasing.aliased(node)):
            constant.add(node)
    output = graph.graph.output_node()
    for node in output.all_input_nodes:
        if node in constant:
            with graph.graph.inserting_before(output):
                output.replace_input_with(node, ir.add_call(graph, aten.clone.default, node, like=node))
