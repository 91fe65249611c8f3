"""Emits ATen ops on fake tensors, and propagates constants through them."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from porosx import ir
from porosx.capture.torchscript.constant_propagation import ConstantPropagation
from porosx.capture.torchscript.nodes import GraphBreak
from porosx.capture.tracing import written_arguments
from porosx.ir.aliasing import storage
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.ir.fake_tensors import TensorMetadata
from porosx.utils.compat import tree_leaves


class DataDependentShape(GraphBreak):
    def __init__(self, result: Any) -> None:
        super().__init__("the shape of its result depends on data")
        self.result = result


class OpBuilder:
    def __init__(self, fakes: FakeEvaluator, state: set[int]) -> None:
        self.fakes, self.constants, self._state = fakes, ConstantPropagation(fakes.read), state

    def op(self, op: ir.OpOverload, *args: Any, **kwargs: Any) -> Any:
        """Run one op as it is."""
        result = self.fakes.call(op, args, kwargs)
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not all(map(TensorMetadata.of, tensors)) and free_unbacked_symbols(tensors):
            raise DataDependentShape(result)
        self.constants.forget(written_arguments(op, args, kwargs))
        self.constants.derive(op, args, kwargs, result)
        return result

    def lift(self, tensor: torch.Tensor) -> torch.Tensor:
        fake = self.fakes.constant(tensor)
        if storage(tensor) not in self._state:
            self.constants.add_constant(fake, tensor)
        return fake
