"""The variants of an ONNX file."""

from __future__ import annotations

import functools
import io
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import onnx_ir
import torch

from porosx.calls.binding import Binder
from porosx.calls.inputs import Input
from porosx.calls.signature import Call
from porosx.capture.onnx import examples
from porosx.capture.onnx.binding import OnnxBinder
from porosx.capture.onnx.source import OnnxSource
from porosx.compare.accuracy import calls_of
from porosx.compare.config import Config
from porosx.compare.onnx_quantizer import quantized
from porosx.compare.variants import BuiltVariant, Setting, Variant, quantized_settings, settings, to_half
from porosx.engines import engine_class, make_engine
from porosx.engines.onnx import plans
from porosx.engines.onnx.onnxruntime import OnnxRuntimeExecutable
from porosx.engines.selection import choose_device
from porosx.errors import EngineError, InputError, PorosError
from porosx.frontends.compiler import compile_onnx
from porosx.ir.quantization import Kernels
from porosx.lowering.onnx import noise, precision
from porosx.options import PorosOptions
from porosx.utils import outputs


class OnnxVariants:
    def __init__(
        self, path: str | os.PathLike[str], inputs: Any, options: PorosOptions, config: Config | None
    ) -> None:
        self._source = source = OnnxSource.open(path)
        self._options = options
        self.name = source.name
        self.noise = next((f"onnx::{one.op_type}" for one in noise.random_nodes(source.editable())), None)
        self._inputs = examples.canonical_inputs(
            source, _configured(source, config) if config and inputs is None else inputs
        )
        self.device = choose_device(options, None, inputs)
        self._original = OnnxRuntimeExecutable(plans.serialise(source.editable()))
        groups = examples.gather(
            source, self._inputs, lambda call: self._original.run(call.args), options.is_dynamic
        )
        self.examples, self.signatures = groups[-1], [group.signature for group in groups]
        self.binder: Binder = OnnxBinder([port.name for port in source.inputs], examples.CPU)
        if config:
            config.check_outputs(self.outputs(self._original.run(self.examples.calls[-1].args)))

    def variants(self, folder: Path) -> Iterator[Variant]:
        note = "on the CPU" if self.device.type != "cpu" else ""
        original = BuiltVariant(
            lambda *inputs: self.run(Call(inputs, {})), file_bytes=self._source.file_bytes, note=note
        )
        yield Variant("original (onnxruntime)", lambda: original)
        for setting in [*settings(self.device), Setting("onnxruntime", fp16=True)]:
            yield Variant(str(setting), functools.partial(self._build, setting, folder))
        for setting in quantized_settings(examples.CPU, self._options):
            yield Variant(str(setting), functools.partial(self._build, setting, folder))

    def run(self, call: Call) -> Any:
        results = self._original.run([tensor.cpu() for tensor in call.args])
        return results[0] if len(results) == 1 else tuple(results)

    def outputs(self, result: Any) -> list[tuple[str, torch.Tensor]]:
        tensors = [result] if isinstance(result, torch.Tensor) else result
        return [(port.name, tensor) for port, tensor in zip(self._source.outputs, tensors, strict=True)]

    def _build(self, setting: Setting, folder: Path) -> BuiltVariant:
        device = self.device if self.device.type in engine_class(setting.engine).devices else examples.CPU
        place = {"device": "GPU", "device_id": device.index} if device.type == "cuda" else {"device": "CPU"}
        options = setting.applied_to(self._options).replace(require_full_compilation=True, **place)
        if setting.quantize:
            if isinstance(
                kernels := make_engine(setting.engine, options, device).kernels(setting.quantize), str
            ):
                raise EngineError(kernels)
            options = setting._replace(quantize=None).applied_to(options)
        engine = make_engine(setting.engine, options, device)
        if reason := engine.unavailable():
            raise EngineError(reason)

        def convert(given: Any) -> Any:
            if isinstance(given, torch.Tensor):
                return (to_half(given) if setting.fp16_io else given).to(device, copy=True)
            return Input(min_shape=given.min_shape, opt_shape=given.opt_shape, max_shape=given.max_shape)

        converted = [tuple(map(convert, call)) for call in self._inputs]
        try:
            module = compile_onnx(self._source_for(setting), converted, options)
        except PorosError as error:  # The user did not ask for require_full_compilation, which it names.
            raise (error.__cause__ if isinstance(error.__cause__, EngineError) else error) from None
        files = _keep(module._compiled.programs[-1].parts[0].plan, folder / f"{setting.stem}{engine.suffix}")
        note = "on the CPU" if device != self.device else ""
        if setting.quantize:
            note = "; ".join(filter(None, [note, "by ONNX Runtime's quantiser, with no budget"]))
        size = sum(file.stat().st_size for file in files)
        return BuiltVariant(
            module, lambda call: Call(tuple(map(convert, call.args)), {}), files[0], size, note
        )

    def _source_for(self, setting: Setting) -> OnnxSource:
        model = self._source.editable()
        if self._source.stored_half:
            precision.widen(model)
        if setting.fp16_io:
            precision.use_half_ports(model)
        if setting.quantize:
            given = self._options.calibration
            calls = self.examples.calls if given is None else calls_of(self, given, "calibration")
            kernels = cast(Kernels, make_engine(setting.engine, self._options, examples.CPU).kernels("int8"))
            narrow = kernels.paired or kernels.weight_top < 127
            return OnnxSource(self.name, quantized(model, setting.quantize, calls, narrow))
        return OnnxSource(self.name, onnx_ir.to_proto(model))


def _configured(source: OnnxSource, config: Config) -> tuple[Input | torch.Tensor, ...]:
    """The config's inputs in the model's order. One that the file fixes entirely may be left out."""
    keys = config.match("input", config.inputs, [port.name for port in source.inputs])
    specs: list[Input | torch.Tensor] = []
    for port in source.inputs:
        if port.name in keys:
            specs.append(given := config.inputs[keys[port.name]])
            if found := examples.shape_mismatch(
                port, given if isinstance(given, Input) else Input(given.shape)
            ):
                field = (
                    ("min_shape", "use_shape", "max_shape")[found[0]]
                    if isinstance(given, Input)
                    else "values"
                )
                raise config.error(f"input.{keys[port.name]}.{field}", found[1])
            continue
        try:
            specs.append(examples.declared_input(port))
        except InputError as error:
            raise config.error(f"input.{port.name}", f"is missing: {error}") from None
    return tuple(specs)


def _keep(plan: bytes, file: Path) -> list[Path]:
    """Write a plan as its runtime's own file. A model with external data gets a folder."""
    if not plans.is_archive(plan):
        outputs.write(file, plan)
        return [file]
    with zipfile.ZipFile(io.BytesIO(plan)) as archive:
        files = [file.with_suffix("") / name for name in sorted(archive.namelist())]
        for one in files:
            outputs.write(one, archive.read(one.name), parents=True)
    return files
