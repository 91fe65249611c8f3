"""The passes, one a file, with their manager and the decompositions."""

# ruff: noqa: F401
from porosx.passes.average_in_stages import average_in_stages
from porosx.passes.complex_as_real import complex_as_real
from porosx.passes.decompose import decompose
from porosx.passes.fold_batch_norm import fold_batch_norm
from porosx.passes.fold_constants import fold_constants
from porosx.passes.fold_scales import fold_scales
from porosx.passes.fuse_attention import fuse_attention
from porosx.passes.lower_precision import lower_precision
from porosx.passes.manager import Pass, PassContext
from porosx.passes.mark_ranges import mark_ranges
from porosx.passes.merge_branches import merge_branches
from porosx.passes.pad_channels import pad_channels
from porosx.passes.patches_as_product import patches_as_product
from porosx.passes.pipeline import (
    BUILT_IN,
    SPEED_PASSES,
    default_passes,
    register_pass,
    unregister_pass,
    user_passes,
)
from porosx.passes.remove_dead_code import remove_dead_code
from porosx.passes.remove_duplicates import remove_duplicates
from porosx.passes.remove_mutation import remove_mutation
from porosx.passes.remove_no_ops import remove_no_ops
from porosx.passes.space_to_depth import space_to_depth

__all__ = [
    "BUILT_IN",
    "SPEED_PASSES",
    "PassContext",
    "default_passes",
    "register_pass",
    "unregister_pass",
    "user_passes",
]
