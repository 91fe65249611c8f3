"""The base class of `Network`: raw layers, constants, types and sizes."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import fx

from porosx.calls.signature import dtype_name
from porosx.cuda.hosting import on_host
from porosx.engines.tensorrt.precision import MatmulPrecision
from porosx.engines.tensorrt.value import Operand, Value
from porosx.errors import EngineError

MAX_DIMS = 8
TYPES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int64: "INT64",
    torch.int32: "INT32",
    torch.bool: "BOOL",
}
"""The types that TensorRT computes in."""
_STORED = {**TYPES, torch.uint8: "UINT8"}
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class NetworkBase:
    """A TensorRT network under construction."""

    node: fx.Node
    """The node being converted."""
    precision = MatmulPrecision()
    allows_tf32 = False

    def __init__(self, trt: ModuleType, definition: Any, long_to_int: bool = False) -> None:
        self.trt = trt
        """The `tensorrt` or `tensorrt_rtx` module."""
        self.definition = definition
        """TensorRT's `INetworkDefinition`."""
        self.long_to_int = long_to_int
        self._types = {dtype: getattr(trt.DataType, name) for dtype, name in _STORED.items()}
        self._dtypes = {kind: dtype for dtype, kind in self._types.items()}
        self._weights: list[torch.Tensor] = []
        self._symbols: dict[Any, Value] = {}

    @property
    def result(self) -> Any:
        """The fake result of the node being converted, with PyTorch's dtype and shape."""
        return self.node.meta["val"]

    def layer(self, kind: str, *args: Any, inputs: dict[int, Value] | None = None, **attributes: Any) -> Any:
        """The layer `add_<kind>(*args)`, with more inputs by their index, and with attributes set."""
        layer = getattr(self.definition, f"add_{kind}")(*map(_unwrap, args))
        if layer is None:
            raise EngineError(f"TensorRT refused a {kind} layer")
        layer.name = f"/{self.node.name}/{kind}_{self.definition.num_layers}"
        for index, value in (inputs or {}).items():
            layer.set_input(index, value.tensor)
        for name, attribute in attributes.items():
            setattr(layer, name, attribute)
        return layer

    def add(self, kind: str, *args: Any, inputs: dict[int, Value] | None = None, **attributes: Any) -> Value:
        """The first output of a new `layer`."""
        return self.wrap(self.layer(kind, *args, inputs=inputs, **attributes).get_output(0))

    def wrap(self, tensor: Any) -> Value:
        """An `ITensor` as a `Value`."""
        shape = tensor.shape
        if shape.__len__() < 0:  # How TensorRT marks a layer whose inputs do not fit it.
            raise EngineError("TensorRT could not work out the shape of a layer")
        return Value(self, tensor, self._dtypes[tensor.dtype], [n if n >= 0 else None for n in shape])

    def narrowed(self, dtype: torch.dtype) -> torch.dtype:
        """The type that stands for `dtype` inside this network."""
        return torch.int32 if self.long_to_int and dtype == torch.int64 else dtype

    def trt_type(self, dtype: torch.dtype) -> Any:
        if dtype not in self._types:
            raise EngineError(f"TensorRT has no {dtype_name(dtype)}")
        return self._types[dtype]

    def weights(self, tensor: torch.Tensor | None, dtype: torch.dtype = torch.float32) -> Any:
        """A tensor as TensorRT's `Weights`, which are empty, of type `dtype`, for None."""
        if tensor is None or tensor.numel() == 0:
            return self.trt.Weights(self.trt_type(dtype if tensor is None else tensor.dtype))
        tensor = on_host(tensor.detach().resolve_neg().contiguous())
        self._weights.append(tensor)  # TensorRT keeps only the address.
        return self.trt.Weights(self.trt_type(tensor.dtype), tensor.data_ptr(), tensor.numel())

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor, a number or a nested list as a constant. Python's floats become float32 by default."""
        if not isinstance(data, torch.Tensor):
            exact = _NUMBERS.get(type(data))
            dtype = dtype or (torch.float32 if exact == torch.float64 else None)
            data = torch.tensor(data, dtype=exact, device="cpu")
        dtype = self.narrowed(dtype or data.dtype)
        converted = data.detach().to(dtype)
        narrowing = self.long_to_int and (data.dtype, dtype) == (torch.int64, torch.int32)
        if narrowing and not torch.equal(converted.long(), data):
            raise EngineError("a constant does not fit in int32, and long_to_int is set")
        return Value(self, converted, dtype, converted.shape)

    def constant_tensor(self, tensor: torch.Tensor) -> Any:
        return self.layer("constant", tuple(tensor.shape), self.weights(tensor)).get_output(0)

    def cast(self, x: Operand, dtype: torch.dtype) -> Value:
        """A `Value` or a number in another type."""
        if not isinstance(x, Value):
            return _as_number(self.constant(x, dtype), True)
        dtype = self.narrowed(dtype)
        if x.dtype == dtype:
            return x
        if x.constant is not None:
            return _as_number(self.constant(x.constant, dtype), x.is_number)
        if x.dtype == torch.uint8 and dtype not in (torch.float32, torch.float16):
            return self.add("cast", x, self.trt_type(torch.float32)).to(dtype)
        return self.like(x, self.add("cast", x, self.trt_type(dtype)))

    def like(self, x: Value, result: Value) -> Value:
        """`result`, told that it has the shape of `x`, and is a number if `x` is."""
        result.sizes, result.symbols, result.is_number = list(x.sizes), x.symbols, x.is_number
        return result

    def result_type(self, *operands: Operand) -> torch.dtype:
        """PyTorch's type promotion: 0-d tensors, and then numbers, count only if of a higher kind."""
        ranks: tuple[list[torch.dtype], ...] = ([], [], [])
        for x in operands:
            if isinstance(x, Value):
                ranks[2 if x.is_number else 0 if x.ndim else 1].append(x.dtype)
            else:
                ranks[2].append(torch.float32 if isinstance(x, float) else _NUMBERS[type(x)])
        result, *weaker = (functools.reduce(torch.promote_types, rank) for rank in ranks if rank)
        for dtype in weaker:
            result = dtype if _kind(dtype) > _kind(result) else result
        return self.narrowed(result)

    def promote(self, *operands: Operand) -> list[Value]:
        """The operands as `Value`s of their common type."""
        dtype = self.result_type(*operands)
        return [self.cast(x, dtype) for x in operands]

    def measure(self, x: Value, axis: int) -> Value:
        """A dynamic size of `x`. Use `x.size` or `x.shape`, which remember it."""
        symbol = x.symbols[axis] if x.symbols else None
        if symbol in self._symbols:
            return self._symbols[symbol]
        size = self.add("gather", self.add("shape", x), self.constant(axis, torch.int32), 0)
        size = _as_number(size.to(torch.int64), True)
        if symbol is not None:
            self._symbols[symbol] = size
        return size


def _unwrap(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [_unwrap(item) for item in arg]
    return arg.tensor if isinstance(arg, Value) else arg


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _as_number(value: Value, is_number: bool) -> Value:
    value.is_number = is_number
    return value
