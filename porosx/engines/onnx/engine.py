"""The base class of the engines that run ONNX on the CPU."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import ShapeRange
from porosx.engines.base import Engine, Executable
from porosx.engines.onnx import export, plans
from porosx.engines.onnx.ops.limits import limit
from porosx.errors import EngineError, summary
from porosx.ir.aliasing import as_bytes
from porosx.ir.quantization import Kernels
from porosx.options import PorosOptions


class OnnxEngine(Engine):
    """Supports an op if the runtime accepts it as a model of its own, with PyTorch's types and shapes."""

    suffix = ".onnx"
    devices = ("cpu",)
    reads_onnx = external_weights = refittable = True

    def __init__(self, options: PorosOptions, device: torch.device) -> None:
        super().__init__(options, device)
        self._reasons: dict[Hashable, str | None] = {}

    def supports(self, node: fx.Node) -> str | None:
        if reason := limit(node):
            return reason
        key = export.op_key(node)
        if key not in self._reasons:
            try:
                self._reasons[key] = self._try_alone(node)
            except EngineError as error:
                self._reasons[key] = str(error)
        return self._reasons[key]

    def build(self, segment: fx.GraphModule) -> bytes:
        return export.export(segment, self.name)

    def refit(self, plan: bytes, old: fx.GraphModule, new: fx.GraphModule) -> bytes:
        for before, after in zip(ir.constants(old), ir.constants(new), strict=True):
            if not plans.is_external(after) and not torch.equal(as_bytes(before), as_bytes(after)):
                raise EngineError("a single number or an index that is inside a plan has changed")
        return plan

    def build_onnx(self, model: bytes, ranges: dict[str, ShapeRange]) -> bytes:
        return model

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return self.load_with(plan, ())

    @classmethod
    def standalone(cls, plan: bytes, weights: Sequence[torch.Tensor]) -> bytes:
        return plans.with_values(plan, plans.by_name(weights))

    def kernels(self, format: str) -> Kernels | str:
        if format == "fp8":
            return f"{self.name} has no FP8 arithmetic on a CPU"
        return self._integer_kernels(weights_only=format == "int8_weights")

    @abstractmethod
    def _integer_kernels(self, weights_only: bool) -> Kernels: ...

    @abstractmethod
    def _try_alone(self, node: fx.Node) -> str | None:
        """Why the runtime refuses the op from `export.export_op`. It may raise `EngineError` to say so."""

    def _unavailable(self, library: Callable[[], Any], install: str) -> str | None:
        if self.device.type != "cpu":
            return f'the {self.name} engine runs on the CPU; set device="CPU", or choose another engine'
        try:
            library()
        except ImportError as error:
            return f"{self.name} cannot be imported ({summary(error)}); run: {install}"
        return None


def dense_input(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy copies it. After a copy by torch, OpenMP's threads would spin on the cores that the run needs."""
    if tensor.is_contiguous() or tensor.dtype == torch.bfloat16:
        return tensor.detach().contiguous()
    return torch.from_numpy(tensor.numpy(force=True).copy())


def _shown(shape: Sequence[Any]) -> str:
    """A size that varies is `?`, since its formula is in symbols that the user has never seen."""
    return f"[{', '.join(str(size) if str(size).isdigit() else '?' for size in shape)}]"


def shape_difference(node: fx.Node, shapes: Sequence[Sequence[Any] | None]) -> str | None:
    """Where a runtime fixed a size of an op's results at another number than PyTorch's, or a dynamic one."""
    for shape, index in zip(shapes, export.used_results(node), strict=True):
        expected = list(ir.tensors(node)[index].shape)
        if shape is None:
            continue
        fixed = [(a, b) for a, b in zip(shape, expected, strict=False) if isinstance(a, int)]
        if len(shape) != len(expected) or any(str(a) != str(b) for a, b in fixed):
            return f"its ONNX form gives the shape {_shown(shape)}, not {_shown(expected)}"
    return None
