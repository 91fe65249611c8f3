"""What the runtime must know about a graph before it can guard and replay it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from porosx import ir
from porosx.ir import aliasing, engine_call
from porosx.ir.aliasing import PinnedMemory

# Ops outside ATen that only launch kernels, on the current stream. `deform_conv2d` takes the default one.
_KERNELS_ONLY = {"torchvision::roi_align", "torchvision::roi_pool"}
# Whether these return a view or a copy depends on their input's strides.
_VIEW_OR_COPY = {"aten::contiguous", "aten::reshape", "aten::reshape_as", "aten::flatten", "aten::ravel"}
_READS_BACK = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class GraphProperties(NamedTuple):
    """What only a graph's fake values tell, and a saved file therefore records."""

    written: tuple[int, ...]
    capture_blocker: str | None


def written_inputs(graph: fx.GraphModule) -> tuple[int, ...]:
    memory = PinnedMemory(graph)
    return tuple(
        i for i, node in enumerate(ir.placeholders(graph)) if memory.groups.get(node) in memory.written
    )


def stride_dependent_inputs(captured: fx.GraphModule) -> tuple[int, ...]:
    """The inputs whose strides could change what a graph computes or writes. Ask before the passes."""
    memory = PinnedMemory(captured)
    groups: set[int | None] = set(memory.raw)
    uncertain: set[int | None] = set()
    for node in ir.calls(captured):  # Only a later write tells a view from a copy.
        groups |= uncertain & {memory.groups.get(target) for target in aliasing.written(node)}
        if ir.op_name(node) in _VIEW_OR_COPY:
            uncertain.add(memory.groups.get(node))
    behind: set[fx.Node] = set()
    for node in reversed(captured.graph.nodes):  # A new tensor takes its layout from the op's arguments.
        if not ir.is_scalar(node) and (node in behind or ir.op_name(node).startswith("aten::as_strided")):
            behind.update(node.all_input_nodes)
    inputs = enumerate(ir.placeholders(captured))
    return tuple(i for i, node in inputs if memory.groups.get(node) in groups or node in behind)


def why_not_capturable(graph: fx.GraphModule, device: torch.device) -> str | None:
    """Why replaying the graph's kernels would not be the same as running it, if it would not."""
    for node in graph.graph.nodes:
        name = ir.op_name(node)
        if not ir.is_constant(node) and any(tensor.device != device for tensor in ir.tensors(node)):
            return f"{'an input' if node.op == 'placeholder' else name} is not on {device}"
        if (
            node.op != "call_function"
            or node.target is engine_call
            or not isinstance(node.target, ir.OpOverload)
        ):
            continue
        if aliasing.is_random(node):
            return f"{name} draws random numbers"
        if node.target.namespace != "aten" and name not in _KERNELS_ONLY:
            return f"{name} may do work on the host"
        if _reads_data_on_host(node):
            return f"{name} reads a tensor's data on the host"
        if any(t.device != device and t.ndim for used in node.all_input_nodes for t in ir.tensors(used)):
            return f"{name} copies from the host"
    return None


def _reads_data_on_host(node: fx.Node) -> bool:
    assert isinstance(node.target, ir.OpOverload)
    if ir.op_name(node) in ("aten::index", "aten::index_put"):  # Only a mask's true places are counted there.
        indices = ir.value(node.args[1])
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)
    if any(tag in node.target.tags for tag in _READS_BACK) or ir.op_name(node).startswith("aten::linalg_"):
        return ir.op_name(node) not in (
            "aten::linalg_vector_norm",
            "aten::linalg_cross",
            "aten::linalg_matmul",
        )
    produced = [*ir.tensors(node), *([node.meta["val"]] if ir.is_scalar(node) else [])]
    return any(has_free_unbacked_symbols(value) for value in produced)
