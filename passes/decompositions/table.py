"""The table of decompositions: ops written in terms of simpler ops, as ordinary torch functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from porosx.ir import OpOverload
from porosx.utils.compat import tree_map_only

Function = TypeVar("Function", bound=Callable[..., Any])

MAX_INTERMEDIATE = 1 << 24
"""Elements. Some decompositions compare every element with every other, which pays only on small tensors."""
LARGE = "the tensors are large"


@dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]
    """Takes the op's arguments in its schema's order. It returns `NotImplemented` for a form it cannot do,
    and may leave out the last of several results."""
    in_float: bool = False
    """Whether to compute half types in float32 and round once at the end, as eager's kernels do."""
    declines: str = ""
    """The forms that it cannot do, for the list of operators."""


TABLE: dict[OpOverload, Decomposition] = {}


def decomposition(*ops: Any, in_float: bool = False, declines: str = "") -> Callable[[Function], Function]:
    """Register a function for overloads, or for every overload of an op."""

    def register(function: Function) -> Function:
        for op in ops:
            for overload in [op] if isinstance(op, OpOverload) else _tensor_overloads(op):
                TABLE[overload] = Decomposition(function, in_float, declines)
        return function

    return register


def _tensor_overloads(packet: Any) -> Iterator[OpOverload]:
    for name in packet.overloads():
        overload = getattr(packet, name)
        if not overload._schema.is_mutable and torch._C._dispatch_has_kernel(overload.name()):
            yield overload


def is_small(*sizes: Any) -> bool:
    """Whether an intermediate of this shape is affordable, at every size in the range."""
    return statically_known_true(math.prod(sizes) <= MAX_INTERMEDIATE)


def candidates(op: OpOverload, dtype: torch.dtype) -> Iterator[Callable[..., Any]]:
    """The ways to write `op`, best first: porosx's own, the op's composite kernel, then torch's table.

    `dtype` is that of its first result.
    """
    from torch._decomp import decomposition_table

    if op in TABLE:
        entry = TABLE[op]
        yield functools.partial(_in_float, op, dtype, entry.function) if entry.in_float else entry.function
        return  # An entry that declines a form does so because torch's own versions of it are inexact.
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def _in_float(
    op: OpOverload, dtype: torch.dtype, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not dtype.is_floating_point:
        return function(*args, **kwargs)
    wide = torch.promote_types(dtype, torch.float32)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if torch.Tag.pointwise in op.tags:
            return tensor.to(dtype).to(wide) if tensor.ndim else tensor.to(wide)
        return tensor.to(wide) if tensor.is_floating_point() else tensor

    args, kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
    return tree_map_only(
        torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, function(*args, **kwargs)
    )
