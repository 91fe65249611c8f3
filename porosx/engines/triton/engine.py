"""The Triton engine: fuse a segment, tune and compile its kernels, and keep them as a launch plan."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Sequence

import torch
from torch import fx

from porosx import ir
from porosx.cuda.driver import empty_cache
from porosx.engines.base import Engine, Executable, Loaded
from porosx.engines.triton import constants
from porosx.engines.triton.executor import TritonExecutable
from porosx.engines.triton.plan import Plan, Target
from porosx.errors import EngineError
from porosx.ir import aliasing, quantization
from porosx.ir.quantization import Kernels
from porosx.ir.tape import ReplayError, Tape
from porosx.passes.editing import new_symbols, source

_READ_MEMORY = ("aten::as_strided", "aten::view_as", "aten::_reshape_alias")
_MAX_ELEMENTS, _MAX_ROW = 2**30, 16384
_TAPE = "triton's tape"
"""In a segment's `meta`: the tape from its constants to those of a plan, and that plan's choices."""


class TritonEngine(Engine):
    name = "triton"
    refittable = True
    suffix = ".launches"
    devices = ("cuda",)
    speed_passes = updates_in_place = True

    def unavailable(self) -> str | None:
        if self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) < (8, 0):
            return "its kernels need an NVIDIA GPU from Ampere on"
        return None if importlib.util.find_spec("triton") else "it needs Triton: pip install triton"

    def version(self) -> str:
        release = ".".join(torch.__version__.split(".")[:2])  # A plan may call ATen's ops.
        return f"launch plan 2 for torch {release} on {torch.cuda.get_device_name(self.device)}"

    def fingerprint(self) -> str:
        return f"standalone {self.standalone_plans}, exhaustive {self._exhaustive}"

    @property
    def _exhaustive(self) -> bool:
        """Whether every candidate is timed. The order in which they are offered suits 16-bit layers."""
        return bool(self.options.autotune or self.options.quantize)

    def supports(self, node: fx.Node) -> str | None:
        if node.target in quantization.REFERENCES:
            if reason := self._why_not_quantized(node):
                return reason
        elif (
            not aliasing.is_aten(node)
            or ir.op_name(node).startswith(_READ_MEMORY)
            or aliasing.reads_layout(node)
        ):
            return "it takes only ATen ops that do not depend on strides"
        values = [tensor for one in (node, *node.all_input_nodes) for tensor in ir.tensors(one)]
        if any(tensor.device != self.device for tensor in values):
            return f"it is not all on {self.device}"
        if any(
            tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested for tensor in values
        ):
            return "it takes only dense tensors"
        strict = not self.options.use_nvidia_tf32 and not self.options.compute_dtype
        if strict and ir.is_product(node) and any(tensor.dtype == torch.float32 for tensor in values):
            return "its kernels multiply float32 as TF32, and use_nvidia_tf32 is off"
        return "the size of its result depends on data" if new_symbols(node) else None

    def kernels(self, format: str) -> Kernels | str:
        if (
            format == "fp8"
            and self.device.type == "cuda"
            and (found := Target.of(self.device).capability) < 89
        ):
            return f"FP8 needs a GPU from Ada on, and this one is sm_{found}"
        both = format != "int8_weights"
        return Kernels(convolutions=both, chained=both, signed=True, fused=both, memory_bound=not both)

    def _why_not_quantized(self, node: fx.Node) -> str | None:
        rounding, ranges = (
            quantization.rounding_of(node),
            [ir.shape_range(one) for one in (source(node), node)],
        )
        if isinstance(reason := self.kernels(rounding.format), str):
            return reason
        if not all(one and 0 < math.prod(one.max) < _MAX_ELEMENTS for one in ranges):
            return "it is empty, or too large for the 8-bit kernels"
        x = ir.tensors(source(node))[0]
        by_row = node.target is not quantization.CONV and x.ndim and ranges[0].max[-1] <= _MAX_ROW  # type: ignore[union-attr]
        if rounding.group or rounding.scaling == "tensor" or (rounding.scaling == "token" and not by_row):
            return "its 8-bit kernels take a fixed scale, or one for each token"
        if x.dtype == torch.float64 or not all(map(ir.is_constant, node.all_input_nodes[1:])):
            return "its 8-bit kernels take neither float64 nor weights that are computed"
        return None

    def build(self, segment: fx.GraphModule) -> bytes:
        return self._build(segment, None)

    def rebuild(self, plan: bytes, segment: fx.GraphModule) -> bytes:
        return self._build(segment, Plan.parse(plan, self.device)[0])

    def _build(self, segment: fx.GraphModule, old: Plan | None) -> bytes:
        from porosx.engines.triton import tuning  # It imports Triton, which loading does not need.

        with torch.no_grad(), torch.cuda.device(self.device):
            fused = self._fused(segment)
            plan = tuning.build(fused, Target.of(self.device), self.device, None, old, self._exhaustive)
            _keep_tape(segment, fused, plan)
            return plan.to_bytes(() if self.standalone_plans else ir.constants(segment))

    def _fused(self, segment: fx.GraphModule) -> fx.GraphModule:
        from porosx.engines.triton import fusion

        tape = Tape(ir.constants(segment)) if self.standalone_plans else None
        with tape or contextlib.nullcontext():
            fused = fusion.fuse(segment)
        fused.meta["tape"] = tape
        fused.meta["untimed"] = fused.meta.get("untimed") or not self.times_kernels
        fused.meta["copies nothing"] = not self.standalone_plans  # That would cost C++ host time.
        if self.options.autotune and (sizes := fused.meta.get("sizes")):
            sizes.scales = (*sizes.scales, 2, 1 / 2)
        return fused

    def refit(self, plan: bytes, old: fx.GraphModule, new: fx.GraphModule) -> Loaded:
        """The constants go straight to the executable, and cross to the host only if the plan is saved."""
        with torch.no_grad(), torch.cuda.device(self.device):
            found, _ = Plan.parse(plan, self.device)
            if (tensors := _replayed(found, old, new)) is None:
                from porosx.engines.triton import refit

                again = refit.refit(fused := self._fused(new), found, self.device)
                _keep_tape(new, fused, again)
                tensors, plan = again.constants, _without_constants(again)
                found, _ = Plan.parse(plan, self.device)
            elif found.constants:
                plan = _without_constants(found)
            empty_cache()  # As for `load_with`.
            found.constants = constants.load(tensors, self.device)
            torch.cuda.current_stream(self.device).synchronize()
            return plan, _Refitted(found, self.device, use_cuda_graph=self.options.use_cuda_graph)

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return self.load_with(plan, ())

    def load_with(
        self, plan: bytes, weights: Sequence[torch.Tensor], kernel_cache: bytes | None = None
    ) -> Executable:
        empty_cache()  # Or each weight would pin a large block that earlier plans have left free.
        found, here = Plan.from_bytes(plan, self.device, weights), Target.of(self.device)
        if any(weight.is_cuda for weight in weights):  # Sessions may run on other streams than these copies.
            torch.cuda.current_stream(self.device).synchronize()
        if found.target.capability != here.capability:
            raise EngineError(
                f"its kernels are for sm_{found.target.capability}, and this GPU is sm_{here.capability}"
            )
        return TritonExecutable(found, self.device, use_cuda_graph=self.options.use_cuda_graph)


class _Refitted(TritonExecutable):
    def whole_plan(self, plan: bytes) -> bytes:
        return self.plan.to_bytes()


def _keep_tape(segment: fx.GraphModule, fused: fx.GraphModule, plan: Plan) -> None:
    if tape := fused.meta["tape"]:
        segment.meta[_TAPE] = tape.finish(plan.constants), plan.choices


def _replayed(plan: Plan, old: fx.GraphModule, new: fx.GraphModule) -> list[torch.Tensor] | None:
    """The constants that `plan` needs for `new`, if nothing else in it would change."""
    tape, choices = old.meta.get(_TAPE, (None, None))
    if choices != plan.choices:
        return None
    try:
        tensors = tape.replay(ir.constants(new))
    except ReplayError:
        return None
    new.meta[_TAPE] = tape, choices
    return tensors


def _without_constants(plan: Plan) -> bytes:
    return dataclasses.replace(plan, constants=[]).to_bytes()
