"""Translate a segment into a TensorRT network, by calling each node's converter."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import dtype_name
from porosx.engines.tensorrt import registry, sizes
from porosx.engines.tensorrt.network import Network
from porosx.engines.tensorrt.value import Value
from porosx.errors import EngineError, summary

_MOVES = ("SHUFFLE", "SQUEEZE", "UNSQUEEZE", "SLICE", "CONCATENATION")


def translate(segment: fx.GraphModule, net: Network, errors: Sequence[str]) -> None:
    """Fill an empty network. `errors` is where TensorRT's messages arrive meanwhile."""
    values: dict[fx.Node, Any] = {}
    for node in segment.graph.nodes:
        net.node = node
        try:
            values[node] = _translate(net, node, values)
        except Exception as error:
            cause = errors[0] if errors else summary(error)
            raise EngineError(f"TensorRT cannot convert {describe(node)}: {cause}") from error


def describe(node: fx.Node) -> str:
    origin = ir.origin(node)
    name = ir.op_name(node) if node.op == "call_function" else node.name
    return f"{name} in {origin.module}" if origin and origin.module else name


def _translate(net: Network, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    if node.op == "placeholder":
        return _input(net, node.meta["val"])
    if node.op == "get_attr":
        return net.constant(ir.attribute(node))
    args: Any = fx.node.map_arg(node.args, values.__getitem__)
    if node.op == "output":
        return _outputs(net, args[0], ir.value(node.args[0]))
    if ir.is_getitem(node):
        return args[0][args[1]]
    if ir.is_scalar(node):
        return sizes.compute(net, node, values)
    if all(0 in _static_sizes(tensor) and ir.is_static(tensor) for tensor in ir.tensors(node)):
        return _empty(net, net.result)
    converter = registry.find(node.target)
    if converter is None:
        raise EngineError("it has no converter")
    arguments = {name: _resolve(argument, values) for name, argument in ir.arguments(node).items()}
    return _checked(net, converter(net, arguments), net.result)


def _resolve(argument: Any, values: dict[fx.Node, Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_resolve(item, values) for item in argument]
    return values[argument] if isinstance(argument, fx.Node) else argument


def _static_sizes(fake: torch.Tensor) -> list[Any]:
    return [sizes.static_number(size) for size in fake.shape]


def _symbols(fake: torch.Tensor) -> list[Any]:
    return [size.node.expr if isinstance(size, torch.SymInt) else None for size in fake.shape]


def _input(net: Network, fake: torch.Tensor) -> Value:
    shape = [-1 if size is None else size for size in _static_sizes(fake)]
    tensor = net.definition.add_input(f"input_{net.definition.num_inputs}", net.trt_type(fake.dtype), shape)
    value = net.wrap(tensor)
    value.symbols = _symbols(fake)
    for axis, symbol in enumerate(value.symbols):
        if shape[axis] == -1:
            tensor.set_dimension_name(axis, str(symbol))
            value.size(axis)  # Sizes that are read from the inputs keep no other layer alive.
    return value.to(fake.dtype)


def _outputs(net: Network, values: Sequence[Value], fakes: Sequence[torch.Tensor]) -> None:
    """Each output needs a layer of its own.

    TensorRT-RTX drops moves that cancel, as in `cat(x.chunk(2))`, and then never writes the output.
    """
    layers = map(net.definition.get_layer, range(net.definition.num_layers))
    moved = {layer.get_output(0).name for layer in layers if layer.type.name in _MOVES}
    for index, (value, fake) in enumerate(zip(values, fakes, strict=True)):
        tensor = value.tensor
        shared = tensor.is_network_input or tensor.is_network_output or value.constant is not None
        if shared or tensor.name in moved or value.dtype != fake.dtype:
            tensor = net.layer("cast", value, net.trt_type(fake.dtype)).get_output(0)
        tensor.name = f"output_{index}"
        net.definition.mark_output(tensor)


def _empty(net: Network, fake: Any) -> Any:
    if isinstance(fake, list | tuple):
        return [_empty(net, item) for item in fake]
    return (
        None
        if fake is None
        else net.constant(torch.empty(_static_sizes(fake), dtype=fake.dtype, device="cpu"))
    )


def _checked(net: Network, value: Any, fake: Any) -> Any:
    """A converter's result, held to what PyTorch says of it, and told the sizes that PyTorch knows."""
    if isinstance(fake, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(fake):
            raise EngineError(f"its converter returned {value!r}, and the op has {len(fake)} results")
        pairs = zip(value, fake, strict=True)
        return [None if one is None else _checked(net, one, expected) for one, expected in pairs]
    if not isinstance(value, Value):
        raise EngineError(f"its converter returned {value!r}, not a Value")
    if value.dtype == torch.int64:
        value = value.to(torch.int64)  # Some layers give int64 even under long_to_int.
    expected = _static_sizes(fake)
    fits = value.ndim == fake.ndim and all(
        not isinstance(found, int) or size in (found, None)
        for found, size in zip(value.sizes, expected, strict=True)
    )
    if not fits or value.dtype != net.narrowed(fake.dtype):
        raise EngineError(
            f"its converter returned {value!r}, and PyTorch gives {dtype_name(fake.dtype)}{list(fake.shape)}"
        )
    if value.constant is None:
        value = _with_static_sizes(net, value, expected)
    result = copy.copy(value)  # The converter may have returned one of its arguments.
    result.is_number, result.symbols = False, _symbols(fake)
    result.sizes = [size if isinstance(size, int) else None for size in value.sizes]
    return result


def _with_static_sizes(net: Network, value: Value, expected: Sequence[int | None]) -> Value:
    """Layers such as convolutions need to see the static sizes, which TensorRT cannot always infer."""
    if all(size is None or found >= 0 for size, found in zip(expected, value.tensor.shape, strict=True)):
        value.sizes = [
            found if size is None else size for size, found in zip(expected, value.sizes, strict=True)
        ]
        return value
    shape = [value.size(axis) if size is None else size for axis, size in enumerate(expected)]
    return net.reshape(net.wrap(value.tensor), shape)
