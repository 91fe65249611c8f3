"""Graphs as JSON. Tensors go to a table beside it, and reading runs nothing that the file names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.calls.signature import Range, ShapeRange, dtype_name
from porosx.errors import FileError
from porosx.ir import engine_call
from porosx.ir.arithmetic import ARITHMETIC, number_type
from porosx.ir.fake_evaluator import FakeEvaluator
from porosx.ir.fake_tensors import dense_fake
from porosx.ir.result_cache import ResultCache
from porosx.process import quiet
from porosx.utils.compat import LazyGraphModule, size_oblivious

_FUNCTIONS = {function.__name__: function for function in (*ARITHMETIC, engine_call)}
_NUMBERS = {"bool": False, "int": 0, "float": 0.0}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
Place = Callable[[torch.device], torch.device]


class TensorTable:
    """Distinct tensors, each known by its position."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._positions: dict[int, int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._positions[id(tensor)]

    def add_bytes(self, data: bytes) -> int:
        return self.add(bytes_tensor(data))


def bytes_tensor(data: bytes) -> torch.Tensor:
    """In the same memory, so it must never be written."""
    with quiet():
        return torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def tensor_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def encode_argument(arg: Any, kind: type, reference: Callable[[Any], Any]) -> Any:
    """An op's argument as JSON. `reference` says how to refer to a value, which is of type `kind`."""
    if isinstance(arg, kind):
        return {"node": reference(arg)}
    if isinstance(arg, list | tuple):
        return [encode_argument(item, kind, reference) for item in arg]
    if isinstance(arg, _ENUMS):
        return {"torch": str(arg).removeprefix("torch.")}
    if isinstance(arg, float | complex | torch.device):
        return {type(arg).__name__: str(arg)}
    return arg


def decode_argument(data: Any, resolve: Callable[[Any], Any], place: Place) -> Any:
    match data:
        case list():
            return [decode_argument(item, resolve, place) for item in data]
        case {"node": reference}:
            return resolve(reference)
        case {"torch": name} if isinstance(getattr(torch, name), _ENUMS):
            return getattr(torch, name)
        case {"float": text}:
            return float(text)
        case {"complex": text}:
            return complex(text)
        case {"device": text}:
            return place(torch.device(text))
        case dict():
            raise ValueError(f"{data} is no argument")
    return data


def encode(graph: fx.GraphModule, table: TensorTable) -> list[dict[str, Any]]:
    """One entry for each node."""
    positions = {node: position for position, node in enumerate(graph.graph.nodes)}

    def value(arg: Any) -> Any:
        return encode_argument(arg, fx.Node, positions.__getitem__)

    def entry(node: fx.Node) -> dict[str, Any]:
        if node.op == "placeholder":
            return {"input": _describe_input(node)}
        if node.op == "get_attr":
            tensor = ir.attribute(node)
            return {
                "tensor": table.add(tensor),
                "device": str(node.meta["val"].device),
                "state": not ir.is_constant(node),
            }
        if node.op == "output":
            return {"outputs": value(node.args[0])}
        number = number_type(node)
        optional = {
            "kwargs": {name: value(arg) for name, arg in node.kwargs.items()} or None,
            "number": number and number.__name__,
            "segment": node.meta.get("segment"),
        }
        is_op = isinstance(node.target, ir.OpOverload)
        called = {"op": str(node.target)} if is_op else {"function": ir.op_name(node)}
        return called | {"args": value(node.args)} | {k: v for k, v in optional.items() if v is not None}

    return [entry(node) for node in graph.graph.nodes]


def _describe_input(node: fx.Node) -> dict[str, Any]:
    fake = node.meta["val"]
    shape = [int(size) if str(size).isdigit() else str(size) for size in fake.shape]
    return {
        "dtype": dtype_name(fake.dtype),
        "device": str(fake.device),
        "shape": shape,
        "range": ir.shape_range(node),
    }


