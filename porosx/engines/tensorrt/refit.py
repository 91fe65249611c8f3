"""Refit a plan: translate the segment again, and hand TensorRT's refitter the weights of that network.

A converter may choose its layers by a constant's value. So each refittable weight is named after a digest of
all else in the network, and a plan takes weights only from a network with the same digest.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
import xxhash

from porosx.cuda.driver import gpu_setup
from porosx.engines.tensorrt import library
from porosx.engines.tensorrt.executor import failure
from porosx.engines.tensorrt.layers import MAX_DIMS
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.value import Value
from porosx.errors import EngineError
from porosx.ir.aliasing import as_bytes


def uses_refitter() -> bool:
    """TensorRT-RTX's takes a tenth of a second for each weight, which is several times what a build takes."""
    return not library.is_rtx()


class RefittableNetwork(Network):
    """One that is `hollow` cannot be built, since its weights stay where they are."""

    def __init__(self, trt: ModuleType, definition: Any, long_to_int: bool, *, hollow: bool) -> None:
        super().__init__(trt, definition, long_to_int)
        self._hollow = hollow
        self._settings: list[Any] = []
        self._descriptions: dict[Any, Any] = {}
        self._refittable: dict[Any, torch.Tensor] = {}
        self._readers: dict[Any, int] = {}

    def weights(self, tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
        if tensor is not None and _is_refittable(tensor):
            # TensorRT tells weights apart by their addresses.
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            weights = super().weights(host if self._hollow else host.copy_(tensor))
            self._refittable[weights], values = tensor, None
        else:
            weights = super().weights(tensor, dtype)
            values = weights.size and xxhash.xxh3_64_hexdigest(as_bytes(self._weights[-1]).numpy().data)
        self._descriptions[weights] = (weights.dtype.name, weights.size, values)
        return weights

    def layer(self, kind: str, *args: Any, inputs: dict[int, Value] | None = None, **attributes: Any) -> Any:
        layer = super().layer(kind, *args, inputs=inputs, **attributes)
        self._settings.append([kind, *attributes, self._describe([*args, *attributes.values()])])
        return layer

    def _describe(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return list(map(self._describe, arg))
        if isinstance(arg, self.trt.Weights):
            self._readers[arg] = self.definition.num_layers - 1
            return self._descriptions[arg]
        return None if isinstance(arg, Value | self.trt.ITensor) else arg

    def named_weights(self) -> Iterator[tuple[str, Any, torch.Tensor]]:
        """Each refittable weight that an output depends on: its name, its `Weights` and its values."""
        definition = self.definition
        layers = list(map(definition.get_layer, range(definition.num_layers)))
        inputs = list(map(definition.get_input, range(definition.num_inputs)))
        places = {tensor.name: (-1, index) for index, tensor in enumerate(inputs)}
        for number, layer in enumerate(layers):
            places |= {layer.get_output(index).name: (number, index) for index in range(layer.num_outputs)}
        read = (map(layer.get_input, range(layer.num_inputs)) for layer in layers)
        edges = [[tensor and places[tensor.name] for tensor in tensors] for tensors in read]
        outputs = [places[definition.get_output(index).name] for index in range(definition.num_outputs)]
        digest = xxhash.xxh3_64_hexdigest(repr([self._settings, edges, outputs]).encode())
        live, pending = {-1}, list(outputs)
        while pending:
            if (number := pending.pop()[0]) not in live:
                live.add(number)
                pending += filter(None, edges[number])
        for index, (weights, tensor) in enumerate(self._refittable.items()):
            if self._readers.get(weights) in live:
                yield f"{digest}/{index}", weights, tensor

    def name_weights(self) -> None:
        for name, weights, _ in self.named_weights():
            self.definition.set_weights_name(weights, name)


def _is_refittable(tensor: torch.Tensor) -> bool:
    """Indices and the numbers that converters write are left for TensorRT to fold and to match."""
    least = MAX_DIMS + 1 if tensor.is_cpu else 1
    return tensor.is_floating_point() and tensor.ndim > 0 and tensor.numel() >= least


def refitted(plan: bytes, weights: dict[str, torch.Tensor], net: Network) -> bytes:
    """On the current device. Raises `EngineError`."""
    trt = net.trt
    with gpu_setup, library.collect_errors() as errors:
        runtime = trt.Runtime(library.logger())
        engine = runtime.deserialize_cuda_engine(plan)
        try:
            if engine is None:
                raise failure("load the engine", errors)
            return _refitted(engine, weights, net, errors)
        finally:
            del engine  # Before its runtime.


def _refitted(engine: Any, weights: dict[str, torch.Tensor], net: Network, errors: list[str]) -> bytes:
    trt = net.trt
    if not engine.refittable:
        raise EngineError("they were not built to be refitted")
    refitter = trt.Refitter(engine, library.logger())
    known = set(refitter.get_all_weights())
    if known.isdisjoint(weights):
        raise EngineError("a value that is built into the network has changed")
    if not known.issuperset(weights):
        raise EngineError("TensorRT has built some of the weights in")
    dense = {name: tensor.detach().resolve_neg().contiguous() for name, tensor in weights.items()}
    for name, tensor in dense.items():
        values = trt.Weights(net.trt_type(tensor.dtype), tensor.data_ptr(), tensor.numel())
        place = trt.TensorLocation.HOST if tensor.is_cpu else trt.TensorLocation.DEVICE
        if not refitter.set_named_weights(name, values, place):
            raise failure("take a weight", errors)
    torch.cuda.current_stream().synchronize()
    config = engine.create_serialization_config()
    config.clear_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    if hasattr(trt.SerializationFlag, "INCLUDE_REFIT"):
        config.set_flag(trt.SerializationFlag.INCLUDE_REFIT)
    if not refitter.refit_cuda_engine() or (plan := engine.serialize_with_config(config)) is None:
        raise failure("refit the engine", errors)
    return bytes(plan)
