"""The variants of a PyTorch model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from porosx.calls.binding import Binder
from porosx.calls.inputs import gather_examples
from porosx.calls.signature import Call
from porosx.calls.structure import Structure, flatten, map_tensors, walk
from porosx.capture import Source, model_device
from porosx.capture.effects import find_effects
from porosx.compare.config import Config
from porosx.compare.exported import with_declared_types
from porosx.compare.timing import Restoring
from porosx.compare.variants import BuiltVariant, Setting, Variant, quantized_settings, settings, to_half
from porosx.engines.selection import choose_device, examples_device
from porosx.errors import EngineError, InputError, PorosError
from porosx.frontends import compiler, saving
from porosx.options import PorosOptions
from porosx.process import quiet
from porosx.report import strings


class TorchVariants:
    noise: str | None = None

    def __init__(
        self, model: Any, inputs: Any, options: PorosOptions, config: Config | None, peers: Sequence[str]
    ) -> None:
        home = model_device(model)
        self.device = device = choose_device(options, home, inputs)
        self._source = source = Source.open(model, device)
        self._options, self._peers, self.name = options, peers, source.name
        self.binder = binder = Binder(source.parameters)
        if config and inputs is None:
            keys = config.match("input", config.inputs, binder.names)
            inputs = with_declared_types(model, {name: config.inputs[key] for name, key in keys.items()})
            inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
        elif inputs is None:
            raise InputError(f"{self.name} needs example inputs, or a config file with their shapes")
        home = home or examples_device(inputs)
        self._inputs = map_tensors(
            lambda tensor: tensor.to(device) if tensor.device == home else tensor, inputs
        )
        floats = (weight.dtype for weight in source.module.parameters() if weight.is_floating_point())
        kinds: dict[str, Any] = {
            "is_dynamic": options.is_dynamic,
            "float_dtype": next(floats, torch.get_default_dtype()),
        }
        groups = gather_examples(self._inputs, binder, self.run, lambda tensor: tensor, device, **kinds)
        self.examples, self.signatures = groups[-1], [group.signature for group in groups]
        with quiet():
            effects = find_effects(source, source.module, self.examples.calls[-1:])
        self._stateful = bool(effects.written or effects.python)
        if config:
            config.check_outputs(self.outputs(self.run(self.examples.calls[-1].clone())))

    def variants(self, folder: Path) -> Iterator[Variant]:
        yield Variant("original (eager)", self._eager)
        chosen = list(settings(self.device))
        if self.device.type == "cpu":
            chosen = [Setting("onnxruntime"), Setting("onnxruntime", fp16=True), *chosen]
        for setting in [*chosen, *quantized_settings(self.device, self._options)]:
            yield Variant(str(setting), functools.partial(self._build, setting, folder))
        if "torch.compile" in self._peers:
            yield Variant("torch.compile", self._torch_compile)
        if "torch_tensorrt" in self._peers:
            yield Variant("torch_tensorrt fp32", functools.partial(self._torch_tensorrt, fp16=False))
            yield Variant("torch_tensorrt fp16", functools.partial(self._torch_tensorrt, fp16=True))

    def outputs(self, result: Any) -> list[tuple[str, torch.Tensor]]:
        tensors, structure = flatten(result, (torch.Tensor,))
        paths = [path for path, part in walk(structure, "output") if part[0] == "leaf"]
        return list(zip(paths, tensors, strict=True))

    def run(self, call: Call) -> Any:
        with quiet(), self._source.preserved():
            return call.run(self._source.module)

    def _private_copy(self) -> nn.Module:
        """Running a model may change its state, and every variant must start from the same."""
        return Source.open(self._source.module).module

    def _repeatable(self, function: Callable[..., Any], model: nn.Module) -> Callable[..., Any]:
        """`model` holds the state that `function` changes."""
        return Restoring(function, Source(model, self.name).preserved) if self._stateful else function

    def _eager(self) -> BuiltVariant:
        model = self._private_copy()
        size = sum(one.nbytes for one in model.state_dict().values() if isinstance(one, torch.Tensor))
        return BuiltVariant(self._repeatable(model, model), file_bytes=size or None)

    def _build(self, setting: Setting, folder: Path) -> BuiltVariant:
        model, inputs, options = self._source.module, self._inputs, setting.applied_to(self._options)
        adapt: Callable[[Call], Call] = Call.clone
        if setting.fp16_io:
            adapt = functools.partial(_flat, convert=to_half)
            inputs = [adapt(call).args for call in self.examples.calls]
            model = self._flat_model(self._private_copy(), half_io=True)
            if isinstance(self._source.module, torch.jit.ScriptModule):
                # Only the casts are traced, so that they join the script in one graph.
                with quiet(), Source(model, self.name).preserved():
                    model = torch.jit.trace(model, adapt(self.examples.calls[-1]).args, check_trace=False)
            options.is_dynamic = bool(self.examples.signature.symbols)
        module = compiler.compile(model, inputs, options)
        if not module.report.coverage and options.unconst_ops_thres == -1:  # The model may just be tiny.
            module = compiler.compile(model, inputs, options.replace(unconst_ops_thres=0))
        report = module.report
        reasons = "; ".join(dict.fromkeys(one.reason for one in report.segments if one.reason))
        if not report.coverage:
            raise EngineError(f"nothing runs in {setting.engine}: {reasons}")
        notes = [f"{strings.share(report.coverage, 1)} of the ops run in it: {reasons}"] if reasons else []
        if setting.quantize:
            formats = [layer.format for layer in report.quantization]
            if setting.quantize not in formats:
                raise EngineError(report.notes[-1])
            notes.append(f"{formats.count(setting.quantize)} of {len(formats)} layers are quantised")
        file = folder / f"{setting.stem}.pt"
        function = Restoring(module, module._compiled.preserved) if self._stateful else module
        try:
            saving.save(module, file)
        except PorosError as error:
            return BuiltVariant(function, adapt, note="; ".join([*notes, f"it cannot be saved: {error}"]))
        return BuiltVariant(function, adapt, file, file.stat().st_size, "; ".join(notes))

    def _flat_model(self, model: nn.Module, half_io: bool = False) -> nn.Module:
        return _FlatModel(model, self.examples.signature.structure, self._types if half_io else None)

    @property
    def _types(self) -> list[torch.dtype]:
        return [spec.dtype for spec in self.examples.signature.tensors]

    def _torch_compile(self) -> BuiltVariant:
        model = self._private_copy()
        built = BuiltVariant(self._repeatable(torch.compile(model, dynamic=False), model))
        with quiet():
            self.examples.calls[-1].clone().run(built.function)
        return built

    def _torch_tensorrt(self, fp16: bool) -> BuiltVariant:
        if self.device.type != "cuda":
            raise EngineError("Torch-TensorRT needs a GPU")
        adapt = functools.partial(_flat, convert=to_half if fp16 else torch.clone)
        model, inputs = self._flat_model(self._private_copy()), adapt(self.examples.calls[-1]).args
        with quiet():
            try:
                import torch_tensorrt
            except ImportError as error:
                raise EngineError(f'{error}; run: pip install "porosx[peers]"') from None
            program = torch.export.export(model.half() if fp16 else model, inputs)
            settings = {"use_explicit_typing": True, "use_python_runtime": True, "min_block_size": 1}
            module = torch_tensorrt.dynamo.compile(program, inputs, **settings)
            return BuiltVariant(self._repeatable(module, module), adapt)


class _FlatModel(nn.Module):
    """A model on its call's tensors alone. With `types`, it takes and returns float16 in place of float32."""

    def __init__(self, model: nn.Module, structure: Structure, types: Sequence[torch.dtype] | None) -> None:
        super().__init__()
        self.training = False
        self.model, self.structure, self.types = model, structure, types

    def forward(self, *tensors: torch.Tensor) -> Any:
        if self.types is not None:
            tensors = tuple(tensor.to(dtype) for tensor, dtype in zip(tensors, self.types, strict=True))
        results = flatten(Call.unflatten(tensors, self.structure).run(self.model), (torch.Tensor,))[0]
        return tuple(results if self.types is None else map(to_half, results))


def _flat(call: Call, convert: Callable[[torch.Tensor], torch.Tensor]) -> Call:
    return Call(tuple(map(convert, call.clone().flatten()[0])), {})
