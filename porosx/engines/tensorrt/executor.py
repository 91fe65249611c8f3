"""Run a TensorRT plan on torch's own tensors and the caller's stream."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from porosx.cuda import driver
from porosx.cuda.driver import gpu_setup
from porosx.engines.base import Executable, Session
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.overlap import Overlap, run_serially
from porosx.errors import EngineError, OutOfProfileError
from porosx.utils.compat import current_device, is_capturing, raw_stream

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}
_ALIGNMENT = 256


def failure(what: str, messages: Sequence[str]) -> Exception:
    text = f"TensorRT could not {what}: {'; '.join(messages[:2]) or 'it gave no reason'}"
    return (
        torch.OutOfMemoryError(text) if "outofmemory" in text.lower().replace(" ", "") else EngineError(text)
    )


class TensorRTExecutable(Executable):
    """A deserialised engine. Inputs and outputs are bound in the engine's own order."""

    capturable = True

    def __init__(self, plan: bytes, device: torch.device, kernel_cache: bytes | None = None) -> None:
        trt = library.load()
        self.device = device
        self.spare: deque[tuple[Any, torch.cuda.Event]] = deque(maxlen=1)
        """The context of a session that has ended, and the end of its work. A new one costs much memory."""
        with gpu_setup, torch.cuda.device(device), library.collect_errors() as errors:
            runtime = trt.Runtime(library.logger())
            with library.collect_errors(strays=False) as own:
                self.engine = runtime.deserialize_cuda_engine(plan)
            if self.engine is None or own:
                raise failure("load the engine", errors)
            self._config, self._kernels = self._configure(trt, kernel_cache)
        self._runtime = runtime  # Set last, so that it is released after the engine.
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.dtypes = {name: _DTYPES[self.engine.get_tensor_dtype(name).name] for name in names}
        self.shape_inputs = {name for name in self.inputs if self.engine.is_shape_inference_io(name)}
        self.ranges = {name: self._range(name) for name in self.inputs}
        self.overlap = Overlap(device, self.engine.name)
        self.scratch_bytes = self.engine.device_memory_size_v2

    def _configure(self, trt: Any, kernel_cache: bytes | None) -> tuple[Any, Any]:
        """TensorRT-RTX compiles kernels for each context, unless they share a cache."""
        managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not hasattr(trt, "IRuntimeCache"):
            return managed, None
        config = self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(managed)
        # Lazy specialisation swaps kernels in the background, after they were verified and captured.
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.NONE
        )
        kernels = config.create_runtime_cache()
        if kernel_cache and not kernels.deserialize(kernel_cache):
            kernels.reset()
        config.set_runtime_cache(kernels)
        return config, kernels

    def _range(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        shape = tuple(self.engine.get_tensor_shape(name))
        if -1 not in shape:
            return shape, shape
        low, _, high = self.engine.get_tensor_profile_shape(name, 0)
        return tuple(low), tuple(high)

    def session(self, scratch: torch.Tensor | None = None) -> _Session:
        with (
            gpu_setup,
            torch.cuda.device(self.device),
            library.collect_errors() as errors,
            library.collect_errors(strays=False) as own,
        ):
            if self.spare:
                context, done = self.spare.pop()
                done.synchronize()
            else:
                context = self.engine.create_execution_context(self._config)
        if context is None or own:
            raise failure("create an execution context", errors)
        return _Session(self, context, scratch)

    def prepared_session(self, scratch: torch.Tensor | None, shapes: Sequence[torch.Size]) -> Session:
        session = self.session(scratch)
        with gpu_setup, contextlib.suppress(OutOfProfileError):  # A call will raise it again.
            session.prepare(shapes)
        return session

    def release_idle(self) -> None:
        with gpu_setup:
            while self.spare:
                self.spare[-1][1].synchronize()
                self.spare.pop()

    def whole_plan(self, plan: bytes) -> bytes:
        return bytes(plan)  # A refit gives TensorRT's own buffer.

    def kernel_cache(self) -> bytes | None:
        with gpu_setup:
            return None if self._kernels is None else bytes(self._kernels.serialize())


class _Session:
    def __init__(self, executable: TensorRTExecutable, context: Any, scratch: torch.Tensor | None) -> None:
        self._context = context
        self._executable = executable  # Set after the context, so that it is released after it.
        self._scratch = scratch
        self._input_shapes: list[Any] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        self._done = torch.cuda.Event()
        # TensorRT refuses a null address, which is what an empty tensor has.
        self._dummy = torch.empty(1, dtype=torch.uint8, device=executable.device)

    def __del__(self) -> None:
        # Whoever recorded a graph from this session has waited for its last launch.
        self._executable.spare.append((self._context, self._done))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # TensorRT-RTX fails now and then when another thread launches, or makes a context, meanwhile.
        # Only the launches take turns: the kernels still overlap, and a graph's replay does not come here.
        with gpu_setup:
            return self._run(inputs, self._launch)

    def prepare(self, shapes: Sequence[torch.Size]) -> None:
        """One run on zeros, in memory of its own."""
        executable = self._executable
        pairs = zip(executable.inputs, shapes, strict=True)
        zeros = [
            torch.zeros(shape, dtype=executable.dtypes[name], device=executable.device)
            for name, shape in pairs
        ]

        def launch(outputs: list[torch.Tensor], reshaped: bool) -> None:
            self._enqueue_on_side_stream()
            torch.cuda.current_stream().synchronize()

        _held = self._set_memory(None)
        self._run(zeros, launch)
        self._input_shapes = None  # The first real call is still to be tested for races.

    def _run(
        self, inputs: Sequence[torch.Tensor], launch: Callable[[list[torch.Tensor], bool], None]
    ) -> list[torch.Tensor]:
        executable, context, device = self._executable, self._context, self._executable.device
        inputs = [self._dense(name, tensor) for name, tensor in zip(executable.inputs, inputs, strict=True)]
        for name, tensor in zip(executable.inputs, inputs, strict=True):
            context.set_tensor_address(name, tensor.data_ptr() or self._dummy.data_ptr())
        shapes = [tensor.shape for tensor in inputs]
        reshaped = shapes != self._input_shapes or bool(executable.shape_inputs)
        if reshaped:
            self._set_shapes(shapes)
        outputs = []
        for name, shape in zip(executable.outputs, self._output_shapes, strict=True):
            outputs.append(torch.empty(shape, dtype=executable.dtypes[name], device=device))
            context.set_tensor_address(name, outputs[-1].data_ptr() or self._dummy.data_ptr())
        if any(output.numel() for output in outputs):
            with torch.cuda.device(device):
                launch(outputs, reshaped)
        return outputs

    def _dense(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        executable = self._executable
        if name in executable.shape_inputs:
            return tensor.to("cpu", executable.dtypes[name]).contiguous()
        if tensor.dtype != executable.dtypes[name]:
            raise EngineError(
                f"{name} is {tensor.dtype}, and the engine was built for {executable.dtypes[name]}"
            )
        tensor = tensor.to(executable.device).resolve_neg().contiguous()
        return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor

    def _set_shapes(self, shapes: list[Any]) -> None:
        executable, context = self._executable, self._context
        self._input_shapes = None
        with library.collect_errors(strays=False) as errors:
            for name, shape in zip(executable.inputs, shapes, strict=True):
                low, high = executable.ranges[name]
                inside = len(shape) == len(low) and all(
                    a <= n <= b for a, n, b in zip(low, shape, high, strict=True)
                )
                if not inside or (low != high and not context.set_input_shape(name, tuple(shape))):
                    raise OutOfProfileError(f"{name} is {list(shape)}, outside {list(low)} to {list(high)}")
            found = [context.get_tensor_shape(name) for name in executable.outputs]
        # An invalid shape has a negative length, which `len` would refuse.
        if errors or any(shape.__len__() < 0 or any(size < 0 for size in shape) for shape in found):
            raise OutOfProfileError(
                str(failure(f"use the shapes {[list(shape) for shape in shapes]}", errors))
            )
        self._input_shapes, self._output_shapes = shapes, [tuple(shape) for shape in found]

    def _set_memory(self, scratch: torch.Tensor | None) -> torch.Tensor:
        executable = self._executable
        if scratch is None:
            scratch = torch.empty(executable.scratch_bytes, dtype=torch.uint8, device=executable.device)
        if executable.scratch_bytes:
            self._context.set_device_memory(scratch.data_ptr(), scratch.numel())
        return scratch

    def _launch(self, outputs: list[torch.Tensor], reshaped: bool) -> None:
        executable, scratch = self._executable, self._set_memory(self._scratch)
        capturing = is_capturing()
        if not executable.overlap.serial or (reshaped and not capturing):  # A new shape cannot be recorded.
            self._enqueue_on_side_stream()
        if reshaped and not capturing:
            executable.overlap.test(self._enqueue, tuple(self._input_shapes or ()), scratch, outputs)
        if executable.overlap.serial:
            run_serially(self._enqueue)
        if not capturing:
            self._done.record()

    def _enqueue_on_side_stream(self) -> None:
        """On the default stream TensorRT would synchronise."""
        caller = torch.cuda.current_stream()
        if caller.cuda_stream:
            return self._enqueue()
        side = driver.default_side_stream(caller.device.index)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                return self._enqueue()
        finally:
            caller.wait_stream(side)

    def _enqueue(self) -> None:
        with library.collect_errors(strays=False) as errors:
            # It may return true after logging that a kernel could not be compiled, and leave zeros.
            if not self._context.execute_async_v3(raw_stream(current_device())) or errors:
                raise failure("run the engine", errors)
