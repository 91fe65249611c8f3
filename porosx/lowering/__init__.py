"""Run the passes on a captured graph, partition it, build its engines and check them."""

from porosx.lowering.lowerer import Lowered, Lowerer, require_full

__all__ = ["Lowered", "Lowerer", "require_full"]
