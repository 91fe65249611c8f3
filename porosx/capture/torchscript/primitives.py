"""TorchScript's ops on containers, numbers and the properties of tensors, as Python.

TorchScript's own versions copy the lists that they are given and know no symbolic numbers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from porosx import ir
from porosx.capture.torchscript import nodes
from porosx.capture.torchscript.nodes import GraphBreak
from porosx.utils.compat import sym_sqrt

Table = dict[str, Callable[..., Any]]


def plain(number: Any) -> Any:
    """A symbolic number that has only one value, as that value."""
    if isinstance(number, ir.SYMBOLIC) and not number.node.expr.free_symbols:
        kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
        return kind(number.node.expr)
    return number


def _index(index: Any) -> Any:
    if isinstance(index, ir.SYMBOLIC):
        raise GraphBreak("it indexes a list by a size that varies")
    return index


def _all(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, conditions, True)


def _any(conditions: Iterable[Any]) -> Any:
    return functools.reduce(operator.or_, conditions, False)


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, list | tuple):
        return len(a) == len(b) and _all(map(_equal, a, b))
    if isinstance(a, torch.Tensor | dict):
        raise GraphBreak("it compares the values of tensors")
    return a == b


def _returning_self(method: str) -> Callable[..., Any]:
    def call(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return call


def _set_item(container: Any, key: Any, item: Any) -> Any:
    container[_index(key)] = item
    return container


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*operands: Any) -> Any:
        if len(operands) == 2 and isinstance(operands[0], list):
            raise GraphBreak("it orders lists of sizes that vary")
        return functools.reduce(pick, operands[0] if len(operands) == 1 else operands)

    return extreme


def _size(tensor: torch.Tensor, dim: int | None = None) -> Any:
    return [plain(size) for size in tensor.shape] if dim is None else plain(tensor.shape[_index(dim)])


ALWAYS: Table = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(map(_index, items[::2]), items[1::2], strict=True)),
    "prim::TupleIndex": lambda items, index: items[_index(index)],
    "prim::unchecked_cast": lambda value: value,
    "prim::unchecked_unwrap_optional": lambda value: value,
    "aten::_unwrap_optional": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::EnumName": operator.attrgetter("name"),
    "prim::EnumValue": operator.attrgetter("value"),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::is_grad_enabled": lambda: False,
    "aten::warn": lambda *_: None,
}

ON_CONTAINERS: Table = {
    "aten::len": len,
    "aten::__getitem__": lambda container, key: container[_index(key)],
    "aten::_set_item": _set_item,
    "aten::Delete": lambda container, key: operator.delitem(container, _index(key)),
    "aten::slice": lambda items, *bounds: items[slice(*map(_index, bounds))],
    "aten::append": _returning_self("append"),
    "aten::extend": _returning_self("extend"),
    "aten::reverse": _returning_self("reverse"),
    "aten::clear": _returning_self("clear"),
    "aten::update": _returning_self("update"),
    "aten::insert": lambda items, index, item: items.insert(_index(index), item),
    "aten::pop": lambda container, key, *default: container.pop(_index(key), *default),
    "aten::setdefault": dict.setdefault,
    "aten::get": dict.get,
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::copy": lambda container: container.copy(),
    "aten::list": list,
    "aten::dict": dict,
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::mul": lambda items, times: items * _index(times),
    "aten::mul_": lambda items, times: operator.imul(items, _index(times)),
    "aten::eq": _equal,
    "aten::ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "aten::__contains__": lambda container, item: _any(_equal(each, item) for each in container),
}

ON_TENSORS: Table = {
    "aten::size": _size,
    "prim::shape": _size,
    "aten::len": lambda tensor: _size(tensor, 0),
    "aten::dim": lambda tensor: tensor.ndim,
    "aten::numel": lambda tensor: math.prod(_size(tensor)),
    "aten::is_floating_point": lambda tensor: tensor.dtype.is_floating_point,
    "aten::is_complex": lambda tensor: tensor.dtype.is_complex,
    "aten::element_size": lambda tensor: tensor.dtype.itemsize,
    "aten::get_device": lambda tensor: -1 if tensor.device.index is None else tensor.device.index,
    "prim::dtype": lambda tensor: nodes.dtype_code(tensor.dtype),
    "prim::layout": lambda tensor: 0 if tensor.layout == torch.strided else torch.ops.prim.layout(tensor),
    "prim::device": lambda tensor: tensor.device,
    "prim::requires_grad": lambda tensor: False,
    "prim::is_cuda": lambda tensor: tensor.device.type == "cuda",
    "prim::is_cpu": lambda tensor: tensor.device.type == "cpu",
    **{
        f"prim::{name}": operator.attrgetter(name)
        for name in ("is_nested", "is_sparse", "is_quantized", "is_mkldnn", "is_meta", "is_mps", "is_xpu")
    },
}

ON_SYMBOLS: Table = {
    **{f"aten::{name}": getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "pow")},
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::__and__": operator.and_,
    "aten::__or__": operator.or_,
    "aten::__not__": torch.sym_not,
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::Bool": lambda number: number != 0,
    "aten::floor": math.floor,
    "aten::ceil": math.ceil,
    "aten::sqrt": lambda number: sym_sqrt(torch.sym_float(number)),  # type: ignore[attr-defined]
    "aten::sum": sum,
    "aten::all": lambda items: _all(item if isinstance(item, torch.SymBool) else item != 0 for item in items),
    "aten::any": lambda items: _any(item if isinstance(item, torch.SymBool) else item != 0 for item in items),
    "aten::Size": list,
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::__range_length": lambda start, stop, step: torch.sym_max(0, -((start - stop) // _index(step))),
    "prim::abs": abs,
    "prim::min": _extreme(torch.sym_min),
    "prim::max": _extreme(torch.sym_max),
}
