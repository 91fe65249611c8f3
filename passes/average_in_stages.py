"""The mean over a large image → the mean over the averages of its blocks.

TensorRT's one reduction keeps few of the GPU's processors busy. Valid where equal blocks tile the image.
"""

from __future__ import annotations

import math

import torch
from torch import fx

from porosx import ir
from porosx.passes.editing import aten, compute_dtype, source, static
from porosx.passes.manager import PassContext
from porosx.passes.memory import Memory

MIN_SIDE = 28
BLOCKS = (7, 8, 6, 9, 5, 10, 4)
"""Along each side, the first that divides it."""
MAX_BLOCK_SIDE = 32
MIN_ELEMENTS = 2**21
"""In the whole batch. With fewer, the second kernel costs more than it saves."""


def average_in_stages(graph: fx.GraphModule, context: PassContext) -> None:
    memory = Memory(graph)
    for node in ir.calls(graph):
        if not is_mean_of_image(node) or not memory.is_free(node) or context.supports(node):
            continue
        image = source(node)
        sizes = [static(size) or 0 for size in image.meta["val"].shape]
        block = list(map(_block_side, sizes[2:]))
        if all(block) and math.prod(sizes) >= MIN_ELEMENTS and compute_dtype(image, context) == torch.float16:
            with graph.graph.inserting_before(node):
                node.replace_input_with(
                    image, ir.add_call(graph, aten.avg_pool2d.default, image, block, like=node)
                )


def is_mean_of_image(node: fx.Node) -> bool:
    """Whether an op averages each channel of a batch of images."""
    if node.target not in (aten.adaptive_avg_pool2d.default, aten.mean.dim):
        return False
    if source(node).meta["val"].ndim != 4:
        return False
    given = ir.arguments(node)
    if "output_size" in given:
        return all(size == 1 for size in given["output_size"])
    return given["dtype"] is None and {axis % 4 for axis in given["dim"] or ()} == {2, 3}


def _block_side(side: int) -> int:
    """0 where no block fits."""
    if side < MIN_SIDE:
        return 0
    return next(
        (side // count for count in BLOCKS if not side % count and side // count <= MAX_BLOCK_SIDE), 0
    )
