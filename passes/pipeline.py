"""The order that the passes run in, and where a user's own go among them."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

from porosx.errors import PassError
from porosx.passes.average_in_stages import average_in_stages
from porosx.passes.complex_as_real import complex_as_real
from porosx.passes.decompose import decompose
from porosx.passes.fold_batch_norm import fold_batch_norm
from porosx.passes.fold_constants import fold_constants
from porosx.passes.fold_scales import fold_scales
from porosx.passes.fuse_attention import fuse_attention
from porosx.passes.fuse_quantizers import fuse_quantizers
from porosx.passes.group_queries import group_queries
from porosx.passes.lower_precision import lower_precision
from porosx.passes.manager import Pass, PassContext
from porosx.passes.mark_ranges import mark_ranges
from porosx.passes.merge_branches import merge_branches
from porosx.passes.merge_draws import merge_draws
from porosx.passes.outer_products import outer_products
from porosx.passes.pad_channels import pad_channels
from porosx.passes.patches_as_product import patches_as_product
from porosx.passes.recompose import recompose
from porosx.passes.remove_dead_code import remove_dead_code
from porosx.passes.remove_duplicates import remove_duplicates
from porosx.passes.remove_mutation import remove_mutation
from porosx.passes.remove_no_ops import remove_no_ops
from porosx.passes.simplify_attention import simplify_attention
from porosx.passes.space_to_depth import space_to_depth
from porosx.passes.update_in_place import update_in_place
from porosx.passes.user_pass import Registration, UserPass

SPEED_PASSES: list[Pass] = [
    patches_as_product,
    space_to_depth,
    merge_branches,
    pad_channels,
    fuse_attention,
    simplify_attention,
    average_in_stages,
]
"""Equivalent forms of the same arithmetic, which a GPU runs faster in float16."""

CACHE_PASSES: list[Pass] = [update_in_place, group_queries]
"""For an engine that updates a key-value cache in place, so that no op copies it."""

BUILT_IN: list[Pass] = [
    remove_mutation,
    complex_as_real,
    recompose,
    remove_dead_code,
    remove_no_ops,
    fold_constants,
    remove_duplicates,
    outer_products,
    fold_batch_norm,
    fold_scales,
    fuse_quantizers,
    *CACHE_PASSES,
    decompose,
    fold_constants,
    *SPEED_PASSES,
    remove_no_ops,
    remove_duplicates,
    remove_dead_code,
    merge_draws,
    lower_precision,
    mark_ranges,
]


def default_passes(context: PassContext) -> list[Pass]:
    """The passes for a graph, the user's among them."""
    passes = list(BUILT_IN)
    for registration in user_passes():
        order = [one.__name__ for one in passes]
        if registration.before in order:
            index = order.index(registration.before)
        elif registration.after in order:
            index = order.index(registration.after) + 1
            while index < len(passes) and isinstance(passes[index], UserPass):
                index += 1
        else:
            index = passes.index(remove_dead_code)
        passes.insert(index, UserPass(registration))
    if passes[-1] is not mark_ranges:
        passes.append(mark_ranges)
    idle = [] if context.speed_passes else list(SPEED_PASSES)
    idle += [] if context.updates_in_place else CACHE_PASSES
    if context.options.compute_dtype is None:
        idle.append(lower_precision)
    return [one for one in passes if one not in idle]


_registered: list[Registration] = []


def register_pass(
    function: Callable[..., Any] | None = None, *, before: str | None = None, after: str | None = None
) -> Any:
    """Run `function(graph)` or `function(graph, context)` on every graph that is compiled from now on.

    It may edit the `fx.GraphModule` or return another. Unless `before` or `after` names a pass, it runs
    once writes have been replaced by values and before anything else. Also a decorator.
    """
    if function is None:
        return lambda decorated: register_pass(decorated, before=before, after=after)
    if not callable(function):
        raise PassError(f"register_pass takes a function of a graph, not {type(function).__name__}")
    if before is not None and after is not None:
        raise PassError("register_pass: give before= or after=, not both")
    others = [one for one in _registered if one.function != function]
    known = list(dict.fromkeys([*(one.__name__ for one in BUILT_IN), *(one.name for one in others)]))
    if (anchor := before or after) is not None and anchor not in known:
        hint = "".join(
            f"did you mean {name!r}? " for name in difflib.get_close_matches(str(anchor), known, 1)
        )
        raise PassError(
            f"register_pass: there is no pass {anchor!r}; {hint}the passes are {', '.join(known)}"
        )
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    _registered[:] = [*others, Registration(function, name, before, after)]
    return function


def unregister_pass(function: Callable[..., Any] | str) -> None:
    """Stop running a pass, given as the function or by its name."""
    others = [one for one in _registered if function not in (one.function, one.name)]
    if len(others) == len(_registered):
        raise PassError(f"unregister_pass: {getattr(function, '__name__', function)!r} is not registered")
    _registered[:] = others


def user_passes() -> list[Registration]:
    """The registered passes, in the order of their registration."""
    return list(_registered)
