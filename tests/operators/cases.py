"""From a row of the table to cases: functions of tensors alone, with eager's answer."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from porosx.engines.tensorrt.layers import TYPES

DTYPES = (torch.float32, torch.float16, torch.int64, torch.int32, torch.bool)


class Call:
    """One sample: `function(*args, **kwargs)`."""

    def __init__(self, function, *args, **kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs


@dataclass(frozen=True)
class Row:
    name: str
    """Of an OpInfo, unless `written` is given."""
    written: Callable | None = None
    """`written(make)` yields Calls, where `make(*shape, low=, high=, dtype=)` gives a random tensor."""
    dtypes: tuple = DTYPES
    weights: bool = False
    """Whether every tensor but the first is a constant."""
    canonical: Callable | None = None
    """`canonical(call, outputs)` removes what PyTorch leaves open, such as the order of ties."""
    applies: Callable = lambda call: True
    """False for the samples that have no one right answer, such as dropout in training."""
    scale: float = 1
    """Of the floating-point inputs."""
    rigid: int | None = None
    """The position of a tensor that must stay sorted or distinct, and so cannot be made larger."""


@dataclass(eq=False)
class Case:
    row: Row
    call: Call
    dtype: torch.dtype
    inputs: list
    constants: list
    function: Callable
    ranges: dict = field(default_factory=dict)
    other_inputs: list | None = None
    """Of a dynamic case: inputs of another shape."""

    def eager(self, inputs, dtype=None):
        tensors = [t.to(dtype) if dtype and t.is_floating_point() else t for t in (*inputs, *self.constants)]
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return tree_leaves(self.function(*(tensor.clone() for tensor in tensors)))

    def __str__(self):
        leaves, structure = tree_flatten((self.call.args, self.call.kwargs))
        args, kwargs = tree_unflatten([_Shown(leaf) for leaf in leaves], structure)
        shown = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
        name = self.row.name
        if self.row.written:
            name += ":" + getattr(self.call.function, "__name__", "")
        return f"{name}({shown}){' dynamic' if self.ranges else ''}".replace("torch.", "")


class _Shown:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        if isinstance(self.value, torch.Tensor):
            return f"{self.value.dtype}{list(self.value.shape)}"
        return repr(self.value)[:40]


@functools.cache
def _op_infos():
    # The import would forbid every later test in the process to set TF32.
    with warnings.catch_warnings(action="ignore"), mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    short = {info.full_name.removeprefix("nn.functional."): info for info in op_db}
    return short | {info.full_name: info for info in op_db}


def calls_of(row: Row, dtype, device):
    torch.manual_seed(0)
    if row.written:

        def make(*shape, low=None, high=None, dtype=dtype):
            return torch.testing.make_tensor(shape, dtype=dtype, device=device, low=low, high=high)

        return list(row.written(make))
    info = _op_infos()[row.name]
    # The types of the GPU in CI too, so that it builds what the GPU runs.
    if dtype not in info.supported_dtypes("cuda"):
        return []
    with warnings.catch_warnings(action="ignore"):
        samples = list(info.sample_inputs_func(info, device, dtype, False))
    return [Call(info.op, sample.input, *sample.args, **sample.kwargs) for sample in samples]


def _case(row: Row, call: Call, dtype, device) -> Case | None:
    """None where the sample does not apply: eager refuses it, or its types or device are not an engine's."""
    leaves, structure = tree_flatten((call.args, call.kwargs))
    slots = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors: Any):
        given = dict(zip(slots, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)
        return call.function(*args, **kwargs)

    tensors = [leaves[slot].detach().to(device) for slot in slots]
    if row.scale != 1:
        tensors = [tensor * row.scale if tensor.is_floating_point() else tensor for tensor in tensors]
    if not row.applies(call) or any(tensor.layout != torch.strided for tensor in tensors):
        return None
    count = 1 if row.weights else len(tensors)
    case = Case(row, call, dtype, tensors[:count], tensors[count:], function)
    try:
        outputs = case.eager(case.inputs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None
    fits = all(tensor.dtype in TYPES and tensor.device.type == device for tensor in (*tensors, *outputs))
    return case if fits else None


def _spread(items: list, count: int, offset: int) -> list:
    """All the items, with `count` evenly spaced ones first."""
    if len(items) <= count:
        return items
    # Samples are products of options, so an exact stride would always pick the same value of the last one.
    first = [(n * len(items) // count + (n + offset) % (len(items) // count)) for n in range(count)]
    return [items[n] for n in dict.fromkeys([*first, *range(len(items))])]


def cases_of(row: Row, calls, dtype, device, count: int):
    """The applicable cases, with a spread of `count` first."""
    for call in _spread(calls, count, DTYPES.index(dtype) + 1):
        if (case := _case(row, call, dtype, device)) is not None:
            yield case


def dynamic_variants(case: Case):
    """The case with every axis of one size made dynamic, for each size at which eager also runs larger.

    The larger inputs repeat the case's own values, so they stay in the op's domain and indices stay valid.
    """
    for size in dict.fromkeys(n for tensor in case.inputs for n in tensor.shape if n > 1):
        axes = [[axis for axis, n in enumerate(tensor.shape) if n == size] for tensor in case.inputs]
        if case.row.rigid is not None:
            axes[case.row.rigid] = []
        larger = []
        for tensor, dynamic in zip(case.inputs, axes, strict=True):
            for axis in dynamic:
                tensor = torch.cat([tensor, tensor.narrow(axis, 0, 2)], axis)
            larger.append(tensor)
        try:
            case.eager(larger)
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError):
            continue
        ranges = {index: dict.fromkeys(some, (size, size + 2)) for index, some in enumerate(axes) if some}
        yield replace(case, ranges=ranges, other_inputs=larger)
