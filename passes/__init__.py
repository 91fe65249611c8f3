"""The passes, one a file, with their manager and the decompositions."""

from porosx.passes.manager import PassContext
from porosx.passes.pipeline import (
    BUILT_IN,
    SPEED_PASSES,
    default_passes,
    register_pass,
    unregister_pass,
    user_passes,
)

__all__ = [
    "BUILT_IN",
    "SPEED_PASSES",
    "PassContext",
    "default_passes",
    "register_pass",
    "unregister_pass",
    "user_passes",
]
