"""Operator fusion: replace a graph's ops by fused ops. An op with no kernel here runs in PyTorch."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines.triton import indexing
from porosx.engines.triton.decoding import decodes, fuse_decoding
from porosx.engines.triton.expressions import expression_of
from porosx.engines.triton.kernels.common import FusedOp
from porosx.engines.triton.kernels.concat import Concat
from porosx.engines.triton.kernels.epilogue import Epilogue
from porosx.engines.triton.kernels.index_map import IndexMap
from porosx.engines.triton.kernels.layout import LayoutTransform
from porosx.engines.triton.kernels.pointwise import Pointwise
from porosx.engines.triton.kernels.reductions import GlobalAvgPool, GroupStatistics
from porosx.engines.triton.kernels.resize import Resize
from porosx.engines.triton.layer_fusion import Fuser, LayerFuser
from porosx.engines.triton.padding import skip_padding
from porosx.engines.triton.patterns import (
    LINEARS,
    RESIZES,
    erase_unused,
    fake,
    is_cast,
    is_dynamic,
    is_float,
    is_layout_op,
    only_user,
    repeats_elements,
    updates,
    without_casts,
)
from porosx.engines.triton.pointwise_fusion import (
    PointwiseGroup,
    epilogue_of,
    group_ending_at,
    norm_before,
    program_of,
    prologue_root,
)
from porosx.engines.triton.quantized import lower_quantized
from porosx.engines.triton.rewrites import merge_parallel_linears, rewrite
from porosx.engines.triton.symbolic import VariesError, over_range, varies
from porosx.ir import aliasing, serialization
from porosx.passes.editing import aten, replace, source
from porosx.process import quiet

_PROMPT_ROWS = (64, 1024)


@quiet()  # FX warns of symbolic sizes among a node's arguments.
def fuse(segment: fx.GraphModule) -> fx.GraphModule:
    """A fused copy of a segment. Through its JSON form, every static size in it is a plain number."""
    if (graph := over_range(segment)) is None:
        table = serialization.TensorTable()
        graph = serialization.decode(
            serialization.encode(segment, table), table.tensors, torch.device, lazy=True
        )
        serialization.infer_values(graph)
    for node in ir.calls(graph):
        if ir.is_scalar(node):
            replace(node, fake(node))
    graph.graph.eliminate_dead_code()
    rewrite(graph)
    if decodes(graph):
        fuse_decoding(graph)
    elif updates(graph):  # Prefill and decode share their weights, which merging would copy.
        _mark_prefill(graph)
    else:
        merge_parallel_linears(graph)
    layers, fuser = LayerFuser(graph), _Fuser(graph)
    stages = [
        (layers.layer, 1),
        (fuser.indexing, -1),
        (fuser.pointwise, -1),
        (fuser.layout_ops, 1),
        (fuser.concats, -1),
    ]
    if "sizes" in graph.meta and not updates(graph):  # A cache takes the padding too.
        skip_padding(graph, graph.meta["sizes"])
    lower_quantized(graph)
    for node in updates(graph):
        layers.update(node)
    for rules, direction in stages:
        for node in list(ir.calls(graph))[::direction]:
            if node.users and (is_float(node) or rules == fuser.indexing) and not node._erased:
                with contextlib.suppress(VariesError):
                    rules(node)
    return graph


def _mark_prefill(graph: fx.GraphModule) -> None:
    """A prompt runs once for many tokens, so timing its tiles would cost far more than it could save."""
    graph.meta["untimed"] = True
    first = next((node for node in ir.calls(graph) if node.target in LINEARS), None)
    rows: Any = first and math.prod(fake(first).shape[:-1])
    if varies(rows):
        graph.meta["sizes"].rows, graph.meta["sizes"].usual_rows = rows.node.expr, _PROMPT_ROWS


class _Fuser(Fuser):
    """The rules for what lies between layers."""

    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__(graph)
        self._left_to_layout: set[fx.Node] = set()

    def indexing(self, node: fx.Node) -> None:
        """What the pointwise and layout kernels leave, where it could not be folded as a constant."""
        if not (is_layout_op(node) or expression_of(node)) and (nodes := indexing.group_ending_at(node)):
            fixed = (
                "sizes" not in self._module.meta
            )  # Then ATen's kernel costs little, and checks the indices.
            if fixed and (indexing.may_be_out_of_range(nodes) or ir.op_name(node) in RESIZES):
                return
            element, sources = indexing.element_of(nodes)
            settings = (tuple(fake(node).shape), element, ir.op_name(node) in RESIZES)
            if is_float(node):
                self._fuse(node, IndexMap, sources, *settings)
            else:
                self._replace(node, IndexMap(Epilogue(fake(node).dtype), *settings), sources)

    def pointwise(self, node: fx.Node) -> None:
        nodes, axis = group_ending_at(node)
        if not nodes or node in self._left_to_layout:
            return
        if _fits_layout_kernel(nodes):
            self._left_to_layout.update(nodes)
        elif axis is None and (norm := norm_before(nodes)):
            self._in_two_types(norm, nodes)
        elif axis is None and "sizes" not in self._module.meta and (root := prologue_root(nodes)):
            layer: Any = only_user(node)
            layer.target.prologue, before = program_of(nodes, root)
            layer.args, layer.kwargs = (without_casts(root, exact=True),), {**layer.kwargs, "before": before}
            erase_unused(node)
        else:
            program, operands = program_of(nodes)
            self._replace(node, Pointwise(program, tuple(fake(node).shape), axis), operands)

    def _in_two_types(self, norm: PointwiseGroup, rounding: list[fx.Node]) -> None:
        wide, narrow = norm.nodes[-1], rounding[-1]
        program, operands = program_of([*norm.nodes, *rounding], also=wide)
        op = Pointwise(program, tuple(fake(wide).shape), norm.axis)
        for constant in filter(lambda one: one > wide, operands):
            wide.prepend(constant)
        both = self._add(wide, op, operands, (fake(narrow), fake(wide)))
        for index, node in enumerate((narrow, wide)):
            node.replace_all_uses_with(self._add(wide, operator.getitem, [both, index], fake(node)))
        erase_unused(narrow)
        erase_unused(wide)

    def layout_ops(self, node: fx.Node) -> None:
        if not is_layout_op(node):
            return
        chain = [node]
        while (user := only_user(chain[-1])) and is_layout_op(user):
            chain.append(user)
        ops = [
            (one.target, one.args[1:], one.kwargs, repeats_elements(one)) for one in chain if not is_cast(one)
        ]

        def transform(tensor: torch.Tensor) -> torch.Tensor:
            for op, args, kwargs, wants_floats in ops:
                given = tensor.double() if wants_floats and not tensor.is_floating_point() else tensor
                tensor = op(given, *args, **kwargs).to(tensor.dtype)  # type: ignore[operator]
            return tensor

        last = (epilogue_of(chain[-1]) or chain)[-1]
        for_images = any(_works_on_images(user) and user.args[0] is last for user in last.users)
        if "sizes" in self._module.meta and all(map(indexing.has_rule, chain)):
            by_index = (tuple(fake(chain[-1]).shape), indexing.element_of(chain)[0], for_images)

            def either(epilogue: Epilogue) -> FusedOp:
                return LayoutTransform(epilogue, transform, for_images, IndexMap(epilogue, *by_index))

            self._fuse(chain[-1], either, [source(node)])
        elif not any(map(is_dynamic, chain)):
            self._fuse(chain[-1], LayoutTransform, [source(node)], transform, for_images)

    def concats(self, node: fx.Node) -> None:
        if node.target is not aten.cat.default:
            return
        parts, axis = ir.arguments(node).values()
        roots, chains = zip(*map(_as_chain, parts), strict=True)
        of_one = len(parts) > 1 and len(set(roots)) == 1 and fake(roots[0]).dtype == fake(node).dtype
        if of_one and is_float(roots[0]) and not (is_dynamic(node) or is_dynamic(roots[0])):

            def join(tensor: torch.Tensor) -> torch.Tensor:
                return torch.cat([chain(tensor) for chain in chains], axis)

            for_images = any(map(_works_on_images, node.users))
            self._replace(node, LayoutTransform(Epilogue(fake(node).dtype), join, for_images), roots[:1])
        elif all(map(is_float, parts)):
            shape = tuple(fake(node).shape)
            # Where only its readers are known to want images, each part is transposed as it is written.
            for_images = len(shape) > 2 and any(map(_works_on_images, [*parts, *node.users]))
            self._replace(
                node, Concat(Epilogue(fake(node).dtype), axis % len(shape), shape, for_images), parts
            )


def _as_chain(node: fx.Node) -> tuple[fx.Node, Callable[[torch.Tensor], torch.Tensor]]:
    """The tensor that a value only rearranges, and how."""
    op = node.target
    if not isinstance(op, LayoutTransform) or op.epilogue != Epilogue(fake(source(node)).dtype):
        return node, lambda x: x
    root, before = _as_chain(source(node))
    return root, lambda x: op.chain(before(x))


def _works_on_images(node: fx.Node) -> bool:
    """Whether it is a fused op that reads or writes channels last."""
    op = node.target
    return isinstance(op, GlobalAvgPool | GroupStatistics | Resize) or bool(
        getattr(op, "window", None) or getattr(op, "for_images", False)
    )


def _fits_layout_kernel(group: Sequence[fx.Node]) -> bool:
    """Whether these ops are casts, or the epilogue of layout ops that have to copy anyway."""

    def copies(node: fx.Node) -> bool:
        if not is_layout_op(node) or len(node.users) > 1:
            return False
        moved = not is_cast(node) and aliasing.storage(fake(node)) != aliasing.storage(fake(source(node)))
        return moved or copies(source(node))

    operands = {used for node in group for used in node.all_input_nodes if used not in group}
    return all(map(is_cast, group)) or any(copies(one) and epilogue_of(one) == group for one in operands)
