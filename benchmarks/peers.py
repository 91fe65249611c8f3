"""The other ways to run a model on a GPU, each set up as well as it can be.

A peer is given the model already in half precision, and inputs already in the type and layout that it
likes best. Like porosx, it reads a new input on each call and returns outputs that the caller owns.
"""

from __future__ import annotations

import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn

from benchmarks.accuracy import tensors

Arguments = tuple[Tensor, ...]
Function = Callable[..., Any]


class Flat(nn.Module):
    """`model`, returning a plain tuple of tensors, which every exporter understands."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, *arguments: Tensor) -> Arguments:
        return tuple(tensors(self.model(*arguments)))


def channels_last(value: Tensor) -> Tensor:
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return value.contiguous(memory_format=layouts[value.ndim]) if value.ndim in layouts else value


class Graphed:
    """`function` as a CUDA graph, captured for the shapes of `example`."""

    def __init__(self, function: Function, example: Arguments) -> None:
        self.function = function
        self.inputs = [value.clone() for value in example]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                function(*self.inputs)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.outputs = tensors(function(*self.inputs))

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        for static, value in zip(self.inputs, arguments, strict=True):
            static.copy_(value)
        self.graph.replay()
        return [value.clone() for value in self.outputs]


def ranges(examples: list[Arguments]) -> list[dict[int, tuple[int, int]]]:
    """For each argument, the least and greatest size of each axis that varies."""
    axes = [zip(*(value.shape for value in column), strict=True) for column in zip(*examples, strict=True)]
    return [{i: (min(n), max(n)) for i, n in enumerate(sizes) if min(n) < max(n)} for sizes in axes]


def export(model: nn.Module, examples: list[Arguments]) -> torch.export.ExportedProgram:
    shapes = [
        {axis: torch.export.Dim.DYNAMIC(min=low, max=high) for axis, (low, high) in each.items()}
        for each in ranges(examples)
    ]
    return torch.export.export(Flat(model), examples[-1], dynamic_shapes=(tuple(shapes),))


def _profiles(examples: list[Arguments]) -> list[tuple[list[int], list[int], list[int]]]:
    """Each argument's smallest, optimal and largest shape."""
    shapes = [torch.tensor([value.shape for value in column]) for column in zip(*examples, strict=True)]
    return [(each.amin(0).tolist(), each[-1].tolist(), each.amax(0).tolist()) for each in shapes]


def inductor(model: nn.Module, examples: list[Arguments], mode: str | None = None) -> Function:
    torch._inductor.config.freezing = True
    for value, axes in zip(examples[-1], ranges(examples), strict=True):
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(value, axis)
    compiled = torch.compile(Flat(model), mode=mode)
    compiled(*examples[-1])
    return Graphed(compiled, examples[-1])


def torch_tensorrt(model: nn.Module, examples: list[Arguments]) -> Function:
    import torch_tensorrt as peer

    inputs = [
        peer.Input(min_shape=low, opt_shape=best, max_shape=high, dtype=value.dtype) if low != high else value
        for value, (low, best, high) in zip(examples[-1], _profiles(examples), strict=True)
    ]
    return peer.dynamo.compile(
        export(model, examples), arg_inputs=inputs, use_explicit_typing=True, use_python_runtime=True
    )


@contextmanager
def torch_tensorrt_graphs(compiled: Function) -> Iterator[Function]:
    import torch_tensorrt as peer

    with peer.runtime.enable_cudagraphs(compiled) as graphed:
        yield graphed


def tensorrt() -> Any:
    name = "tensorrt_rtx" if importlib.util.find_spec("tensorrt_rtx") else "tensorrt"
    return importlib.import_module(name)


def build_from_onnx(model: nn.Module, examples: list[Arguments], logger: Any) -> Any:
    trt = tensorrt()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(export(model, examples), (), path, opset_version=18, verbose=False)
        if not parser.parse_from_file(path):
            raise RuntimeError(f"TensorRT's parser refused the file: {parser.get_error(0).desc()}")
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        for index, shapes in enumerate(_profiles(examples)):
            profile.set_shape(network.get_input(index).name, *shapes)
        config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT could not build the parsed network")
    return plan


class ParsedEngine:
    """The model exported to ONNX and built by TensorRT's own parser."""

    def __init__(self, model: nn.Module, examples: list[Arguments]) -> None:
        trt = tensorrt()
        self.logger = trt.Logger(trt.Logger.WARNING)
        plan = build_from_onnx(model, examples, self.logger)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine(plan)
        self.context = self._specialised_context(trt)
        if self.context is None:
            raise RuntimeError("TensorRT could not create an execution context")
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        dtypes = {trt.float16: torch.float16, trt.float32: torch.float32}
        self.outputs = {n: dtypes[self.engine.get_tensor_dtype(n)] for n in names if n not in self.inputs}

    def _specialised_context(self, trt: Any) -> Any:
        if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            return self.engine.create_execution_context()
        # Otherwise a CUDA graph would keep the generic kernels that TensorRT-RTX starts with.
        self.config = self.engine.create_runtime_config()
        strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = strategy
        return self.engine.create_execution_context(self.config)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        for name, value in zip(self.inputs, arguments, strict=True):
            self.context.set_input_shape(name, tuple(value.shape))
            self.context.set_tensor_address(name, value.data_ptr())
        results = []
        for name, dtype in self.outputs.items():
            results.append(
                torch.empty(tuple(self.context.get_tensor_shape(name)), dtype=dtype, device="cuda")
            )
            self.context.set_tensor_address(name, results[-1].data_ptr())
        if not self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT could not run the engine")
        return results


def onnx_runtime(model: nn.Module, example: Arguments) -> Function:
    """The model exported by hand and run on the CPU, with ONNX Runtime's default settings."""
    import onnxruntime

    program = torch.onnx.export(Flat(model), example, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]

    def run(*arguments: Tensor) -> list[Tensor]:
        feed = {name: value.numpy() for name, value in zip(names, arguments, strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run
