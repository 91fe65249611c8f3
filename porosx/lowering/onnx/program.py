"""An ONNX model's engines in the runtime that every compiled model shares."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx.calls.signature import Examples, Signature
from porosx.calls.structure import LEAF
from porosx.capture.onnx.binding import OnnxBinder
from porosx.capture.onnx.source import OnnxSource
from porosx.engines import Executable, Session
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.errors import EngineError, ShapeMissError
from porosx.ir import engine_call
from porosx.options import PorosOptions
from porosx.runtime.compiled import Compiled, CompiledRegion
from porosx.runtime.program import Part, Program
from porosx.utils.compat import FakeTensorMode


class OnHost(Executable):
    """A CPU engine for tensors that live elsewhere."""

    def __init__(self, executable: Executable, device: torch.device) -> None:
        self._executable, self._device = executable, device

    def session(self, scratch: torch.Tensor | None = None) -> Session:
        run = self._executable.session()
        return lambda inputs: [result.to(self._device) for result in run([tensor.cpu() for tensor in inputs])]


class Original:
    """What a miss runs: the whole model in ONNX Runtime, which is loaded at the first one."""

    def __init__(self, plan: bytes, binder: OnnxBinder) -> None:
        self.plan = plan
        self.binder = binder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self.binder.canonical(args, kwargs).args
        for name, tensor in zip(self.binder.names, tensors, strict=True):
            if not isinstance(tensor, torch.Tensor):
                raise ShapeMissError(
                    f"{name!r} must be a tensor or a NumPy array, not {type(tensor).__name__}"
                )
        try:
            results = self._executable.run([tensor.cpu() for tensor in tensors])
        except EngineError as error:
            raise ShapeMissError(f"the ONNX model does not take this call: {error}") from error
        results = [result.to(tensors[0].device) for result in results]
        return results[0] if len(results) == 1 else tuple(results)

    @functools.cached_property
    def _executable(self) -> OnnxRuntimeExecutable:
        return OnnxRuntimeExecutable(self.plan)


def assemble(
    source: OnnxSource,
    groups: Sequence[Examples],
    parts: Sequence[Part],
    original: Original,
    home: torch.device | None,
    options: PorosOptions,
) -> Compiled:
    """A model with one output returns it, and one with several a tuple in the file's order."""
    device, count = parts[0].device, len(source.outputs)
    outputs = LEAF if count == 1 else ("tuple", (LEAF,) * count)
    programs = []
    for index, (group, part) in enumerate(zip(groups, parts, strict=True)):
        specs = tuple(dataclasses.replace(spec, device=device) for spec in group.signature.tensors)
        signature = group.signature.replace(tensors=specs)
        graph = _one_call(signature, count, index)
        programs.append(
            Program(graph, [part], signature, outputs, device, use_cuda_graph=options.use_cuda_graph)
        )
    signatures = [program.signature for program in programs]
    region = CompiledRegion(source.name, programs, None)
    return Compiled(device, original.binder, signatures, [region], original, home=home)


def _one_call(signature: Signature, outputs: int, segment: int) -> fx.GraphModule:
    graph, inputs = fx.Graph(), []
    with FakeTensorMode():
        for index, spec in enumerate(signature.tensors):
            inputs.append(graph.placeholder(f"input_{index}"))
            inputs[-1].meta["val"] = torch.empty(
                signature.shape_range(spec).opt, dtype=spec.dtype, device=spec.device
            )
    call = graph.call_function(engine_call, (0, inputs))
    call.meta["segment"] = segment
    graph.output(tuple(graph.call_function(operator.getitem, (call, index)) for index in range(outputs)))
    return fx.GraphModule({}, graph)
