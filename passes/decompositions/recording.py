"""Turns a decomposition into a small graph that is right for every size in a range, or refuses it.

The function runs on fake tensors of its own, whose dynamic sizes have a range but no example value. A branch
on a size that the range does not settle therefore raises, and the model's own symbols learn nothing from it.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_symbols

from porosx import ir
from porosx.ir.aliasing import storage
from porosx.process import muted
from porosx.utils.compat import (
    FakeTensorMode,
    PythonReferenceAnalysis,
    TorchDispatchMode,
    ValueRanges,
    bound_sympy,
    enable_python_dispatcher,
    int_oo,
    sympy_interp,
    tree_leaves,
)

aten = torch.ops.aten
_log = logging.getLogger(__name__)

# A recording is made on contiguous tensors and replayed on any, so it may not depend on strides.
_ANY_LAYOUT = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
_REFUSED = ("aten::as_strided", "aten::item", "aten::_local_scalar_dense", "aten::is_nonzero", "aten::equal")


@dataclass(frozen=True)
class Size:
    """A dynamic size. Equal `index` means equal size."""

    index: int
    low: int | None
    high: int | None


@dataclass(frozen=True)
class TensorKind:
    shape: tuple[int | Size, ...]
    dtype: torch.dtype
    device: torch.device


def size_bounds(graph: fx.GraphModule, size: Any) -> tuple[int | None, int | None]:
    """The least and the greatest value of a size in a graph whose ranges are marked. None is no bound."""
    if isinstance(size, int):
        return size, size
    marked, traced = graph.meta.get("symbols", {}), size.node.shape_env.var_to_range
    ranges = {
        symbol: ValueRanges(marked[symbol].min, marked[symbol].max) if symbol in marked else traced[symbol]
        for symbol in size.node.expr.free_symbols
    }
    bounds = bound_sympy(size.node.expr, ranges)
    low, high = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    return low, high


class _RefusedError(Exception):
    """The function did something that a graph of pure ops cannot repeat."""


def record(function: Callable[..., Any], args: Any, kwargs: Any) -> fx.Graph | None:
    """The graph of `function`, or None. It has a placeholder for each `TensorKind` and `Size` argument."""
    recorder = _Recorder()
    try:
        with _quietly(), torch.inference_mode(), recorder.mode:
            args, kwargs = fx.node.map_aggregate((args, kwargs), recorder.add_input)
            with enable_python_dispatcher(), recorder:
                result = function(*args, **kwargs)
        return None if result is NotImplemented else recorder.finish(result)
    except Exception as error:  # torch's decompositions raise all sorts on forms that they do not expect
        _log.debug("%s is not used: %r", function, error)
        return None


def _quietly() -> AbstractContextManager[None]:
    """torch logs a traceback for each size that it cannot decide, which is an expected outcome here."""
    names = ("fx.experimental.symbolic_shapes", "fx.experimental.recording", "_subclasses.fake_tensor")
    return muted([logging.getLogger(f"torch.{name}") for name in names])


class _Recorder(TorchDispatchMode):
    """Records each op as it is called. Inference mode keeps composite ops whole until they get here."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes)
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.sizes: dict[Size, torch.SymInt] = {}
        self.symbols: dict[sympy.Basic, fx.Proxy] = {}
        self.tensors: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self.input_storages: set[int] = set()

    def add_input(self, kind: Any) -> Any:
        if not isinstance(kind, TensorKind | Size):
            return kind
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        if isinstance(kind, Size):
            return self._size(kind, lambda: node)
        shape = [
            self._size(size, lambda axis=axis: self.graph.call_function(aten.sym_size.int, (node, axis)))
            for axis, size in enumerate(kind.shape)
        ]
        tensor = torch.empty(shape, dtype=kind.dtype, device=kind.device)
        self.tensors[id(tensor)] = tensor, node
        self.input_storages.add(storage(tensor))
        return tensor

    def _size(self, size: int | Size, source: Callable[..., fx.Node]) -> Any:
        if isinstance(size, int):
            return size
        if size not in self.sizes:
            symbol = self.sizes[size] = self.shapes.create_unbacked_symint()
            low, high = -int_oo if size.low is None else size.low, int_oo if size.high is None else size.high
            self.shapes._constrain_range(symbol.node.expr, low, high)
            self.symbols[symbol.node._expr] = fx.Proxy(source(), self.tracer)
        return self.sizes[size]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.name in _REFUSED:
            raise _RefusedError(op)
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        op = _ANY_LAYOUT.get(op, op)
        result = op(*args, **kwargs)
        leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        if not leaves or (args and result is args[0]):
            return result
        if not free_symbols([leaf.shape for leaf in leaves]) <= self.symbols.keys():
            raise _RefusedError(f"the size of {op} is not known")
        node = self.graph.call_function(op, self._nodes(args), dict(self._nodes(kwargs)))
        if isinstance(result, torch.Tensor):
            self.tensors[id(result)] = result, node
        else:
            for index, item in enumerate(result):
                if item is not None:
                    self.tensors[id(item)] = item, self.graph.call_function(operator.getitem, (node, index))
        return result

    def _write(self, op: Any, args: Any, kwargs: Any) -> torch.Tensor:
        """A write to a temporary, as the op's pure form. Other views of it may not be read again."""
        target = args[0]
        if storage(target) in self.input_storages or any(a.is_write for a in op._schema.arguments[1:]):
            raise _RefusedError(f"{op} writes to an input")
        packet = getattr(aten, ir.out_of_place(op._schema.name).removeprefix("aten::"))
        result = self.__torch_dispatch__(getattr(packet, op._overloadname), (), args, kwargs)
        if result.dtype != target.dtype:
            result = self.__torch_dispatch__(aten.to.dtype, (), (result, target.dtype))
        node = self.tensors[id(result)][1]
        self.tensors = {k: v for k, v in self.tensors.items() if storage(v[0]) != storage(target)}
        self.tensors[id(target)] = target, node
        return target

    def _nodes(self, values: Any) -> Any:
        def node(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                if id(value) not in self.tensors:
                    raise _RefusedError("a tensor is a literal, or a view of one that was written since")
                return self.tensors[id(value)][1]
            if isinstance(value, ir.SYMBOLIC):
                number = sympy_interp(PythonReferenceAnalysis, self.symbols, value.node.expr)
                return number.node if isinstance(number, fx.Proxy) else number
            return value

        return fx.node.map_aggregate(values, node)

    def finish(self, result: Any) -> fx.Graph:
        for size, symbol in self.sizes.items():
            if symbol.node.expr.is_number and size.low != size.high:
                raise _RefusedError("a dynamic size was fixed")
        self.graph.output(self._nodes(list(result) if isinstance(result, tuple | list) else [result]))
        return self.graph
