"""Code generation from a graph (see `porosx.ir`) to TorchScript source.

Source is what a TorchScript file holds, so what compiles here is what loads elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from porosx import ir
from porosx.errors import CaptureError
from porosx.ir.arithmetic import ARITHMETIC, number_type
from porosx.ir.quantization import REFERENCES

aten = torch.ops.aten


SCOPE = {"torch": torch, "math": math, "Tensor": torch.Tensor, "RuntimeError": RuntimeError}
SCOPE |= {function.__name__: function for function in REFERENCES.values()}
"""The names that emitted source uses."""

_RENAMED = {
    aten.sym_size.int: "aten.size",
    aten.sym_numel.default: "aten.numel",
    aten.sym_stride.int: "aten.stride",
    aten.sym_storage_offset.default: "aten.storage_offset",
}


@dataclass
class Emitter:
    tensor: Callable[[torch.Tensor], str]
    """The expression that gives a constant or a piece of state."""
    device: Callable[[torch.device], str]
    extra: Mapping[Any, Callable[..., str]] = field(default_factory=dict)
    """The source for other targets, from that of their arguments."""

    def emit(
        self, graph: fx.GraphModule, inputs: Sequence[str], prefix: str = "v"
    ) -> tuple[list[str], list[str]]:
        """The statements that compute a graph from the expressions `inputs`, and those of its outputs."""
        names = dict(zip(ir.placeholders(graph), inputs, strict=True))
        lines = []
        for node in graph.graph.nodes:
            if node.op == "get_attr":
                names[node] = self.tensor(ir.attribute(node))
            elif node.op == "call_function":
                source, number = self._call(node, names), number_type(node)
                names[node] = f"{prefix}{len(names)}"
                lines.append(f"{names[node]} = {f'{number.__name__}({source})' if number else source}")
        return lines, [self._value(output, names) for output in ir.outputs(graph)]

    def _call(self, node: fx.Node, names: Mapping[fx.Node, str]) -> str:
        op = node.target
        if not isinstance(op, ir.OpOverload):
            if op not in self.extra and op not in ARITHMETIC:
                raise CaptureError(f"TorchScript has no {ir.op_name(node)}")
            write = self.extra.get(op) or ARITHMETIC[op].format
            return write(*(self._value(arg, names) for arg in node.args))
        if op is aten.view.dtype:
            raise CaptureError("TorchScript cannot view a tensor as another dtype")
        arguments = []
        for parameter, given in zip(op._schema.arguments, ir.arguments(node).values(), strict=True):
            source = self._argument(op, parameter, given, names)
            arguments.append(f"{parameter.name}={source}" if parameter.kwarg_only else source)
        if op in REFERENCES:  # C++ and plain PyTorch do not have these ops.
            return f"{REFERENCES[op].__name__}({', '.join(arguments)})"
        return f"torch.ops.{_RENAMED.get(op, op.overloadpacket)}({', '.join(arguments)})"

    def _argument(self, op: ir.OpOverload, parameter: Any, given: Any, names: Mapping[fx.Node, str]) -> str:
        """TorchScript picks the overload by the arguments' types, so each is given the type declared."""
        declared = parameter.type
        if given is not None and declared.kind() == "OptionalType":
            declared = declared.getElementType()
        kind, source = declared.kind(), self._value(given, names)
        number = number_type(given)
        if kind == "ListType" and isinstance(given, list | tuple):
            element = declared.getElementType().annotation_str
            if element in ("int", "float", "bool"):
                source = f"[{', '.join(_cast(element, one, self._value(one, names)) for one in given)}]"
            return (
                source if element == "number" else f"torch.jit.annotate({declared.annotation_str}, {source})"
            )
        if number is None:
            return source
        if kind == "TensorType":  # Python passes numbers for these. Most ops have an overload that takes one.
            has_overload = any(name.startswith("Scalar") for name in op.overloadpacket.overloads())
            if not has_overload or parameter.name == op._schema.arguments[0].name:
                return f"torch.tensor({source})"
        if number is bool and kind in ("NumberType", "TensorType"):
            # A bool is no number to TorchScript, unless it comes out of a tensor at run time.
            held = self.tensor(torch.tensor(given)) if isinstance(given, bool) else f"torch.tensor({source})"
            return f"{held}.item()"
        return _cast(declared.annotation_str, given, source)

    def _value(self, value: Any, names: Mapping[fx.Node, str]) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._value(item, names) for item in value)}]"
        return self.device(value) if isinstance(value, torch.device) else literal(value)


def literal(value: Any) -> str:
    """The source for a constant."""
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(aten.add.int(value, 0))  # The integer that TorchScript has for it.
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value == -(2**63):  # The minus is an operator, and what follows it does not fit.
        return f"({value + 1} - 1)"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    raise CaptureError(f"TorchScript cannot hold a {type(value).__name__}")


def _cast(declared: str, given: Any, source: str) -> str:
    number = number_type(given)
    differs = declared in ("int", "float", "bool") and number is not None and number.__name__ != declared
    return f"{declared}({source})" if differs else source
