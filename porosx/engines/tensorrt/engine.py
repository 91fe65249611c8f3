"""The TensorRT engine."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import ShapeRange
from porosx.cuda.hardware import Capability, capability, driver_version, has_tf32, old_driver
from porosx.engines.base import Engine, Executable
from porosx.engines.onnx import plans
from porosx.engines.tensorrt import hardware, library, onnx_parser, overlap, registry, slow_cases, support
from porosx.engines.tensorrt.executor import TensorRTExecutable
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.precision import PARTIAL_SUM, MatmulPrecision
from porosx.engines.tensorrt.refit import RefittableNetwork, refitted, uses_refitter
from porosx.engines.tensorrt.sizes import static_number
from porosx.engines.tensorrt.timing_cache import timing_cache
from porosx.engines.tensorrt.translate import describe, translate
from porosx.engines.tensorrt.value import HALVES
from porosx.errors import EngineError
from porosx.ir.aliasing import as_bytes
from porosx.process import awaited

_trials: dict[Capability, str | None] = {}


class TensorRTEngine(Engine):
    """Builds with `tensorrt` or `tensorrt_rtx`. The latter builds, but cannot run, without a GPU."""

    name = "tensorrt"
    suffix = ".plan"
    devices = ("cuda",)
    backup = "triton"
    speed_passes = reads_onnx = refittable = builds_aside = True
    _precision = MatmulPrecision()

    def unavailable(self) -> str | None:
        if self.device.type != "cuda":
            return f"TensorRT runs on NVIDIA GPUs, not on {self.device}"
        if not torch.cuda.is_available():
            return "TensorRT needs an NVIDIA GPU, and PyTorch finds none"
        card = torch.cuda.get_device_capability(self.device)
        if reason := hardware.card_reason(card):
            return reason
        try:
            trt = library.load()
            needed = (library.cuda_major(trt.__name__) or 12, 0)
            if reason := old_driver(driver_version(), needed, f"this {trt.__name__}"):
                return f"{reason}. Update the driver, or install the extra for CUDA 12"
        except EngineError as error:
            return str(error)
        if not hardware.is_doubtful(card, rtx=library.is_rtx(), version=trt.__version__):
            return None
        if card not in _trials:
            _trials[card] = self._trial()
        return _trials[card]

    def _trial(self) -> str | None:
        """Why the smallest engine does not build and run."""

        def fill(definition: Any, errors: list[str]) -> dict[str, ShapeRange]:
            trt = library.load()
            x = definition.add_input("x", trt.float32, (4,))
            definition.mark_output(definition.add_activation(x, trt.ActivationType.RELU).get_output(0))
            return {}

        try:
            x = torch.ones(4, dtype=torch.float32, device=self.device)
            self.load(self._build_network(fill, _first)).session()([x])[0].cpu()
        except EngineError as error:
            return f"NVIDIA does not list this GPU for {self.version()}, and it fails: {error}"
        return None

    def version(self) -> str:
        trt = library.load()
        if not self._has_gpu():
            return f"{trt.__name__} {trt.__version__}"
        gpu = torch.cuda.get_device_properties(self.device)
        return f"{trt.__name__} {trt.__version__} on {gpu.name} (sm_{gpu.major}{gpu.minor})"

    def supports(self, node: fx.Node) -> str | None:
        return support.reason(node, self.options, self.device)

    def build(self, segment: fx.GraphModule) -> bytes:
        return bytes(self._build(segment, refittable=False))

    def rebuild(self, plan: bytes, segment: fx.GraphModule) -> bytes:
        if uses_refitter() and not _has_users_converter(segment):
            with contextlib.suppress(EngineError):  # Some layers need weights that are built in.
                return bytes(self._build(segment, refittable=True))
        return self.build(segment)

    def refit(self, plan: bytes, old: fx.GraphModule, new: fx.GraphModule) -> bytes:
        pairs = zip(ir.constants(old), ir.constants(new), strict=True)
        if all(torch.equal(as_bytes(before).to(after.device), as_bytes(after)) for before, after in pairs):
            return plan
        if not uses_refitter():  # A copy of the plan would take a tenth of the refit.
            return self._build(new, refittable=False)
        if _has_users_converter(new):
            raise EngineError("a converter that you registered may build weights in")
        trt = library.load()
        with torch.cuda.device(self.device), library.collect_errors() as errors:
            builder = trt.Builder(library.logger())
            net = RefittableNetwork(trt, _new_network(builder), self.options.long_to_int, hollow=True)
            self._translate(new, net, errors)
            return refitted(plan, {name: tensor for name, _, tensor in net.named_weights()}, net)

    def describe_refit(self) -> str:
        if uses_refitter():
            return super().describe_refit()
        return "were rebuilt on their compiled kernels, which TensorRT-RTX does faster than it refits"

    def _translate(self, segment: fx.GraphModule, net: Network, errors: list[str]) -> None:
        net.precision, net.allows_tf32 = self._precision, self._uses_tf32()
        translate(segment, net, errors)

    def _build(self, segment: fx.GraphModule, *, refittable: bool) -> Any:
        net = None

        def fill(definition: Any, errors: list[str]) -> dict[str, ShapeRange]:
            nonlocal net  # It owns the weights, which must outlive the build.
            given = (library.load(), definition, self.options.long_to_int)
            net = RefittableNetwork(*given, hollow=False) if refittable else Network(*given)
            ranges = _ranges(segment)
            self._translate(segment, net, errors)
            if isinstance(net, RefittableNetwork):
                net.name_weights()
            return ranges

        # Built for this card alone, TensorRT-RTX runs long attention at a third of the speed.
        portable = any(map(slow_cases.is_long_attention, ir.calls(segment)))
        return self._build_network(fill, lambda errors: _build_failure(segment, errors), portable, refittable)

    def build_onnx(self, model: bytes, ranges: dict[str, ShapeRange]) -> bytes:
        parsers = []

        def fill(definition: Any, errors: list[str]) -> dict[str, ShapeRange]:
            parsers.append(onnx_parser.parse(definition, readable))
            return ranges

        with plans.opened(model) as readable:
            plan = self._build_network(fill, lambda errors: f"TensorRT cannot build it: {_first(errors)}")
        return bytes(plan)

    def parse_onnx(self, model: Callable[[], bytes]) -> str | None:
        if self.unavailable() and not library.is_rtx():
            return "TensorRT does not work here, so its parser has not seen the model"
        builder = library.load().Builder(library.logger())
        with plans.opened(model()) as readable:
            onnx_parser.parse(_new_network(builder), readable)
        return None

    def forces_tf32(self) -> str | None:
        return "TensorRT-RTX" if library.is_rtx() and has_tf32(capability(self.device)) else None

    def far_slower(self, nodes: Sequence[fx.Node]) -> str | None:
        return slow_cases.reason(nodes, capability(self.device)) if library.is_rtx() else None

    def recompiles(self, nodes: Sequence[fx.Node]) -> bool:
        """TensorRT-RTX chooses and compiles some kernels only when it sees a shape."""
        return library.is_rtx() and not all(ir.is_static(one) for node in nodes for one in ir.tensors(node))

    def fingerprint(self) -> str:
        return registry.fingerprint()

    def more_exact(self, segment: fx.GraphModule) -> Iterator[Engine]:
        products = list(filter(ir.is_product, ir.calls(segment)))
        dtypes = {t.dtype for node in products for t in ir.tensors(node)}
        halves, long = not dtypes.isdisjoint(HALVES), any(map(_is_long_convolution, products))
        if halves or (torch.float32 in dtypes and self._uses_tf32()):
            for precision in self._precision.higher(halves=halves, long_convolutions=long):
                precise = copy.copy(self)
                precise._precision, precise.care = precision, str(precision)
                yield precise

    def _build_network(
        self,
        fill: Callable[[Any, list[str]], dict[str, ShapeRange]],
        explain: Callable[[list[str]], str],
        portable: bool = False,
        refittable: bool = False,
    ) -> Any:
        """The plan of any network, with this engine's options, as a buffer in TensorRT's own memory.

        `fill(definition, errors)` adds the layers, and returns the range of each dynamic input by its name.
        `explain(errors)` words a failure from TensorRT's messages.
        """
        trt = library.load()
        on_device = torch.cuda.device(self.device) if self._has_gpu() else contextlib.nullcontext()
        with on_device, library.collect_errors() as errors:
            try:
                builder = trt.Builder(library.logger())
            except TypeError as error:  # How the bindings report a constructor that failed.
                raise EngineError(f"TensorRT cannot start: {errors[0] if errors else error}") from error
            definition = _new_network(builder)
            config = self._config(trt, builder, portable)
            if refittable:
                config.set_flag(trt.BuilderFlag.REFIT)
            errors.clear()
            if ranges := fill(definition, errors):
                profile = builder.create_optimization_profile()
                for name, shapes in ranges.items():
                    profile.set_shape(name, *shapes)
                config.add_optimization_profile(profile)
            rtx = library.is_rtx()
            if reason := hardware.network_reason(capability(self.device), definition, rtx=rtx):
                raise EngineError(reason)
            overlap.mark_if_at_risk(trt, definition)
            with timing_cache(config, None if rtx else self.options.cache_dir, self.version()):
                plan = self._wait_for(lambda: builder.build_serialized_network(definition, config))
        if plan is None:
            raise EngineError(explain(errors))
        return plan

    def _wait_for(self, build: Callable[[], Any]) -> Any:
        """Only TensorRT-RTX builds beside other work, since TensorRT times kernels on the GPU."""

        index = torch.cuda.current_device() if self._has_gpu() else -1

        def on_device() -> Any:
            torch.cuda.set_device(index)  # Unlike `torch.cuda.device`, it gives a new thread its context.
            return build()

        return awaited(on_device) if library.is_rtx() else build()

    def load(self, plan: bytes, kernel_cache: bytes | None = None) -> Executable:
        return TensorRTExecutable(plan, self.device, kernel_cache)

    def _uses_tf32(self) -> bool:
        return self.options.use_nvidia_tf32 and has_tf32(capability(self.device))

    def _has_gpu(self) -> bool:
        return self.device.type == "cuda" and torch.cuda.is_available()

    def _config(self, trt: ModuleType, builder: Any, portable: bool) -> Any:
        config = builder.create_builder_config()
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.options.max_workspace_size)
        if not self.options.use_nvidia_tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if self._has_gpu() and not portable and hasattr(config, "set_compute_capability"):
            # TensorRT-RTX would otherwise build for every card that it knows.
            config.num_compute_capabilities = 1
            config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
        return config


def _new_network(builder: Any) -> Any:
    return builder.create_network(1 << int(library.load().NetworkDefinitionCreationFlag.STRONGLY_TYPED))


def _is_long_convolution(node: fx.Node) -> bool:
    return "conv" in ir.op_name(node) and math.prod(ir.value(node.args[1]).shape[1:]) > PARTIAL_SUM


def _has_users_converter(segment: fx.GraphModule) -> bool:
    return any(registry.is_users(node.target) for node in ir.calls(segment))


def _first(errors: list[str]) -> str:
    return " ".join(errors[0].split()) if errors else "it gave no reason"


def _ranges(segment: fx.GraphModule) -> dict[str, ShapeRange]:
    ranges = {}
    for index, node in enumerate(ir.placeholders(segment)):
        shapes = ir.shape_range(node)
        if shapes is None:
            raise EngineError(f"TensorRT needs a bound on the size of {node.name}, which has none")
        fake = node.meta["val"]
        if not ir.is_static(fake):
            # Tracing may have fixed a size that the range leaves open.
            fixed = [static_number(size) for size in fake.shape]
            ends = (
                tuple(n if size is None else int(size) for n, size in zip(end, fixed, strict=True))
                for end in shapes
            )
            ranges[f"input_{index}"] = ShapeRange(*ends)
    return ranges


def _build_failure(segment: fx.GraphModule, errors: list[str]) -> str:
    """TensorRT's first message, and the op that it is about: layers are named after their nodes."""
    message = _first(errors)
    ops = [node for node in ir.calls(segment) if not ir.is_scalar(node) and not ir.is_getitem(node)]
    named = ops if len(ops) == 1 else [node for node in ops if f"/{node.name}/" in message]
    subject = describe(named[0]) if len(named) == 1 else f"a segment of {len(ops)} ops"
    return f"TensorRT cannot build {subject}: {message}"
