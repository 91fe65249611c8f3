"""Pad the channels between two layers with zeros to a multiple of 8, which tensor cores need.

Valid where only activations lie between the two, and nothing else reads those channels.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import fx

from porosx import ir
from porosx.passes.editing import ACTIVATIONS, is_lowered_in_fp16, repeat_on, replace
from porosx.passes.layers import Layer
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

MULTIPLE = 8


def pad_channels(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        last = Layer.of(node, memory)
        if last is None or not _is_dense(last) or not (spare := -last.weight.shape[1] % MULTIPLE):
            continue
        if not is_lowered_in_fp16(node, context):
            continue
        between, start = [], last.input
        while ir.op_name(start) in ACTIVATIONS and len(start.users) == 1 and memory.is_free(start):
            between.append(start)
            start = start.all_input_nodes[0]
        first = Layer.of(start, memory)
        if first is None or not _is_dense(first) or first.axis != last.axis or len(start.users) != 1:
            continue
        with graph.graph.inserting_before(start):
            bias = None if first.bias is None else _padded(first.bias, 0, spare)
            result = first.add_copy(_padded(first.weight, 0, spare), bias)
        with graph.graph.inserting_before(node):
            for step in reversed(between):
                result = repeat_on(graph, step, result)
            replace(node, last.add_copy(_padded(last.weight, 1, spare), last.bias, input=result))


def _is_dense(layer: Layer) -> bool:
    return layer.groups == 1 and not layer.is_transposed


def _padded(tensor: torch.Tensor, axis: int, amount: int) -> torch.Tensor:
    return F.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [0, amount])