def decode(
    entries: Sequence[dict[str, Any]],
    tensors: Sequence[torch.Tensor],
    place: Place,
    *,
    on_host: bool = False,
    lazy: bool = False,
) -> fx.GraphModule:
    """The graph, with fake values on its inputs and constants only. `place` says where a device now is.

    A `lazy` one generates its code only when it is first called.
    """
    graph, fakes = fx.Graph(), FakeEvaluator()
    nodes: list[fx.Node] = []
    constants: dict[str, torch.Tensor] = {}
    symbols: dict[str, Any] = {}

    def value(data: Any) -> Any:
        return decode_argument(data, nodes.__getitem__, place)

    for entry in entries:
        if "input" in entry:
            node = graph.placeholder(f"input_{len(nodes)}")
            node.meta.update(_fake_input(entry["input"], fakes, symbols, place))
        elif "tensor" in entry:
            tensor, device = tensors[entry["tensor"]], place(torch.device(entry["device"]))
            node = graph.get_attr(f"constant_{len(constants)}")
            constants[str(node.target)] = tensor.to("cpu" if on_host else device)
            node.meta.update(
                val=dense_fake(fakes.mode, tensor.shape, tensor.dtype, device), state=entry["state"]
            )
        elif "outputs" in entry:
            node = graph.output(tuple(value(entry["outputs"])))
        else:
            kwargs = {name: value(arg) for name, arg in entry.get("kwargs", {}).items()}
            if not all(name.isidentifier() for name in kwargs):  # They become Python source.
                raise ValueError(f"{list(kwargs)} are no keywords")
            target = find_operator(entry["op"]) if "op" in entry else _FUNCTIONS[entry["function"]]
            node = graph.call_function(target, tuple(value(entry["args"])), kwargs)
            node.meta["val"] = _NUMBERS.get(entry.get("number", ""))
            if "segment" in entry:
                node.meta["segment"] = entry["segment"]
        nodes.append(node)
    module = (LazyGraphModule if lazy else fx.GraphModule)(constants, graph)
    module.meta.update(fake_mode=fakes.mode, fakes=fakes)
    return module


def infer_values(graph: fx.GraphModule) -> None:
    """Give each op of a decoded graph its fake value, which only building an engine needs."""
    fakes: FakeEvaluator = graph.meta["fakes"]
    with quiet(), size_oblivious():
        for node in ir.calls(graph):
            args, kwargs = ir.value(node.args), ir.value(node.kwargs)
            if isinstance(node.target, ir.OpOverload):
                run = functools.partial(fakes.call, node.target, args, kwargs)
                node.meta["val"] = ResultCache(fakes.mode, symbolic=False).call(
                    node.target, args, kwargs, run
                )
            else:
                node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _fake_input(
    data: dict[str, Any], fakes: FakeEvaluator, symbols: dict[str, Any], place: Place
) -> dict[str, Any]:
    """Each distinct expression becomes a symbol. A size that has no bound gets an arbitrary one."""
    shapes = ShapeRange(*map(tuple, data["range"])) if data["range"] else None
    shape = []
    for axis, size in enumerate(data["shape"]):
        if isinstance(size, str) and size not in symbols:
            span = Range(*(end[axis] for end in shapes)) if shapes else Range(0, 2, 2**31)
            symbols[size] = fakes.sizes.new(f"d{len(symbols)}", span, span.opt if span.opt > 1 else span.max)
        shape.append(symbols.get(size, size))
    fake = fakes.empty(shape, getattr(torch, data["dtype"]), place(torch.device(data["device"])))
    return {"val": fake, "range": shapes}


def find_operator(name: str) -> ir.OpOverload:
    try:
        op = functools.reduce(getattr, name.split(".", 2), torch.ops)
    except AttributeError:
        op = None  # type: ignore[assignment]
    if not isinstance(op, ir.OpOverload):
        raise FileError(
            f"the model uses the operator {name}; import the package that defines it before loading"
        )
    return op
