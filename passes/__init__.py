"""The passes, one a file, and the order that they run in."""

from __future__ import annotations

from porosx.passes.average_in_stages import average_in_stages
from porosx.passes.complex_as_real import complex_as_real
from porosx.passes.decompose import decompose
from porosx.passes.fold_batch_norm import fold_batch_norm
from porosx.passes.fold_constants import fold_constants
from porosx.passes.fold_scales import fold_scales
from porosx.passes.fuse_attention import fuse_attention
from porosx.passes.lower_precision import lower_precision
from porosx.passes.mark_ranges import mark_ranges
from porosx.passes.merge_branches import merge_branches
from porosx.passes.pad_channels import pad_channels
from porosx.passes.patches_as_product import patches_as_product
from porosx.passes.remove_dead_code import remove_dead_code
from porosx.passes.remove_duplicates import remove_duplicates
from porosx.passes.remove_mutation import remove_mutation
from porosx.passes.remove_no_ops import remove_no_ops
from porosx.passes.space_to_depth import space_to_depth
from porosx.passes.user_pass import UserPass
from porosx.pipeline import Pass, PassContext, register_pass, unregister_pass, user_passes

__all__ = ["BUILT_IN", "SPEED_PASSES", "default_passes", "register_pass", "unregister_pass", "user_passes"]

SPEED_PASSES: list[Pass] = [
    patches_as_product,
    space_to_depth,
    merge_branches,
    pad_channels,
    fuse_attention,
    average_in_stages,
]
"""Other spellings of the same arithmetic, which a GPU runs faster in float16."""

BUILT_IN: list[Pass] = [
    remove_mutation,
    complex_as_real,
    remove_dead_code,
    remove_no_ops,
    fold_constants,
    remove_duplicates,
    fold_batch_norm,
    fold_scales,
    decompose,
    fold_constants,
    *SPEED_PASSES,
    remove_no_ops,
    remove_duplicates,
    remove_dead_code,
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
    idle = [] if context.engine in ("tensorrt", "triton") else list(SPEED_PASSES)
    if context.options.compute_dtype is None:
        idle.append(lower_precision)
    return [one for one in passes if one not in idle]
