"""Ops written in terms of simpler ops, one file for each family, and what makes graphs of them."""

from porosx.passes.decompositions import indexing, linear, losses, pointwise, pooling, reductions, shapes
from porosx.passes.decompositions.recording import Size, TensorKind, record, size_bounds
from porosx.passes.decompositions.table import TABLE, candidates

__all__ = ["TABLE", "Size", "TensorKind", "candidates", "record", "size_bounds"]
__all__ += ["indexing", "linear", "losses", "pointwise", "pooling", "reductions", "shapes"]
