"""A saved part's engine: its own plan where that fits this machine, else a new one, else PyTorch."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.inputs import Input, generate
from porosx.calls.inputs.domain_check import DomainCheck
from porosx.calls.signature import Signature
from porosx.engines import Engine, default_engine, make_engine
from porosx.errors import EngineError, summary
from porosx.ir import engine_call, serialization
from porosx.ir.captured import Capture
from porosx.lowering.build import GraphSegment, build_segment
from porosx.lowering.cache import EngineCache
from porosx.options import PorosOptions
from porosx.report.records import TORCH, Check
from porosx.report.report import Report
from porosx.runtime.program import Part, Program, with_constants_on
from porosx.verify import Verifier


class PartLoader:
    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        options: PorosOptions,
        place: serialization.Place,
        wanted: str | None = None,
    ) -> None:
        """`wanted` names an engine to use in place of the saved ones."""
        self._wanted = wanted
        self._tensors, self._options, self._place = tensors, options, place
        self._engine = functools.cache(lambda name, device: make_engine(name, options, device))
        self._rebuilt: dict[Part, tuple[str, Check]] = {}
        self._refused: dict[Part, str] = {}
        self._onnx_model = b""

    @property
    def warning(self) -> str | None:
        lines = []
        if self._rebuilt:
            reason, _ = next(iter(self._rebuilt.values()))
            lines.append(f"its engines were rebuilt, because {reason}. Save it again to skip that")
        if self._refused:
            reason = next(iter(self._refused.values()))
            lines.append(f"{len(self._refused)} of its segments run in PyTorch, because {reason}")
        return ". ".join(lines) or None

    def onnx_original(self, data: dict[str, Any], device: torch.device) -> Any:
        from porosx.capture.onnx.binding import OnnxBinder
        from porosx.lowering.onnx.program import Original

        self._onnx_model = serialization.tensor_bytes(self._tensors[data["model"]])
        return Original(self._onnx_model, OnnxBinder(data["inputs"], device))

    def fits(self, data: dict[str, Any]) -> bool:
        """Whether a saved part would load as it is."""
        saved = torch.device(data["device"])
        if self._wanted or self._place(saved) != saved:
            return False
        engine = self._engine(data["engine"], saved)
        return engine.unavailable() is None and engine.version() == data["version"]

    def load(self, data: dict[str, Any], signature: Signature) -> Part:
        saved = torch.device(data["device"])
        device = self._place(saved)
        graph = data["graph"] and serialization.decode(
            data["graph"], self._tensors, self._place, on_host=True
        )
        plan = serialization.tensor_bytes(self._tensors[data["plan"]])
        part = Part(data["engine"], data["version"], plan, None, graph, device)
        name = self._wanted or (part.engine if device.type == saved.type else default_engine(device))
        engine = self._engine(name, device)
        unavailable = engine.unavailable()
        reason = unavailable or self._load_plan(part, engine, data["kernels"])
        if reason and graph is None:
            return self._rebuild_onnx(part, signature, "auto" if unavailable else name, reason)
        if reason and (failure := unavailable or self._rebuild(part, engine, reason)):
            self._refused[part] = failure
        elif data.get("standby") and name == data["engine"] and not self._wanted:
            part.standby = self._standby(data["standby"], part)
        return part

    def _standby(self, data: dict[str, Any], first: Part) -> Part | None:
        plan = serialization.tensor_bytes(self._tensors[data["plan"]])
        part = Part(data["engine"], data["version"], plan, None, first.graph, first.device)
        engine = self._engine(part.engine, part.device)
        if not engine.unavailable() and (reason := self._load_plan(part, engine, data["kernels"])):
            self._rebuild(part, engine, reason)
        part.graph = None
        return part if part.executable else None

    def update(self, report: Report, programs: Sequence[Program]) -> None:
        """Make the report say what runs where now."""
        for program in programs:
            for node in program.graph.graph.find_nodes(op="call_function", target=engine_call):
                part, segment = program.parts[node.args[0]], report.segments[node.meta["segment"]]
                segment.engine = part.engine if part.executable else TORCH
                for op in segment.details:
                    op.reason = self._refused.get(part)
                if part in self._rebuilt:
                    report.engine, segment.check = part.engine, self._rebuilt[part][1]
        if self.warning:
            report.notes.append(self.warning)
            report.check = Check(detail="the whole model was checked with the engines that were saved")

    def _load_plan(self, part: Part, engine: Engine, kernels: int | None) -> str | None:
        if (engine.name, engine.version()) != (part.engine, part.version):
            return f"they were built for {part.version}, and this is {engine.version()}"
        try:
            cache = None if kernels is None else serialization.tensor_bytes(self._tensors[kernels])
            executable = engine.load_with(part.plan, ir.constants(part.graph) if part.graph else (), cache)
            executable.session()
        except EngineError as error:
            return f"the saved plan does not load: {summary(error)}"
        part.executable = executable
        return None

    def _rebuild(self, part: Part, engine: Engine, reason: str) -> str | None:
        """Why it could not be rebuilt, if it could not."""
        assert part.graph is not None
        options = self._options
        try:
            serialization.infer_values(part.graph)
            graph = with_constants_on(part.graph, lambda node: node.meta["val"].device)
            for node in ir.calls(graph):
                is_op = isinstance(node.target, ir.OpOverload) and not ir.is_scalar(node)
                if is_op and (refusal := engine.supports(node)):
                    return f"{engine.name} cannot run {ir.op_name(node)}: {refusal}"
            samples = _samples(graph) if options.verify else []
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Another torch may disagree with the one that wrote the graph.
            return f"{reason}, and the saved graph cannot be rebuilt: {summary(error)}"
        # A segment is checked against its own graph, so no capture and no calls are needed.
        verifier = Verifier(options, part.device, Capture("file", [], graph), [], contextlib.nullcontext)
        cache = None if options.cache_dir is None else EngineCache(options.cache_dir)
        built = build_segment(
            GraphSegment(graph, lambda: samples, verifier if samples else None), engine, cache
        )
        if isinstance(built, str):
            return built
        part.engine, part.version, part.plan, part.executable = (
            engine.name,
            engine.version(),
            built.plan,
            built.executable,
        )
        self._rebuilt[part] = reason, built.check
        return None

    def _rebuild_onnx(self, part: Part, signature: Signature, engine: str, reason: str) -> Part:
        from porosx.engines.onnx import plans
        from porosx.lowering.onnx import OnnxLowerer, OnnxSource

        inputs = tuple(
            Input(
                **dict(
                    zip(("min_shape", "opt_shape", "max_shape"), signature.shape_range(spec), strict=True)
                ),
                dtype=spec.dtype,
            )
            for spec in signature.tensors
        )
        on_gpu = part.device.type == "cuda"
        options = self._options.replace(
            engine=engine, device="GPU" if on_gpu else "CPU", device_id=part.device.index if on_gpu else -1
        )
        with tempfile.TemporaryDirectory() as folder:
            if plans.is_archive(self._onnx_model):
                path = plans.unpack(self._onnx_model, folder)
            else:
                path = Path(folder, "model.onnx")
                path.write_bytes(self._onnx_model)
            compiled, report, _ = OnnxLowerer(OnnxSource.open(path), inputs, options).lower(
                lambda stage: None
            )
        (rebuilt,) = compiled.programs[0].parts
        if rebuilt.device != part.device:
            raise EngineError(
                f'this ONNX model cannot run on the GPU here, since {reason}; load it with device="CPU"'
            )
        self._rebuilt[rebuilt] = reason, report.check
        return rebuilt


def _samples(graph: fx.GraphModule) -> list[list[torch.Tensor]]:
    """Inputs that the graph accepts, at the optimum and the ends of its range. The file has no real ones."""
    generator, inputs = torch.Generator().manual_seed(0), ir.placeholders(graph)
    ranges: list[Any] = list(map(ir.shape_range, inputs))
    samples = []
    for shapes in [*dict.fromkeys(zip(*ranges, strict=True)), tuple(one.opt for one in ranges)]:
        for limit in generate.INDEX_LIMITS:
            sample = [
                generate.fresh(shape, fake.dtype, generator, limit).to(fake.device)
                for shape, fake in zip(shapes, ir.value(inputs), strict=True)
            ]
            if DomainCheck().passes(functools.partial(ir.execute, graph, sample)):
                samples.append(sample)
                break
    return samples
