"""How graphs come to share one copy of the weights.

On a CPU, engines read the model's own matrices. On a GPU, plans of the Triton engine share their constants,
while a TensorRT engine holds a copy, and so is for a graph that has its weights to itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.engines import make_engine
from porosx.engines.selection import backup_engine
from porosx.frontends.backend.effects import autocast_state
from porosx.options import PorosOptions

LARGE = 1 << 16
"""Bytes. A smaller weight is not worth sharing, and passes may fold it."""


def is_read_in_place(node: fx.Node, weight: torch.Tensor, options: PorosOptions) -> bool:
    """Whether a weight stays an input. One that would be cast or reordered on each call is built in."""
    converted = options.compute_dtype or options.quantize or "cpu" in autocast_state()
    is_filter = any("conv" in ir.op_name(user) for user in node.users) or weight.ndim > 3
    large = weight.is_cpu and weight.ndim > 1 and weight.nbytes >= LARGE
    return large and weight.is_contiguous() and not (converted or is_filter)


def sharing(options: PorosOptions, args: Sequence[Any]) -> PorosOptions:
    """`options` with the engine whose plans share their weights, where the choice is open."""
    gpus = [arg.device for arg in args if isinstance(arg, torch.Tensor) and arg.is_cuda]
    strict = not (options.use_nvidia_tf32 or options.compute_dtype)  # That engine would leave the products.
    if not gpus or strict or options.autotune:
        return options
    engine = backup_engine(make_engine(options.engine, options, gpus[0]))
    return options.replace(engine=engine.name) if engine else options
