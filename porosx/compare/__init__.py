"""Build every variant of a model that the device allows, and measure them side by side."""

from porosx.compare.result import Comparison
from porosx.compare.run import compare

__all__ = ["Comparison", "compare"]
